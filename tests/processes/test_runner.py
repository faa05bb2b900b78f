import json
import os
import re
import signal
import subprocess
import sys
import time

import cloudpickle
import psutil
import pytest
from conftest import fxlab as cli

import fxlab
from fxlab.experiment.scripts import run_script
from fxlab.experiment.workbench import Workbench
from fxlab.paths import shipped
from fxlab.processes.jobs import Job, wait_until
from fxlab.processes.runner import runner_for

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_hang_keeps_stacks_and_leaves_no_process(tmp_path):
    def stuck_here():
        child = subprocess.Popen(["sleep", "600"])
        (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)

    result = fxlab.run("nested-trace", stuck_here, timeout=4)
    assert result.outcome == "hang"
    assert "stuck_here" in result.tracebacks["every thread"]
    assert wait_until(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 10)


def test_a_death_costs_only_its_own_experiment():
    def segfault():
        os.kill(os.getpid(), signal.SIGSEGV)

    def leave():
        os._exit(0)

    def kill_the_parent():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    results = fxlab.matrix("nested-trace", [segfault, leave, kill_the_parent, "none"])
    assert [result.outcome for result in results] == ["killed", "killed", "killed", "ok"]
    assert "SIGSEGV" in results[0].detail


def test_a_remedy_that_fails_proves_nothing():
    result = fxlab.run("nested-trace", lambda: 1 / 0)
    assert result.outcome == "invalid"
    assert "ZeroDivisionError" in result.tracebacks["MainThread"]


@pytest.mark.parametrize(
    ("blocked_by", "outcome", "waited"), [("lock", "ok", True), ("sleep", "invalid", False)]
)
def test_a_waiting_bystander_is_told_from_a_slow_one(blocked_by, outcome, waited):
    def remedy():
        import threading

        from fxlab.experiment.hazards import tracing

        lock, trace = threading.Lock(), tracing.trace

        def delayed(*args):
            if blocked_by == "sleep" and threading.current_thread().name == "bystander":
                time.sleep(4)
            with lock:
                trace(*args)

        tracing.trace = delayed

    result = fxlab.run("trace-vs-trace", remedy, timeout=10)
    assert (result.outcome, result.waited) == (outcome, waited)


def test_a_threads_death_is_announced_once(capsys):
    with runner_for().server() as worker:
        path = str(shipped("data") / "examples" / "bad_index.py")
        arguments = {"remedy": "none", "path": path, "text": None, "options": {}}
        job = Job(worker, "experiment.harness.script:perform", arguments, 60)
        job.wait(announce_deaths=True)
    said = capsys.readouterr().err
    assert [said.count(f"drafter-{n} died:\nTraceback") for n in range(3)] == [1, 1, 1]


def test_a_fresh_interpreter_agrees_with_a_fork():
    assert fxlab.run("compile-vs-call", fresh=True).detail == fxlab.run("compile-vs-call").detail


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_interrupting_the_command_leaves_no_process(how):
    command = [sys.executable, "-m", "fxlab", "matrix", "--hazard", "compile-vs-call", "--remedy", "none"]
    process = psutil.Popen(
        [*command, "--repeat", "500", "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert process.stderr.readline().startswith("[1/500]")
    assert wait_until(lambda: len(process.children(recursive=True)) > 1, 30)
    family = process.children(recursive=True)
    process.send_signal(how)
    output = process.communicate(timeout=60)[0]
    assert wait_until(lambda: all(gone(member.pid) for member in family), 20)
    if how == signal.SIGINT:
        document = json.loads(output)
        assert (process.returncode, document["format"], document["interrupted"]) == (130, 1, True)
        assert document["results"][0].keys() >= {"hazard", "remedy", "torch", "outcome", "detail", "seconds"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matrix", "--hazard", "nope"], "compile-vs-call, compile-vs-compile"),
        (["matrix", "--remedy", "nope"], "none, local-wrapper"),
        (["matrix", "--remedy", "processes"], "fxlab bench"),
        (["matrix", "--repeat", "0"], "repeat must be"),
        (["matrix", "--torch", "newest"], "such as '2.13.0'"),
        (["matrix", "--torch", "2.9.0"], "2.11 or later"),
        (["matrix", "--python", "/no/such/python"], "not an executable"),
        (["bench", "--remedy", "nope"], "guard, processes"),
        (["report", "nope"], "00_findings"),
        (["exec", "nope.py"], "no such file"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_an_interpreter_without_torch(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, timeout=120)
    with pytest.raises(fxlab.FxlabError, match="No module named 'torch'"):
        fxlab.run("nested-trace", python=tmp_path / "bin" / "python")


@pytest.mark.parametrize(("offline", "message"), [(False, "no such release"), (True, "cannot be reached")])
def test_a_torch_that_cannot_be_installed(tmp_path, offline, message):
    (tmp_path / "index" / "torch").mkdir(parents=True)
    (tmp_path / "index" / "torch" / "index.html").write_text('<a href="torch-2.11.0-py3-none-any.whl">x</a>')
    index = "http://127.0.0.1:1/simple" if offline else (tmp_path / "index").as_uri()
    environment = {"FXLAB_CACHE": str(tmp_path), "UV_DEFAULT_INDEX": index, "UV_HTTP_RETRIES": "0"}
    done = cli("matrix", "--torch", "2.99.0", env=environment)
    assert done.returncode == 2
    assert "gigabytes" in done.stderr
    assert message in done.stderr
    assert not any(path.is_dir() for path in (tmp_path / "envs").iterdir())


@pytest.mark.parametrize(
    ("text", "outcome", "detail"),
    [
        ("import torch\nassert __name__ == '__main__'", "ok", "status 0"),
        ("assert 1 == 2, 'off by one'", "wrong", "off by one"),
        ("raise SystemExit('not equal')", "wrong", "not equal"),
        ("import os\nos._exit(3)", "wrong", "status 3"),
        ("import os\nos._exit(0)", "ok", "status 0"),
        ("def broken(:", "crash", "SyntaxError"),
        ("import threading\nthreading.Timer(0.2, lambda: 1 / 0).start()", "crash", "ZeroDivisionError"),
        ("import threading\nthreading.Event().wait(60)", "hang", "still running"),
        ("import os\nos.abort()", "killed", "SIGABRT"),
        ("print('n/a: no such feature')", "unavailable", "no such feature"),
    ],
)
def test_a_script_is_an_experiment(text, outcome, detail):
    result = run_script(text, timeout=5 if outcome == "hang" else 60)
    assert (result.script, result.remedy, result.outcome) == ("cell", "none", outcome)
    assert detail in result.detail
    assert outcome not in ("crash", "hang") or any("cell.py" in text for text in result.tracebacks.values())


def test_every_hook_of_a_remedy_reaches_a_script():
    in_a_worker = (
        "import torch, concurrent.futures as futures\n"
        "ask = lambda: torch._dynamo.config.force_compile_during_fx_trace\n"
        "assert futures.ThreadPoolExecutor().submit(ask).result(30)"
    )
    uncompiled = "import torch\nassert torch.compile(backend='eager')(abs) is abs"
    for text, remedy in ((in_a_worker, "force-compile"), (uncompiled, "eager")):
        assert [run_script(text, name).outcome for name in ("none", remedy)] == ["wrong", "ok"]
    assert run_script("pass", "warm-up").outcome == "invalid"


def test_a_missing_script_or_study_is_an_error(tmp_path):
    with pytest.raises(fxlab.FxlabError, match="no such file"):
        run_script(tmp_path / "absent.py")
    for name in ("sooak", "timing", "sweep:nothing"):
        with pytest.raises(fxlab.FxlabError, match=r"unknown study.*attention_check.*sweep"):
            Workbench("quick", "cpu").study(name)


def test_a_remedys_own_error_is_never_drawn_as_a_race():
    def at_once():
        raise KeyError("typo")

    def wrapping(before):
        def remedy():
            from torch.fx import Tracer

            trace = Tracer.trace
            Tracer.trace = lambda *args, **kwargs: (before(), trace(*args, **kwargs))[1]

        return remedy

    def on_a_worker():
        import threading

        assert threading.current_thread() is threading.main_thread(), "typo"

    def in_a_library():
        import threading

        if threading.current_thread().name == "holder":
            print("my print"), json.loads("typo")

    for remedy in (at_once, wrapping(on_a_worker), wrapping(lambda: json.loads("typo"))):
        found = fxlab.matrix("compile-vs-call", remedy)
        assert (found[0].outcome, found[0].remedy_raised) == ("invalid", True)
        assert re.search("typo|JSONDecodeError", "".join(found[0].tracebacks.values()))
        assert [text.get_text() for text in fxlab.plots.grid(found).axes[0].texts] == ["bug"]
    for hazard, before in (("nested-trace", lambda: json.loads("typo")), ("compile-vs-call", in_a_library)):
        found = fxlab.run(hazard, wrapping(before))
        assert (found.outcome, found.remedy_raised) == ("invalid", True)
        assert 'json.loads("typo")' in "".join(found.tracebacks.values())
    assert found.printed == "my print\n"
    for hazard in ("compile-vs-call", "trace-vs-trace"):
        assert fxlab.run(hazard, wrapping(int)).outcome == "crash"


def test_guarded_takes_and_returns_a_readers_own_objects(capsys):
    import torch

    class Scale(torch.nn.Module):
        def forward(self, x):
            return x * factor

    factor, lab = 3, Workbench("quick", "cpu")
    found = lab.guarded(lambda: (print(1, end=""), {7: Scale()(torch.ones(10_000))}, 0.25))
    assert (found[1][7].sum(), found[2], type(found), capsys.readouterr().out) == (30_000, 0.25, tuple, "1")
    assert lab.guarded(lambda: (torch._dynamo.config.recompile_limit, torch.backends.cudnn.enabled)) == (
        8,
        True,
    )
    with pytest.raises(fxlab.FxlabError, match="ZeroDivisionError"):
        lab.guarded(lambda: 1 / 0)


def test_guarded_takes_the_options_of_install():
    status = Workbench("quick", "cpu").guarded(lambda: fxlab.guard.status(), skip=["export_load"])
    assert (status["export_load"].state, status["tracing_flag"].state) == ("not installed", "applied")


def test_a_script_may_be_named_by_a_string(script):
    assert run_script(str(script("print('from the file')"))).printed == "from the file\n"
    with pytest.raises(fxlab.FxlabError, match="no such file"):
        run_script("absent.py")


def test_a_file_is_a_remedy_by_its_install(script, tmp_path):
    script("SWITCH = 'error_on_nested_fx_trace'", "beside.py")
    fix = "import beside, torch\ndef install():\n    setattr(torch._dynamo.config, beside.SWITCH, False)"
    files = [script(fix, "my-fix.py"), script("def install(): pass", "guard.py"), script("", "empty.py")]
    found = fxlab.matrix("compile-vs-call", [files[0], str(files[1]), files[2]])
    assert [(result.remedy, result.outcome) for result in found] == [
        ("my-fix", "uncompiled"),
        ("guard.py", "crash"),
        ("empty", "invalid"),
    ]
    assert "no attribute 'install'" in found[2].detail
    (timed,) = fxlab.bench(script("def install(): 1 / 0", "typo.py"), workload="attention", slices=0)
    assert (timed.remedy, timed.arm, timed.outcome) == ("typo", "typo", "invalid")
    with pytest.raises(fxlab.FxlabError, match="no such file"):
        fxlab.bench(tmp_path / "absent.py")
