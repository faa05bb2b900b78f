"""From a built wheel, outside the checkout. Dependencies are borrowed, to spare gigabytes of download."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import nbformat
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


@pytest.mark.other_torch
def test_the_nightly_recipe_as_written(installed, tmp_path):
    page = (ROOT / "docs" / "batches.md").read_text()
    script, commands, reading = re.findall(r"(?s)```\w+\n(.*?)```", page)
    (tmp_path / "nightly.sh").write_text(script)
    once, every_night = commands.splitlines()
    variables = {**os.environ, "PATH": f"{installed / 'env' / 'bin'}:{os.environ['PATH']}"}

    def run(*command):
        options = {"capture_output": True, "text": True, "timeout": 3600}
        return subprocess.run(command, cwd=tmp_path, env=variables, **options)

    for command in (once, every_night):
        done = run("sh", "-c", command)
        assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"torch +2\.11\.0 +2\.16\.0", run("python", "-c", reading).stdout)

    remedy = next(installed.glob("env/lib/*/site-packages/fxlab/remedies/disable_check.py"))
    original = remedy.read_text()
    remedy.write_text(f"{original}\ndef enter_thread():\n    raise KeyError('planted')\n")
    try:
        done = run("sh", "-c", every_night)
    finally:
        remedy.write_text(original)
    assert done.returncode == 1
    for torch in ("2.11.0", "2.16.0"):
        assert f"changed (torch {torch} then, {torch} now)" in done.stderr
        assert "<td" in str(nbformat.read(tmp_path / f"03-{torch}.ipynb", 4).cells[-1].outputs)


@pytest.mark.fast
def test_make_says_when_pythons_headers_are_missing(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sysconfig; sysconfig.get_path = lambda *_: 'absent'")
    variables = {**os.environ, "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    command = ["make", "setup", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and "Python.h" in done.stderr and not (tmp_path / ".venv").exists()
