"""What is meant for sending holds no secret, and writing it loses nothing."""

import errno
import json
import os
import re
import sys

import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import FxlabError, load
from fxlab.tools.check import page
from fxlab.tools.check.runs import open_record
from fxlab.tools.check.sending import for_sending

# Every secret has the word "hush" in it.
JOB = """
    import sys, threading, torch
    print("hush-in-output", sys.argv)
    def hush_function(x, hush_name):
        return x + len(hush_name)
    torch._dynamo.config.recompile_limit = 1
    fast = torch.compile(hush_function, backend="eager", dynamic=False)
    fast(torch.ones(1), "hush-in-a-guard"), fast(torch.ones(1), "hush-again")
    def serve():
        fast(torch.ones(1), "hush-in-source")
    def hush_traced(x):
        (victim := threading.Thread(target=serve, name="victim\\x1b]0;title\\x07")).start(), victim.join(60)
    torch.fx.symbolic_trace(hush_traced)
    import subprocess; subprocess.run([sys.executable, "-I", "-c", "'hush-in-a-child'"])
    raise ConnectionError("postgres://me:hush-in-an-error@db")
"""


@pytest.fixture
def job(script, tmp_path):
    (tmp_path / "hush folder").mkdir()
    return script(JOB, "hush folder/train.py")


def everything_in(folder):
    """The plots' words are also in their alt text."""
    return re.sub(r"base64,[\w+/=]+", "", "".join(path.read_text() for path in folder.iterdir()))


def assert_useful_and_free_of_secrets(text):
    assert re.findall(r".{0,40}hush.{0,40}", text) == [] and "\x1b" not in text
    for kept in ("train.py:10", "victim", "raised ConnectionError", "using FX to symbolically", "Left out"):
        assert kept in text


def test_the_page_and_its_json_hold_no_secret_but_the_terminal_does(job, tmp_path):
    done = fxlab("check", "-o", tmp_path / "hush-out", job, "--key", "hush-in-an-argument", cwd=tmp_path)
    assert "hush-in-an-error" in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert_useful_and_free_of_secrets(everything_in(tmp_path / "hush-out"))
    sent = open_record(tmp_path / "hush-out" / "check.json")
    assert (sent[0].job, for_sending(sent)) == ("train.py", sent)


@pytest.mark.parametrize("given", ["script", "record"])
def test_notebook_10_writes_no_secret(job, tmp_path, given):
    path = job
    if given == "record":
        fxlab(
            "exec", "--no-guard", "--record", path := tmp_path / "r.json", job, "--key", "hush-in-an-argument"
        )
    (results := tmp_path / "results").mkdir()
    parameters = ["-p", given, path, "-p", "output", tmp_path / "hush-out"]
    command = ["-m", "papermill", ROOT / "notebooks" / "10_check_your_script.ipynb", "out.ipynb", *parameters]
    done = run_python(sys.executable, *command, cwd=tmp_path, env={"FXLAB_RESULTS": str(results)})
    assert done.returncode == 0, done.stderr[-3000:]
    outputs = [cell.get("outputs") for cell in json.loads((tmp_path / "out.ipynb").read_text())["cells"]]
    (results / "outputs").write_text(re.sub(r'"image/png": "[^"]*"', "", json.dumps(outputs)))
    assert_useful_and_free_of_secrets(everything_in(tmp_path / "hush-out") + everything_in(results))
    if given == "script":
        kept = load(results / "check.json")
        events = sum(len(run["timeline"]) for run in kept[0].runs.values())
        assert len(kept.to_csv().splitlines()) == 1 + events > 5


@pytest.mark.parametrize("fails_at", [1, 2])
def test_a_full_disk_leaves_the_old_page_and_json_together(script, tmp_path, monkeypatch, fails_at):
    fxlab("exec", "--record", tmp_path / "r.json", script("pass"))
    found = open_record(tmp_path / "r.json")
    page.write(found, tmp_path / "out")
    before, calls = everything_in(tmp_path / "out"), []

    def fsync(_):
        calls.append(None)
        if len(calls) == fails_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(FxlabError, match="No space left"):
        page.write(for_sending(found), tmp_path / "out")
    assert everything_in(tmp_path / "out") == before


@pytest.mark.fast
def test_output_to_a_full_disk_gets_one_line_and_status_2():
    command = f"{sys.executable} -m fxlab triage {ROOT}/data/logs/cudagraph_tls.log > /dev/full"
    done = run_python("sh", "-c", command)
    assert (done.returncode, done.stderr) == (2, "fxlab: [Errno 28] No space left on device\n")
