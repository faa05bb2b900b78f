"""Users keep their copies of the notebooks, so those of each release must run against today's package."""

import os
import subprocess

import pytest
from conftest import ROOT, fxlab

# Each release's cheap notebooks, which CI runs.
CHEAP = {"409ac80": ("00", "01"), "17a7451": ("00", "10")}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=60)


def notebooks():
    for commit, cheap in CHEAP.items():
        for name in git("ls-tree", "--name-only", f"{commit}:notebooks").stdout.split():
            is_costly = not name.startswith(cheap) and not os.environ.get("FXLAB_TEST_RELEASED")
            yield pytest.param(commit, name, marks=[pytest.mark.slow] * is_costly)


@pytest.mark.released
@pytest.mark.parametrize(("commit", "name"), list(notebooks()))
def test_a_released_notebook_still_runs(commit, name, tmp_path):
    """A copy with no git history has nothing to run, and skips this."""
    (tmp_path / name).write_text(git("show", f"{commit}:notebooks/{name}").stdout)
    done = fxlab("report", "--device", "cpu", tmp_path / name, cwd=tmp_path, timeout=2400)
    assert done.returncode == 0, done.stderr
