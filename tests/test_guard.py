import ast
import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, run_python

CASES_FILE = ROOT / "tests" / "guard_cases.py"
CASES = [
    node.name
    for node in ast.parse(CASES_FILE.read_text()).body
    if isinstance(node, ast.FunctionDef) and any(ast.unparse(d) == "case" for d in node.decorator_list)
]


@pytest.fixture(scope="module")
def outcomes(runner):
    done = run_python(runner.python, CASES_FILE, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_promise(outcomes, name):
    assert outcomes[name] == "ok", outcomes[name]


def test_guard_imports_only_torch_triton_and_the_standard_library():
    imported = set()
    for path in (ROOT / "fxlab" / "guard").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level < 2, f"{path.name} reaches outside the guard"
                imported |= set() if node.level else {node.module}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "triton"}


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
        runpy.run_path({str(ROOT / "data" / "cases" / "overlapping_make_fx.py")!r}, run_name="__main__")
    """)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("look", ["turn.has_stalled()", "waits_on_lock(peer)"])
def test_a_collection_during_a_look_at_another_thread_does_not_deadlock(script, look):
    """Early Python 3.11 hangs if it frees a threading.local from inside sys._current_frames()."""
    program = script(f"""
        import gc, threading
        from fxlab.guard.turn_lock import _Turn
        from fxlab.rig.gates import waits_on_lock

        for allocations in range(40):
            gc.disable()
            (peer := threading.Thread(target=threading.Event().wait, args=(60,), daemon=True)).start()
            turn = _Turn(is_compile=False)
            turn.thread = peer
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
