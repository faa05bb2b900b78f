"""From a built wheel, outside the checkout. Dependencies are borrowed, to spare gigabytes of download."""

import os
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import psutil
import pytest
from conftest import ROOT

from fxlab.processes.jobs import wait_until


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "uv", "--quiet"]
    python = folder / "env" / "bin" / "python"
    subprocess.run(
        [*uv, "build", "--wheel", "--python", sys.executable, "-o", folder, ROOT], check=True, timeout=600
    )
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True, timeout=120)
    subprocess.run(
        [*uv, "pip", "install", "--python", python, "--no-deps", *folder.glob("*.whl")],
        check=True,
        timeout=120,
    )
    site = next(folder.glob("env/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "env" / "share").symlink_to(Path(sys.prefix) / "share")
    return folder


def test_report(installed):
    done = subprocess.run(
        [installed / "env/bin/fxlab", "report", "01"],
        cwd=installed,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert "_is_fx_tracing_flag" in (installed / "reports" / "01_read_the_source.html").read_text()


def answers(url):
    try:
        return urllib.request.urlopen(url, timeout=5).status == 200
    except OSError:
        return False


def test_lab_opens_on_the_findings_and_runs_them_to_the_end(installed, browser):
    (mine := installed / "fxlab-notebooks" / "01_read_the_source.ipynb").parent.mkdir()
    mine.write_text("my own edits")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--no-browser", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *["--allow-root"] * (os.geteuid() == 0),
    ]
    environment = {**os.environ, "JUPYTER_CONFIG_DIR": str(installed / "config")}
    server = psutil.Popen([installed / "env/bin/fxlab", "lab", *options], cwd=installed, env=environment)
    try:
        assert wait_until(lambda: answers(f"http://127.0.0.1:{port}/api"), 120)
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.set_default_timeout(300_000)
        page.goto(f"http://127.0.0.1:{port}/?token=test")
        page.get_by_role("heading", name="What happened, what should I do").wait_for()
        page.get_by_text("Python 3 (fxlab) | Idle").wait_for()
        page.get_by_role("menuitem", name="Edit", exact=True).click()
        page.get_by_text("Clear Outputs of All Cells", exact=True).click()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        page.get_by_text("Running for").first.wait_for(state="attached")
        page.get_by_role("cell", name="torch_build").or_(
            page.locator("[data-mime-type$='error']")
        ).first.wait_for(state="attached")
        assert page.get_by_role("cell", name="torch_build").count() == 1
        assert page.get_by_text("Running for").count() == 0
        assert mine.read_text() == "my own edits"
    finally:
        server.terminate()
        server.wait(60)
