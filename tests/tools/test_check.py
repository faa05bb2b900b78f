import html
import json
import os
import re
import resource
import subprocess
import sys

import psutil
import pytest
from conftest import ROOT, fxlab, release
from jobs import AT_RISK, CORRECT, HEAD

from fxlab import FxlabError, ledger, load
from fxlab.experiment.scripts import cases
from fxlab.tools.check.page import timelines
from fxlab.tools.check.runs import check, open_record

EXAMPLES = ROOT / "data" / "examples"
SCRIPTS = ROOT / "tests" / "tools" / "scripts"
OPEN = sorted({entry["script"] for entry in ledger.entries() if entry["state"] == "open"})
KNOWN = {
    "compile_inside_sdpa_kernel": "setting-compiled",
    "sdpa_kernel_left_behind": "setting-left",
    "compile_during_import": "hang",
}


def checked(path, **options):
    return check([str(path)], **options)[0]


def kinds(result, run):
    return {finding["kind"] for finding in result.findings if finding["run"] == run}


def test_a_lucky_server_needs_the_guard_and_gets_a_page(tmp_path):
    done = fxlab("check", "--json", "-o", tmp_path, "lucky_server.py", cwd=EXAMPLES)
    assert "twice" in done.stderr.splitlines()[0]
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, result["verdict"]) == (1, "needs-guard"), done.stderr
    first = result["findings"][0]
    assert first["culprit"] not in (None, first["thread"])
    assert first["line"].startswith("lucky_server.py:14: requests.append(pool.submit(")
    page = (tmp_path / "check.html").read_text()
    assert all(part in page for part in ("needs-guard", "lucky_server.py:14", "ask its sender"))
    assert re.findall(r"<code>([^<]*install\([^<]*)", page) == ["import fxlab.guard; fxlab.guard.install()"]
    assert "as-is" not in done.stderr and "In the plain run" in page
    assert (page.count("<img"), str(tmp_path) in page) == (2, False)
    assert load(tmp_path / "check.json")[0].verdict == "needs-guard"


def test_the_page_is_written_even_if_nobody_reads_the_verdict(script, tmp_path):
    command = [sys.executable, "-m", "fxlab", "check", "--guarded-only", "-o", tmp_path, script("pass")]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path)
    process.stdout.close()  # as `| head` does
    process.wait(300)
    assert "no-overlap" in (tmp_path / "check.html").read_text()


def test_dropout_trainers_need_the_guard_and_no_option():
    result = checked(EXAMPLES / "dropout_trainers.py")
    assert (result.verdict, kinds(result, "plain")) == ("needs-guard", {"checkpoint-mismatch"})
    assert "dropout_trainers.py:15: checkpoint(" in result.findings[-1]["line"]
    assert [step.rpartition("; ")[2] for step in result.advice] == ["fxlab.guard.install()`"]


def test_a_value_that_changes_during_a_compile_is_named_with_the_compiling_thread():
    result = checked(SCRIPTS / "requests_switch_to_eval.py")
    (found,) = result.findings
    assert (result.verdict, found["kind"], found["thread"]) == ("needs-guard", "stale-graph", "MainThread")
    assert ".training" in found["what"]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_job_raises_no_alarm(script, name):
    unused_compile = "" if "fast(" in CORRECT[name][1] else re.search("fast = .*", HEAD)[0]
    result = checked(script(HEAD.replace(unused_compile, "") + CORRECT[name][1]))
    assert (result.verdict, result.findings) == (CORRECT[name][0], []), result.detail


@pytest.mark.parametrize("name", AT_RISK)
def test_a_job_that_exits_0_is_found_out(script, name):
    verdict, kind, text = AT_RISK[name]
    result = checked(script(HEAD + text))
    found = kinds(result, "plain") - ({"race-error"} if kind == "export-call" else set())
    assert (result.verdict, found) == (verdict, {kind}), result.findings


# One checkpoint with dropout, and one other thread, which stops drawing when the forward pass begins.
ONE_CHECKPOINT = """
drawing, stop = threading.Event(), threading.Event()
def draw():
    while not stop.is_set():
        torch.rand(1), drawing.set(), stop.wait(0.02)
def block(x):
    stop.set(), drawer.join(60)
    if torch.is_grad_enabled():  # this is the recompute
        {in_the_recompute}
    return nn.functional.dropout(x)
pool, drawer = ThreadPoolExecutor(1), threading.Thread(target=draw)
drawer.start(), drawing.wait(60)
checkpoint(block, torch.ones(64, requires_grad=True), use_reentrant=True).sum().backward()
"""


@pytest.mark.parametrize(
    "in_the_recompute",
    ["pass", "pool.submit(torch.rand, 2).result(60)"],
    ids=["the other thread has ended", "the recompute meets draws too"],
)
def test_a_single_wrong_checkpoint_is_found(script, in_the_recompute):
    job = script(HEAD + ONE_CHECKPOINT.format(in_the_recompute=in_the_recompute))
    assert kinds(checked(job, as_is=True), "as-is") == {"checkpoint-mismatch"}


@pytest.mark.parametrize("name", OPEN)
def test_what_fails_guarded_never_gets_nothing_found(name):
    result = checked(cases()[name], guarded_only=True)
    assert result.verdict != "nothing-found"
    assert name not in KNOWN or KNOWN[name] in kinds(result, "guarded")


@pytest.mark.parametrize("text", ["raise KeyError('no data')", "no data"])
def test_a_job_that_fails_by_itself(script, text):
    done = fxlab("check", script(f"{text}  # no data"))
    assert "PYTHONPATH" not in done.stdout
    assert (done.returncode, done.stdout.split(":")[0], "no data" in done.stdout) == (3, "fails-anyway", True)


@pytest.mark.parametrize(
    ("ending", "title"),
    [
        ("pass", "no finding"),
        ("raise KeyError('no data')", "it had errors, which the check cannot tie to a thread bug"),
    ],
)
def test_a_timelines_title_does_not_hide_an_error(script, ending, title):
    job = script(f"import torch\ntorch.fx.symbolic_trace(torch.nn.ReLU())\n{ending}")
    (plot,) = timelines(check([str(job)], guarded_only=True))
    assert f"The guarded run: {title}" in plot.alt


def test_seconds_end_a_server_without_calling_that_a_failure(script):
    result = checked(script("import time; time.sleep(600)"), seconds=1)
    assert (result.verdict, result.runs["plain"]["stopped"]) == ("no-overlap", True)


def test_bad_requests_are_refused_before_the_job_runs(script, tmp_path):
    path = script(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "check.html").write_text("mine")
    for words, message in (
        (["--seconds", "0", path], "above 0"),
        (["-o", tmp_path, path], "not written by fxlab"),
        (["--python", "absent", path], "not an executable"),
        (["no-such-launcher"], "no such command"),
        ([], "needs a script"),
    ):
        done = fxlab("check", *words)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FxlabError, match="not a check or a watch record"):
        open_record(ROOT / "data" / "results" / "versions.json")


@pytest.mark.parametrize(("where", "found"), [("before", set()), ("inside", {"seed-clash"})])
def test_a_seed_clash_needs_no_compile_and_one_seed_is_none(script, where, found):
    seeds = {"before": "torch.manual_seed(0); seed = int", "inside": "seed = lambda: torch.manual_seed(0)"}
    job = script(f"{HEAD}{seeds[where]}\nbeside(lambda: torch.rand(1), seed)")
    assert kinds(checked(job, guarded_only=True), "guarded") == found


DRAWS_AS_THE_SEED_IS_SET = """
import sys
go, drawn, done = threading.Event(), threading.Event(), threading.Event()
shared = torch.default_generator
def other():
    go.wait(60), {draw}, drawn.set(), done.wait(60)
def gate(frame, event, function):
    if event == "c_return" and function.__name__ == "manual_seed" and function.__self__ is shared:
        sys.setprofile(None), go.set(), drawn.wait(60)
def seed():
    torch.randn(1), sys.setprofile(gate), torch.manual_seed(-1), done.set()
    assert drawn.is_set()
together(other, seed)
"""


@pytest.mark.parametrize(("draw", "found"), [("torch.rand(1)", {"seed-clash"}), ("None", set())])
def test_a_draw_in_the_instant_after_the_seed_is_seen(script, draw, found):
    job = DRAWS_AS_THE_SEED_IS_SET.format(draw=draw)
    result = checked(script(HEAD + job), as_is=True)
    assert (kinds(result, "as-is"), result.verdict == "at-risk") == (found, bool(found))


def test_a_thread_that_is_told_that_it_compiles(each_torch):
    result = checked(SCRIPTS / "asks_is_compiling.py", python=each_torch.python)
    leaks = (
        release(each_torch) == "2.13"
    )  # on 2.11 only an export sets the flag, and on 2.16 it is per thread
    assert result.verdict == ("needs-guard" if leaks else "nothing-found")
    assert kinds(result, "plain") == ({"is-compiling"} if leaks else set())


def test_errors_that_a_pool_swallows_are_shown_with_their_line():
    done = fxlab("check", "--guarded-only", "pool_swallows_errors.py", cwd=SCRIPTS)
    assert "pool_swallows_errors.py:16: return model(x) @" in done.stdout
    assert "nothing went wrong" not in done.stdout and "Errors that it cannot tie" in done.stdout
    assert re.search(r"whole output is in \S+run-1.log", done.stderr)


def test_a_pools_task_is_named_by_the_line_that_submitted_it():
    result = checked(SCRIPTS / "stock_module_in_pool.py", as_is=True)
    lines = [result.findings[0][key].rpartition(".py:")[2][:2] for key in ("line", "culprit_line")]
    assert (result.verdict, lines) == ("at-risk", ["14", "11"])


@pytest.mark.parametrize("name", ["sh", "torchrun", "pytest"])
def test_a_command_is_checked_by_its_own_name(script, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # activates the venv
    text = HEAD + AT_RISK["a loader that draws"][2]
    script(text, "job.py"), script(f"def test_job():\n    exec({text!r}, {{}})", "test_job.py")
    script(f"set -e\n{sys.executable} job.py\n", "run.sh")
    one_machine = [
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = {"sh": ["run.sh"], "torchrun": ["torchrun", *one_machine, "job.py"], "pytest": ["pytest", "-q"]}
    result = check(command[name], folder=tmp_path, as_is=True)[0]
    assert (result.verdict, kinds(result, "as-is")) == ("at-risk", {"draws-rewound"}), result.detail


def test_check_works_on_each_release(each_torch, script):
    result = checked(script(HEAD + AT_RISK["a caught error"][2]), python=each_torch.python)
    assert (result.verdict, "race-error" in kinds(result, "plain")) == ("needs-guard", True), result.detail
    assert result.runs["plain"]["unattached"] == result.runs["guarded"]["unattached"] == []


def test_a_child_that_dies_on_a_signal_fails_the_job(script):
    job = script("import subprocess; subprocess.run(['sh', '-c', 'kill -SEGV $$'])")
    result = checked(job, guarded_only=True)
    assert (result.verdict, "died on SIGSEGV" in result.detail) == ("fails-anyway", True)


def test_a_detector_that_cannot_attach_is_named_and_rules_out_an_all_clear(script):
    unknown_torch = "import torch.utils.checkpoint as c; del c.CheckpointFunction.forward\n"
    job = script(
        "import changed, os\nos.environ['SET_UP'] = '1'\n"
        + HEAD
        + CORRECT["producer with its own generator"][1]
    )
    script(unknown_torch, "changed.py")
    result = checked(job, guarded_only=True)
    assert (result.verdict, "CheckpointFunction.forward" in result.detail) == ("no-overlap", True)


def test_the_crash_of_a_machine_with_no_gpu_is_named_and_got_past(script):
    result = checked(cases()["compile_after_thread_exit"])
    assert (result.verdict, "device-guard" in kinds(result, "plain")) == ("needs-guard", True)
    assert result.runs["plain"]["failure"] == ""


def test_seconds_also_end_a_child_in_a_session_of_its_own(script, tmp_path):
    job = script(f"""
        import subprocess, time
        child = subprocess.Popen(["sh", "-c", "sleep 600 & echo $! > {tmp_path}/pid"], start_new_session=True)
        time.sleep(600)
    """)
    checked(job, seconds=2, guarded_only=True)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_flood_of_output_is_not_read_whole(script):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, resource.RLIM_INFINITY))

    lift = "import resource as r; r.setrlimit(r.RLIMIT_DATA, (r.RLIM_INFINITY,) * 2)"
    job = script("for _ in range(400): print('x' * 2**20)")
    folder = script(f"import sys\nif 'check' not in sys.orig_argv: {lift}", "sitecustomize.py").parent
    options = {"preexec_fn": limit_memory, "env": {"PYTHONPATH": f"{ROOT}:{folder}"}}
    done = fxlab("check", "--guarded-only", job, **options)
    assert (done.returncode, done.stdout.partition(":")[0]) == (3, "no-overlap"), done.stderr[-2000:]


def test_the_page_quotes_an_error_as_it_was(script, tmp_path):
    message = "POST /v1/chat/completions cost $A and $B <b>"
    job = script(f"""
        import threading, torch
        def serve():
            raise ValueError("\\x1b[31m{message}\\x1b[0m\\x1b]0;title\\x07")
        threading.Thread(target=serve, name="服务").start()
    """)
    done = fxlab("check", "--guarded-only", "--include-private", "-o", tmp_path / "out", job, "/a/b", "c/d")
    page = re.sub(r"base64,[\w+/=]+", "", (tmp_path / "out" / "check.html").read_text())
    assert f"服务 failed with ValueError: {html.escape(message)}" in page
    assert "\x1b" not in page + done.stdout and "Warning" not in page + done.stderr
    assert f"{job} /a/b c/d" in page and "script.py:4" in page and "<script" not in page


def test_a_thread_that_is_told_that_it_compiles_during_an_export(script):
    text = (SCRIPTS / "asks_is_compiling.py").read_text().replace("layer(torch.ones(2))", "torch.ones(2)")
    exports = "torch.export.export(torch.nn.ReLU(), (torch.ones(1),))"
    result = checked(script(re.sub(r"(?m)^torch.compile\(.*", exports, text)))
    assert (result.verdict, kinds(result, "plain")) == ("needs-guard", {"is-compiling"})
