import importlib.metadata
import json
import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT, fxlab, release

from fxlab import load, plots, triage
from fxlab.tools.check.runs import open_record

PROBE = """
    '''The docstring.'''
    from __future__ import annotations
    import atexit, json, os, pickle, sys
    os.environ["PROBE"] = "1"
    class Thing: pass
    def annotated(x: Undefined): pass
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing()))).__name__))
    same = sys.modules["__main__"].__dict__ is globals()
    about = [__name__, __file__, __doc__, __package__, same, sorted(globals())]
    print(json.dumps([sys.argv, sys.path[0], *about]))
    sys.exit(7)
"""


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


@pytest.mark.parametrize("target", [["probe.py"], ["-m", "probe"], ["."]])
def test_a_script_cannot_tell_exec_from_python(script, tmp_path, target):
    script(PROBE, "probe.py"), script(PROBE, "__main__.py")
    arguments = [*target, "--watch", "-m", "--", "two words", "-h"]
    ours, theirs = fxlab("exec", *arguments, cwd=tmp_path), python(*arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr) == (7, "")
    assert ours.stdout.replace("/./", "/") == theirs.stdout.replace("/./", "/").replace(
        f'{tmp_path}/."', f'{tmp_path}"'
    )
    assert json.loads(ours.stdout.splitlines()[0])[0][1:] == arguments[len(target) :]


@pytest.mark.parametrize(
    "text", ["def f():\n    raise KeyError(1)\nf()\n", "def (:\n", "raise SystemExit('why')\n"]
)
def test_failures_read_as_under_python(script, text):
    ours, theirs = fxlab("exec", script(text)), python(script(text))
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr)


@pytest.mark.parametrize("before", [[], [sys.executable]], ids=["as a script", "as a command"])
def test_the_guard_arrives_with_torch_and_after_the_scripts_variables(script, before):
    path = script("""
        import os, torch
        os.environ["TORCHINDUCTOR_CPP_WRAPPER"] = "1"
        import torch._inductor.config, fxlab.guard
        print(torch._inductor.config.cpp_wrapper, fxlab.guard.status()["module_calls"].state)
    """)
    done = fxlab("exec", *before, path)
    assert (done.stdout, done.stderr) == ("True applied\n", "")


def test_another_environments_command_runs_on_its_own_python(script, tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    command = script(f"#!{tmp_path / 'python'}\nimport sys\nprint(sys.executable)", "torchrun")
    assert fxlab("exec", command).stdout == f"{tmp_path / 'python'}\n"


def test_only_skip_and_strict_reach_install(script):
    job = script("""
        import torch, fxlab.guard
        print(*(name for name, status in fxlab.guard.status().items() if status.state == "applied"))
    """)
    flags = ["--only", "node_meta,export_load,anomaly_mode", "--skip", "anomaly_mode", "--strict"]
    assert fxlab("exec", *flags, job).stdout == "node_meta export_load\n"
    rows = re.findall(r"(?m)^# \| (\w+) +\| +\d+ \|", fxlab("guard", "--diff", *flags).stdout)
    assert rows == ["node_meta", "export_load"]
    for command in (["guard"], ["exec"], ["check"]):
        done = fxlab(*command, "--skip", "node_meta,nope")
        assert (done.returncode, "unknown patch 'nope'; choose from" in done.stderr) == (2, True)


def test_the_example_lives_under_the_guard(each_torch, tmp_path):
    backend = [] if release(each_torch) == "2.11" else ["aot_eager"]  # the default, Inductor, is slower
    example = [ROOT / "data" / "examples" / "three_drafters.py", *backend]
    # Torch's shared cache may hold a flex kernel built for fewer OpenMP threads, which overruns its buffers.
    own_cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = ["exec", "--record", tmp_path / "guarded.json", *example]
    guarded = fxlab(*command, python=each_torch.python, env=own_cache)
    assert (guarded.returncode, guarded.stdout) == (0, "3 of 3 drafters finished\n"), guarded.stderr
    assert load(tmp_path / "guarded.json")[0].outcome == "ok"


HELD = """
    import threading, torch
    from concurrent.futures import ThreadPoolExecutor
    fast = torch.compile(lambda x: x + 1, backend="eager")
    fast(torch.ones(1))
    inside, leave = threading.Event(), threading.Event()
    def traced(x):
        inside.set(), leave.wait(30)
        return x
    def the_culprits_own_function():
        torch.fx.symbolic_trace(traced)
    threading.Thread(target=the_culprits_own_function, name="exporter").start()
    inside.wait(30)
    def caught():
        try:
            fast(torch.ones(1))
        except RuntimeError:
            pass
    threading.excepthook = lambda args: None
    for name, work in (("caught", caught), ("module", lambda: torch.nn.ReLU()(torch.ones(1)))):
        (victim := threading.Thread(target=work, name=name)).start()
        victim.join(30)
    ThreadPoolExecutor(1, "pool").submit(fast, torch.ones(1)).exception(30)
    leave.set()
"""


def test_watch_names_the_holder_however_the_victim_fails(script, tmp_path):
    done = fxlab("exec", "--watch", "--no-guard", script(HELD), cwd=tmp_path)
    record = load(next(tmp_path.glob("fxlab-watch-*.json")))
    blamed = [(failure["thread"], failure["culprit"]) for failure in record[0].failures]
    assert blamed == [("caught", "exporter"), ("module", "exporter"), ("pool_0", "exporter")]
    assert "the_culprits_own_function" in done.stderr
    assert "/torch/" in record[0].failures[0]["culprit_stack"].rpartition("File ")[2]
    assert "Timeline:" in done.stderr
    assert "NameError" in record[0].tracebacks["module"]
    assert "exporter: trace traced" in plots.timeline(record).alt


def test_triage_reads_a_watched_log_as_it_would_an_unwatched_one(script, tmp_path):
    path = script(HELD.replace("threading.excepthook = lambda args: None", ""))
    (tmp_path / "log").write_text(fxlab("exec", "--watch", "--no-guard", path, cwd=tmp_path).stderr)
    assert "Stack of exporter" in (tmp_path / "log").read_text()
    assert [(found.thread, found.verdict) for found in triage(tmp_path / "log")] == [("module", "thread-bug")]


def test_a_record_replaces_only_a_record(script, tmp_path):
    path = script("print('ran')")
    (tmp_path / "matrix.json").write_text('{"format": 1, "kind": "matrix", "environment": {}, "results": []}')
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name in ("script.py", "matrix.json", "pipe", "folder"):
        done = fxlab("exec", "--record", tmp_path / name, path)
        assert (done.returncode, done.stdout, "would overwrite" in done.stderr) == (2, "", True)
    assert path.read_text() == "print('ran')"
    assert "No such file" in fxlab("exec", "--record", tmp_path / "absent" / "r.json", path).stderr
    (tmp_path / "r.json").touch()
    assert [fxlab("exec", "--record", tmp_path / "r.json", path).stdout for _ in range(2)] == ["ran\n"] * 2


def test_each_rank_has_its_own_record(script, tmp_path):
    for rank in "01":
        fxlab("exec", "--record", tmp_path / "r.json", script("pass"), env={"RANK": rank, "WORLD_SIZE": "2"})
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["r.rank0.json", "r.rank1.json"]


def test_watch_reports_the_recompile_limit_and_survives_a_kill(script, tmp_path):
    path = script("""
        import os, signal, torch
        torch._dynamo.config.recompile_limit = 1
        def bucket(x):
            return x + 1
        fast = torch.compile(bucket, backend="eager", dynamic=False)
        fast(torch.ones(2)), fast(torch.ones(3))
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    done = fxlab("exec", "--record", tmp_path / "record.json", path)
    assert "has hit recompile_limit" in done.stderr
    result = load(tmp_path / "record.json")[0]
    assert (result.outcome, result.over_recompile_limit) == ("killed", ["bucket (script.py:4)"])


def test_watch_blames_nobody_for_one_threads_mistake(script, tmp_path):
    path = script("""
        import torch
        fast = torch.compile(lambda x: x + 1, backend="eager")
        torch.fx.symbolic_trace(lambda x: fast(x))
    """)
    assert fxlab("exec", "--record", tmp_path / "record.json", path).returncode == 1
    assert [failure["culprit"] for failure in load(tmp_path / "record.json")[0].failures] == [None]


CHILDREN = """
    import multiprocessing, sys
    def work(fail):
        import torch, fxlab.guard
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        print(fxlab.guard.status()["module_calls"].state, flush=True)
        sys.exit(fail)
    if __name__ == "__main__":
        for method, fail in (("spawn", 0), ("fork", 3)):
            (child := multiprocessing.get_context(method).Process(target=work, args=(fail,))).start()
            child.join(120)
"""


def test_children_are_guarded_and_have_records_and_their_parent_answers_for_them(script, tmp_path):
    script("print('own sitecustomize', flush=True)", "sitecustomize.py")
    path = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    done = fxlab("exec", "--record", tmp_path / "r.json", script(CHILDREN), env=path)
    assert (done.stdout.count("applied"), done.stdout.count("own sitecustomize") >= 2) == (2, True), (
        done.stderr
    )
    parent = load(tmp_path / "r.json")[0]
    children = [load(tmp_path / name)[0] for name in parent.children]
    assert sorted((child.remedy, child.outcome, child.spans) for child in children) == [
        ("guard", "crash", 1),
        ("guard", "ok", 1),
    ]
    assert (parent.outcome, "exited with 3" in parent.detail) == ("crash", True)
    assert open_record(tmp_path / "r.json")[0].runs["guarded"]["spans"] == 2


def test_a_spawned_child_can_return_an_object_of_a_watched_scripts_own_class(script, tmp_path):
    job = script("""
        import multiprocessing
        class Thing: pass
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply_async(Thing).get(60)) is Thing)
    """)
    assert fxlab("exec", "--record", tmp_path / "r.json", job).stdout == "True\n"


def test_a_job_that_runs_exec_in_its_own_process_stays_watched(script, tmp_path):
    job = script("import torch; torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))")
    fxlab("exec", "--no-guard", "--record", tmp_path / "r.json", "-m", "fxlab", "exec", job)
    (result,) = open_record(tmp_path / "r.json")
    assert (result.verdict, result.runs["guarded"]["spans"] > 0) == ("watched: ok", True)


def test_a_record_claims_nothing_about_what_it_did_not_see(script, tmp_path):
    def record(text):
        fxlab("exec", "--record", tmp_path / "r.json", script(text))
        return load(tmp_path / "r.json")[0]

    assert ((found := record("pass")).remedy, found.outcome) == ("none", "invalid")
    isolated = record("import subprocess, sys, torch; subprocess.run([sys.executable, '-I', '-c', 'pass'])")
    assert (isolated.outcome, "could not reach" in isolated.detail) == ("invalid", True)


def test_wrong_gradients_are_not_ok(tmp_path):
    job = ROOT / "data" / "cases" / "checkpoint_vs_draw.py"
    fxlab("exec", "--no-guard", "--record", tmp_path / "r.json", job)
    assert load(tmp_path / "r.json")[0].failures[0]["kind"] == "checkpoint-mismatch"


def test_sigterm_is_a_clean_stop_and_still_stops(script, tmp_path):
    path = script("import os, signal, time, torch; os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)")
    assert fxlab("exec", "--record", tmp_path / "r.json", path).returncode == -15
    assert load(tmp_path / "r.json")[0].outcome == "ok"


@pytest.mark.fast
def test_a_word_that_is_no_command_gets_a_hint_only_if_it_is_a_module():
    assert "write: -m timeit" in fxlab("exec", "timeit").stderr
    absent = fxlab("exec", "no-such-launcher")
    assert (absent.returncode, "no such command" in absent.stderr, "-m" in absent.stderr) == (2, True, False)
    assert fxlab("--version").stdout == f"fxlab {importlib.metadata.version('fxlab')}\n"


def test_any_command_is_guarded_with_the_options_given(script, tmp_path):
    script("import torch, fxlab.guard; print(*[*fxlab.guard.status()][-2:]); raise SystemExit(7)")
    script(f"{sys.executable} script.py", "run.sh")
    for command in (["run.sh"], ["--", "env", sys.executable, "script.py"]):
        done = fxlab("exec", "--own-rng", "--release-gil", *command, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (7, "own_rng release_gil\n"), done.stderr


def test_watch_needs_no_fork(script, tmp_path):
    script("import os; del os.register_at_fork, os.fork", "sitecustomize.py")
    path = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    done = fxlab("exec", "--record", tmp_path / "r.json", script("print('ran')"), env=path)
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr


def test_every_detector_attaches(runner, script, tmp_path):
    job = script(
        "import torch, torch._export.serde.serialize, triton.runtime.autotuner, multiprocessing.pool"
    )
    fxlab("exec", "--record", tmp_path / "r.json", job, python=runner.python)
    assert (load(tmp_path / "r.json")[0].outcome, load(tmp_path / "r.json")[0].unattached) == ("ok", [])


def test_a_setting_left_behind_names_two_threads(tmp_path):
    fxlab("exec", "--record", tmp_path / "r.json", ROOT / "data" / "cases" / "sdpa_kernel_left_behind.py")
    found = load(tmp_path / "r.json")[0].failures[0]
    assert (found["kind"], found["other"] in (None, found["thread"])) == ("setting-left", False)


def test_a_worker_that_shuts_down_as_uvicorn_does_is_not_killed(script, tmp_path):
    worker = script(
        """
        import signal
        before = signal.signal(signal.SIGTERM, print)
        import torch
        signal.signal(signal.SIGTERM, before), signal.raise_signal(signal.SIGTERM)
    """,
        "worker.py",
    )
    parent = script(
        f"import subprocess, sys; print(subprocess.run([sys.executable, {str(worker)!r}]).returncode)"
    )
    assert fxlab("exec", "--record", tmp_path / "r.json", parent).stdout == "-15\n"
    result = load(tmp_path / "r.json")[0]
    assert (result.remedy, result.outcome, len(result.children)) == ("guard", "ok", 1)


def test_a_compiles_own_draws_on_one_thread_are_no_finding(script, tmp_path):
    path = script("""
        import torch
        for _ in range(2):
            torch.compile(lambda x: x + 1, backend=lambda graph, _: (torch.rand(1), graph)[1])(torch.ones(1))
    """)
    fxlab("exec", "--no-guard", "--record", tmp_path / "r.json", path)
    assert load(tmp_path / "r.json")[0].outcome == "ok"


def test_a_python_that_lost_the_guard_is_named_though_another_had_it(script, tmp_path):
    script("import torch, subprocess, sys; subprocess.run([sys.executable, '-E', '-c', '1'])", "kept.py")
    script("import torch, time; time.sleep(1)", "lost.py")
    script(f"{sys.executable} kept.py\nPYTHONPATH=$PWD {sys.executable} lost.py\n", "run.sh")
    said = fxlab("exec", "run.sh", cwd=tmp_path).stderr
    assert re.findall(r"runs without the guard: \S+ (.*?)\. ", said) == ["-E -c 1", "lost.py"]


@pytest.mark.parametrize("words", [["job.py", "fxlab.yaml"], ["-m", "job", "runs/fxlab"], ["fxlab.job.py"]])
def test_a_scripts_arguments_cannot_remove_the_guard(script, tmp_path, words):
    for name in ("job.py", "fxlab.job.py"):
        script("import torch, fxlab.guard; print(fxlab.guard.status()['module_calls'].state)", name)
    assert fxlab("exec", sys.executable, *words, cwd=tmp_path).stdout == "applied\n"


def test_a_scripts_arguments_cannot_hide_that_it_has_no_guard(script):
    job = script(
        "import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', '1', '--use_inductor'])"
    )
    assert "runs without the guard" in fxlab("exec", job).stderr
