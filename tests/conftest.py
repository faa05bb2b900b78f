import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fxlab.isolation.runner import runner_for

ROOT = Path(__file__).parent.parent
# A test with one of these markers runs only when -m or --everything asks for it, or its variable is set.
OPT_IN = {
    "extended": "FXLAB_TEST_SLOW",
    "slow": "FXLAB_TEST_SLOW",
    "other_torch": "FXLAB_TEST_TORCH",
    "other_python": "FXLAB_TEST_PYTHON",
    "released": "FXLAB_TEST_RELEASED",
}
SHARE_A_FIXTURE = ("test_notebooks", "test_installed")  # a costly one, so each file stays on one worker
OTHER_TORCHES = os.environ.get("FXLAB_TEST_TORCH", "").split() or ["2.13.0", "2.16.0"]
OTHER_PYTHONS = os.environ.get("FXLAB_TEST_PYTHON", "").split()  # each with a torch of its own


def interpreters(slow=()):
    """Parameters for runner_for(). `slow` names those on which the test is too costly for CI."""
    found = [pytest.param({}, id="installed")]
    others = [("torch", version, version) for version in OTHER_TORCHES]
    others += [("python", path, Path(path).parent.parent.name) for path in OTHER_PYTHONS]
    for kind, value, name in others:
        marks = [getattr(pytest.mark, f"other_{kind}"), *[pytest.mark.slow] * bool({kind, value} & set(slow))]
        found.append(pytest.param({kind: value}, id=name, marks=marks))
    return found


def tiered(values, *, default=(), marker=pytest.mark.slow):
    """Parameters, of which only those in `default` run without the marker."""
    return [pytest.param(value, marks=[] if value in default else marker) for value in values]


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored. Programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run the tests of every tier")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "fast" in marks or all(os.environ.get(OPT_IN[name]) for name in marks & OPT_IN.keys())

    if not config.option.everything and not config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
    for item in items:
        if item.path.stem in SHARE_A_FIXTURE:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The longest start first, so that the workers end together.
    items.sort(key=lambda item: item.path.stem not in ("test_notebooks", "test_throughput"))


@pytest.fixture(scope="session", params=interpreters())
def runner(request):
    return runner_for(**request.param)


@pytest.fixture(scope="session", params=interpreters(slow=["python"]))
def each_torch(request):
    """For tests that CI runs on each torch, but on only one Python."""
    return runner_for(**request.param)


@pytest.fixture(scope="session", params=interpreters(slow=["python", "2.13.0"]))
def oldest_and_newest(request):
    """For costly tests, which CI runs only on the oldest and the newest torch."""
    return runner_for(**request.param)


@pytest.fixture(scope="session", params=interpreters(slow=["python", "torch"]))
def installed_first(request):
    """For the costliest tests, which CI runs only on the installed torch."""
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
