import ast
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import __version__, guard, ledger, run
from fxlab.experiment.scripts import run_script

# For each of the guard's patches, the hazards that it is there to stop.
NEEDED_FOR = {
    "tracing_flag": ["compile-vs-call", "compile-vs-compile"],
    "module_calls": ["trace-vs-module", "trace-vs-call"],
    "take_turns": ["trace-vs-trace", "cond-vs-compile", "print-vs-export"],
    "compiling_flag": ["is-compiling-leak"],
    "node_meta": ["mask-vs-compile"],
    "shared_generator": ["checkpoint-vs-draw"],
    "random_state": ["rng-rewind", "rng-restore-lost"],
    "config_layers": ["config-leak"],
    "duplicate_compiles": ["duplicate-compile", "accumulated-limit"],
    "global_settings": ["setting-stuck"],
    "stale_graphs": ["stale-graph"],
    "checkpoints": ["recompute-vs-compile"],
    "limit_per_gpu": ["limit-across-gpus"],
    "export_isolation": ["call-vs-export"],
    "anomaly_mode": ["anomaly-leak"],
    "fullgraph_count": ["fullgraph-count"],
    "export_load": ["load-vs-load"],
    "dynamo_flags": ["copy-vs-compile"],
    "graph_inputs": ["stream-vs-compile"],
    "triton_autotuner": ["triton-autotuner"],
    "inductor_kernels": ["caching-autotuner"],
    "cuda_graphs": ["cudagraph-tls"],
    "cuda_graph_steps": ["cudagraph-step"],
    "device_guard": ["device-guard"],
}
CASES = [
    f"{path.stem}.{node.name}"
    for path in sorted((ROOT / "tests" / "guard" / "promises").glob("*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
]
RUN_A_CASE = """
import os, sys, torch
sys.path.insert(0, {tests!r})
getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
from promises.{module} import {function}
{function}()
os._exit(0)  # some cases leave threads waiting
"""


@pytest.mark.parametrize("name", CASES)
def test_promise(each_torch, name):
    module, function = name.split(".")
    program = RUN_A_CASE.format(tests=str(ROOT / "tests" / "guard"), module=module, function=function)
    result = run_script(program, python=each_torch.python, timeout=180)
    assert result.outcome == "ok", "\n".join([result.detail, *result.tracebacks.values()])


@pytest.mark.parametrize("patch", guard.status())
def test_each_patch_works_alone(runner, patch):
    for hazard in NEEDED_FOR[patch]:
        result = run(hazard, "guard", python=runner.python, remedy_options={"only": [patch]})
        assert result.outcome in ("ok", "unavailable"), (hazard, result.detail, result.tracebacks)


@pytest.mark.fast
def test_the_ledger_names_a_hazard_that_each_patch_is_needed_for():
    fixed = [entry for entry in ledger.entries() if entry["state"] == "fixed"]
    assert fixed and all(entry["hazard"] in NEEDED_FOR[entry["patch"]] for entry in fixed)


@pytest.mark.fast
@pytest.mark.parametrize("patch", [*guard.status(), "own_rng", "release_gil"])
def test_each_patch_explains_itself(patch):
    text = ast.get_docstring(ast.parse((ROOT / "fxlab" / "guard" / "patches" / f"{patch}.py").read_text()))
    assert all(
        f"\n{part}: " in text.replace("Triton:", "Torch:") for part in ("Torch", "Fails", "Change", "Assumes")
    )


def test_a_copy_of_the_guard_knows_its_release():
    assert guard.__version__ == __version__ and f"## {__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_command_tries_every_patch_and_prints_the_diff(runner):
    status = fxlab("guard", python=runner.python)
    assert status.returncode == 0, status.stdout + status.stderr
    assert [line.split()[0] for line in status.stdout.splitlines()[1:]] == list(guard.status())
    diff = fxlab("guard", "--diff", python=runner.python).stdout
    assert "--- torch._inductor.cudagraph_trees.mark_step_begin" in diff and "waits in" not in diff


def test_every_patch_applies_on_a_host_with_a_gpu(runner):
    """A stand-in: torch counts one GPU."""
    program = (
        "import torch, fxlab.guard; torch.cuda.device_count = lambda: 1; fxlab.guard.install(strict=True)"
    )
    result = run_script(program, python=runner.python)
    assert result.outcome == "ok", result.detail


BESIDE_A_LIBRARY = """
    {first}
    import threading, time, torch, fxlab.guard
    fxlab.guard.install(strict=True)
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    assert torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1)).item() == 2
    assert torch.fx.symbolic_trace(torch.nn.ReLU())(torch.ones(1)).item() == 1
    {last}
"""
PROFILED = """
    import torch, yappi
    def after_the_compile():
        pass
    yappi.start()
    torch.compile(lambda x: x * 2, backend=lambda graph, _: (torch.rand(1), graph)[1])(torch.ones(1))
    after_the_compile()
    assert "after_the_compile" in [function.name for function in yappi.get_func_stats()]
"""


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("import eventlet; eventlet.monkey_patch()", ""),
        ("import gevent.monkey; gevent.monkey.patch_all()", ""),
        ("import yappi", "import profiled"),
    ],
    ids=["eventlet", "gevent", "yappi"],
)
def test_a_compile_works_beside(script, first, last):
    script(PROFILED, "profiled.py")
    done = run_python(sys.executable, script(BESIDE_A_LIBRARY.format(first=first, last=last)))
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.fast
def test_guard_imports_only_torch_triton_and_the_standard_library():
    imported = set()
    for path in (ROOT / "fxlab" / "guard").rglob("*.py"):
        depth = len(path.relative_to(ROOT / "fxlab" / "guard").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= depth, f"{path.name} reaches outside the guard"
                imported |= set() if node.level else {node.module}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "triton"}


@pytest.mark.fast
def test_importing_fxlab_loads_neither_torch_nor_pandas():
    code = "import sys, fxlab.cli; from fxlab import bench, guard, load, run, triage; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60
    )
    assert not {"torch", "pandas", "matplotlib"} & set(loaded.stdout.split())


def test_installing_does_not_start_cuda_or_load_inductor(runner):
    """Even asking whether CUDA is available would spoil it for forked children."""
    code = (
        "import sys, torch._dynamo, fxlab.guard; torch.cuda.is_available = torch.cuda._lazy_init = None;"
        "fxlab.guard.install(); assert 'torch._inductor.compile_fx' not in sys.modules;"
        "assert 'cannot apply' not in [status.state for status in fxlab.guard.status().values()]"
    )
    done = run_python(runner.python, "-c", code)
    assert done.returncode == 0, done.stderr


def test_the_folder_works_when_copied_into_another_package(tmp_path, script):
    shutil.copytree(ROOT / "fxlab" / "guard", tmp_path / "theirs" / "thread_fix")
    program = script(f"""
        import runpy, sys
        sys.modules["fxlab"] = None
        from theirs import thread_fix
        thread_fix.install()
        assert "cannot apply" not in [status.state for status in thread_fix.status().values()]
        runpy.run_path({str(ROOT / "data" / "cases" / "trace_vs_trace.py")!r}, run_name="__main__")
    """)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_two_copies_in_one_process_act_as_one(tmp_path):
    shutil.copytree(ROOT / "fxlab" / "guard", tmp_path / "thread_fix")
    result = run_script(f"""if True:
        import sys, torch, fxlab.guard
        sys.path.append({str(tmp_path)!r})
        import thread_fix
        thread_fix.install(only=["node_meta"], strict=True)
        fxlab.guard.install(own_rng=True, strict=True)
        assert thread_fix.status() == fxlab.guard.status()
        assert thread_fix.status()["own_rng"].state == "applied"
        fxlab.guard.uninstall()
        assert thread_fix.diff() == ""
    """)
    assert result.outcome == "ok", result.tracebacks


@pytest.mark.parametrize("look", ["stack_of(peer)", "waits_on_lock(peer)"])
def test_a_collection_during_a_look_at_another_thread_does_not_deadlock(script, look):
    """Early Python 3.11 hangs if it frees a threading.local from inside sys._current_frames()."""
    program = script(f"""
        import gc, threading
        from fxlab.results.stacks import stack_of
        from fxlab.experiment.harness.gates import waits_on_lock

        for allocations in range(40):
            gc.disable()
            (peer := threading.Thread(target=threading.Event().wait, args=(60,), daemon=True)).start()
            garbage = [threading.local()]
            garbage.append(garbage)
            del garbage
            gc.set_threshold(gc.get_count()[0] + allocations)
            gc.enable()
            {look}
            assert gc.isenabled()
        gc.disable()
        {look}
        print(gc.isenabled())
    """)
    done = run_python(sys.executable, program, timeout=30)
    assert done.stdout == "False\n", done.stderr
