import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fxlab.isolation.runner import runner_for

ROOT = Path(__file__).parent.parent
# Other releases to test the hazards and the guard on, such as "2.13.0 2.16.0". Each takes gigabytes.
OTHER_TORCHES = os.environ.get("FXLAB_TEST_TORCH", "").split()
# More interpreters, each with a torch of its own.
OTHER_PYTHONS = os.environ.get("FXLAB_TEST_PYTHON", "").split()
SLOW = bool(os.environ.get("FXLAB_TEST_SLOW"))
slow_only = pytest.mark.skipif(not SLOW, reason="needs FXLAB_TEST_SLOW=1")
RELEASES = [pytest.param({}, id="installed"), *(pytest.param({"torch": v}, id=v) for v in OTHER_TORCHES)]
PYTHONS = [pytest.param({"python": path}, id=Path(path).parent.parent.name) for path in OTHER_PYTHONS]


def pytest_collection_modifyitems(items):
    """The notebooks take as long as all the rest, so they start first, on a worker of their own."""
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")


@pytest.fixture(scope="session", params=RELEASES + PYTHONS)
def runner(request):
    return runner_for(**request.param)


@pytest.fixture(scope="session", params=RELEASES + PYTHONS * SLOW)
def each_torch(request):
    """For what depends on torch's release, and hardly on Python's."""
    return runner_for(**request.param)


def release(runner):
    return ".".join(runner.environment["torch"].split(".")[:2])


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
