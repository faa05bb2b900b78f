import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fxlab import triage
from fxlab.processes.runner import runner_for

ROOT = Path(__file__).parent.parent
SHARE_A_FIXTURE = (
    "test_notebooks",
    "test_installed",
    "test_own_code",
)  # a costly one, so each file stays on one worker
OTHER_TORCHES = ("2.13.0", "2.16.0")


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored. Programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, lambda *_: None)  # and nohup does the same for this one


def pytest_xdist_auto_num_workers():
    return len(os.sched_getaffinity(0)) + 1  # a forced race spends much of its time paused


def pytest_addoption(parser):
    parser.addoption("--python", help="also test the hazards and the guard on this interpreter's torch")


def pytest_generate_tests(metafunc):
    """A test that takes `each_torch` runs on each release. One that takes `runner` also runs on --python."""
    releases = [pytest.param({}, id="installed")]
    releases += [pytest.param({"torch": v}, id=v, marks=pytest.mark.other_torch) for v in OTHER_TORCHES]
    if "each_torch" in metafunc.fixturenames:
        metafunc.parametrize("each_torch", releases, indirect=True)
    if "runner" in metafunc.fixturenames:
        if python := metafunc.config.option.python:
            releases.append(pytest.param({"python": python}, id="python", marks=pytest.mark.other_torch))
        metafunc.parametrize("runner", releases, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in SHARE_A_FIXTURE:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The longest start first, so that the workers end together.
    items.sort(key=lambda item: item.path.stem not in ("test_notebooks", "test_throughput", "test_no_harm"))


@pytest.fixture
def runner(request):
    return runner_for(**request.param)


@pytest.fixture
def each_torch(request):
    return runner_for(**request.param)


def release(runner):
    return ".".join(runner.environment["torch"].split(".")[:2])


def assert_triage_knows(tracebacks, folder):
    """For a crash that the guard prevents, triage must name a hazard and advise the guard."""
    (folder / "crash.log").write_text("\n".join(tracebacks))
    found = triage(folder / "crash.log")
    assert any(each.hazards and "fxlab.guard.install()" in each.advice for each in found), found


def run_python(python, *arguments, timeout=300, **options):
    """Another interpreter is lent the checkout."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    command = [python, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=environment, **options
    )


def fxlab(*arguments, python=sys.executable, **options):
    return run_python(python, "-m", "fxlab", *arguments, **options)


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
