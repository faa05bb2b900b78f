"""Users keep their copies of the notebooks, so those of each release must run against today's package."""

import re
import runpy
import subprocess
import sys

import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import source
from fxlab.experiment import recorder

RELEASES = ("409ac80", "17a7451", "681d4f9")


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=60)


def notebooks():
    for commit in RELEASES:
        for name in git("ls-tree", "--name-only", f"{commit}:notebooks").stdout.split():
            marks = [pytest.mark.benchmark] if "throughput" in name else []
            yield pytest.param(commit, name, marks=marks)


@pytest.mark.released
@pytest.mark.parametrize(("commit", "name"), list(notebooks()))
def test_a_released_notebook_still_runs(commit, name, tmp_path):
    """A copy with no git history has nothing to run, and skips this."""
    (tmp_path / name).write_text(git("show", f"{commit}:notebooks/{name}").stdout)
    done = fxlab("report", "--device", "cpu", tmp_path / name, cwd=tmp_path, timeout=2400)
    assert done.returncode == 0, done.stderr


@pytest.mark.released
def test_what_released_notebooks_list_of_our_own_source_is_still_found():
    """The throughput notebooks list some too, and are too slow for every run."""
    text = git("grep", "-h", "source.PACKAGE", *RELEASES, "--", "notebooks").stdout.replace('\\"', '"')
    listed = set(re.findall(r'source\.find\("([\w.]+)", "([\w/.]+)", source\.PACKAGE', text))
    if not text:
        pytest.skip("this copy has no git history")
    assert len(listed) >= 2
    for name, file in listed:
        assert name.rpartition(".")[2] in repr(source.find(name, file, source.PACKAGE))


@pytest.mark.fast
def test_the_command_in_older_captions_still_records(monkeypatch):
    asked = []
    monkeypatch.setattr(recorder, "record", lambda recordings, *_: asked.extend(recordings))
    monkeypatch.setattr(sys, "argv", ["slow", "scaling", "soak"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("fxlab.notebook.slow", run_name="__main__")
    assert (asked, ending.value.code) == (["scaling", "soak"], None)
    misspelt = run_python(sys.executable, "-m", "fxlab.notebook.slow", "sooak")
    assert (misspelt.returncode, "unknown recording 'sooak'" in misspelt.stderr) == (1, True)
