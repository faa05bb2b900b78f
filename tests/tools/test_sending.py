"""What is meant for sending holds no secret, and writing it loses nothing."""

import errno
import json
import os
import re
import sys

import nbformat
import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import FxlabError, load
from fxlab.results import Results
from fxlab.tools.check import page
from fxlab.tools.check.runs import open_record
from fxlab.tools.check.sending import for_sending

# Every secret, and every name that the job can choose but its file's, has the word "hush" in it.
JOB = """
    import sys, threading, torch
    print("hush-in-output", sys.argv)
    def hush_function(x, hush_name):
        return x + len(hush_name)
    torch._dynamo.config.recompile_limit = 1
    fast = torch.compile(hush_function, backend="eager", dynamic=False)
    fast(torch.ones(1), "hush-in-a-guard"), fast(torch.ones(1), "hush-again")
    def hush_serve():
        fast(torch.ones(1), "hush-in-source")
    def hush_traced(x):
        (other := threading.Thread(target=hush_serve, name="hush\\x1b]0;title\\x07")).start(), other.join(60)
    (tracer := threading.Thread(target=lambda: torch.fx.symbolic_trace(hush_traced), name="hush-2")).start()
    tracer.join(60)
    class hush_Error(Exception): pass
    def hush_target():
        raise hush_Error("hush")
    threading.Thread(target=hush_target).start()
    from concurrent.futures import ThreadPoolExecutor
    ThreadPoolExecutor(1, "hush-pool").submit(hush_target).exception(60)
    torch.fx.symbolic_trace(type("hush_Model", (torch.nn.ReLU,), {})())
    exec(compile("def made(x): return x + 1", "<hush>", "exec"))
    torch.compile(made, backend="eager")(torch.ones(1))
    import subprocess; subprocess.run([sys.executable, "-I", "-c", "'hush-in-a-child'"])
    threading.current_thread().name = "hush-main"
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
    for kept in ("train.py:10", "thread 1", "raised ConnectionError", "using FX to symbolically", "Left out"):
        assert kept in text


def test_the_page_and_its_json_hold_no_secret_but_the_terminal_does(job, tmp_path):
    done = fxlab(
        "check", "-o", tmp_path / "hush-out", sys.executable, job, "--key", "hush-argument", cwd=tmp_path
    )
    assert "hush-in-an-error" in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert_useful_and_free_of_secrets(everything_in(tmp_path / "hush-out"))
    assert "it exited with status 1" in everything_in(tmp_path / "hush-out")
    assert re.search(r"on the page, thread \d is hush-2", done.stderr)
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
    notebook = nbformat.read(ROOT / "notebooks" / "10_check_your_script.ipynb", 4)
    # A reader may bind `found` to any result, and then run the page's cell again.
    (writes,) = [cell for cell in notebook.cells if "page.write(" in cell.source]
    again = "found = open_record(record)"
    notebook.cells += map(nbformat.v4.new_code_cell, [again, writes.source] * (given == "record"))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    command = ["-m", "papermill", "in.ipynb", "out.ipynb", *parameters]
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
        page.write(found, tmp_path / "out")
    assert everything_in(tmp_path / "out") == before


@pytest.mark.fast
def test_output_to_a_full_disk_gets_one_line_and_status_2():
    command = f"{sys.executable} -m fxlab triage {ROOT}/data/logs/cudagraph_tls.log > /dev/full"
    done = run_python("sh", "-c", command)
    assert (done.returncode, done.stderr) == (2, "fxlab: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("name", ["stored-sent-check.json", "stored-whole-check.json"])
def test_a_check_from_release_0_4_opens_whole_and_its_new_page_has_no_names(tmp_path, name):
    found = open_record(ROOT / "tests" / "tools" / name)
    assert "bigbank" in page.show(found, include_private=True).data
    page.write(found, tmp_path)
    assert "bank" not in everything_in(tmp_path) and "resumes_from_its_output.py:13" in everything_in(
        tmp_path
    )


@pytest.mark.parametrize(
    ("job", "sent"),
    [
        ("python -u /hush/train.py --config hush", "train.py"),
        ("torchrun --nproc-per-node 2 'hush/my job.py'", "'my job.py'"),
        ("env KEY=hush.py bash launch.sh", "launch.sh"),
        ("python3 -m hush.serve hush", "serve"),
        ("-m serve hush", "serve"),
        ("/hush/bin/gunicorn hush:app", "gunicorn"),
        ("python -c 'hush()'", "python"),
        ("fxlab exec --watch --no-guard -m serve", "serve"),
    ],
)
def test_a_job_is_called_by_its_script(job, sent):
    assert for_sending(Results([{"job": job, "findings": [], "runs": {}}]))[0].job == sent
