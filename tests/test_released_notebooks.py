"""Users keep their copies of the notebooks, so those of each release must run against today's package."""

import os
import subprocess

import pytest
from conftest import ROOT, fxlab

RELEASES = ["409ac80"]
CHEAP = ["00_findings", "01_read_the_source", "05_beyond_the_flag", "08_read_a_crash_log"]


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("commit", RELEASES)
def test_released_notebooks_still_run(commit, tmp_path):
    listed = git("ls-tree", "--name-only", f"{commit}:notebooks")
    if listed.returncode:
        pytest.skip("this copy has no git history")
    names = listed.stdout.split() if os.environ.get("FXLAB_TEST_RELEASED") else [f"{n}.ipynb" for n in CHEAP]
    for name in names:
        (tmp_path / name).write_text(git("show", f"{commit}:notebooks/{name}").stdout)
    done = fxlab(
        "report", "--device", "cpu", *(tmp_path / name for name in names), cwd=tmp_path, timeout=2400
    )
    assert done.returncode == 0, done.stderr
