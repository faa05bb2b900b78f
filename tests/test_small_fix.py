"""data/examples/small_fix.py, put to the guard's own trials. Each attack must also fail without it."""

import json
import shutil
import sys

import pytest
from conftest import ROOT, release, run_python

import fxlab
from fxlab.experiment.scripts import run_script
from fxlab.experiment.workbench import Workbench

FIX = ROOT / "data" / "examples" / "small_fix.py"
ERROR = "symbolically trace"
IMPORT = f"import sys; sys.path.append({str(FIX.parent)!r}); import small_fix\n"
# The differential test and the schedules call guard.install(). This makes that the small fix.
IN_THE_GUARDS_PLACE = f"{IMPORT}import fxlab.guard; fxlab.guard.install = lambda **_: small_fix.install()\n"
HEAD = """
import contextlib, threading, torch
from concurrent.futures import ThreadPoolExecutor
from torch.fx import _symbolic_trace as fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn.attention.flex_attention import flex_attention

x, q, other = torch.ones(2), torch.ones(1, 1, 16, 16), ThreadPoolExecutor(1)
warm = torch.compile(lambda x: x + 1, backend="eager")
warm(x)
inside, leave = threading.Event(), threading.Event()

def pause(x=None):
    inside.set()
    assert leave.wait(60)
    return x

def is_refused():
    try:
        warm(x)
    except RuntimeError as error:
        return "symbolically trace" in str(error)
    return False

def cond(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
"""
ATTACKS = {
    "traces overlap, and the first ends first": """
def second(x):
    leave.set()
    first.exception(60)
    refused.append(is_refused())
    return x

first, refused = other.submit(torch.fx.symbolic_trace, lambda x: pause(x)), []
assert inside.wait(60)
with contextlib.suppress(AssertionError):  # the traces also share CURRENT_PATCHER, which stays open
    torch.fx.symbolic_trace(second)
assert refused == [True], "the first trace's end switched off the second one's safety check"
assert not fx.is_fx_tracing() and not is_refused()
""",
    "eager cond and flex attention run beside a compile": """
def work():
    return cond(x), flex_attention(q, q, q), warm(x)

@torch.compiler.allow_in_graph
def gate(x):
    return pause(x + 1) if get_proxy_mode() else x + 1

expected = work()
compiling = other.submit(torch.compile(lambda x: gate(x), backend="aot_eager"), x)
assert inside.wait(60)
try:
    torch.testing.assert_close(work(), expected)
finally:
    leave.set()
compiling.result(60)
""",
    "eager flex attention begins in another thread's trace, and ends after it": """
trace = other.submit(torch.fx.symbolic_trace, lambda x: pause(x))
assert inside.wait(60)
with torch._higher_order_ops.utils._set_compilation_env():  # what it runs in, as cond does
    leave.set()
    trace.result(60)
assert not is_refused(), "the flag stays set for good"
""",
    "eager flex attention begins on another thread during a trace": """
def in_flex_attention():
    with torch._higher_order_ops.utils._set_compilation_env():
        pause()

def traced(x):
    other.submit(in_flex_attention)
    assert inside.wait(60)
    refused = is_refused()
    leave.set()
    assert refused, "the other thread switched off this one's safety check"
    return x

torch.fx.symbolic_trace(traced)
""",
}


@pytest.mark.fast
def test_it_is_at_most_60_lines():
    assert len(FIX.read_text().splitlines()) <= 60


@pytest.mark.parametrize(
    "torch", [None, pytest.param("2.12.1", marks=pytest.mark.other_torch)], ids=["installed", "2.12.1"]
)
def test_copied_alone_it_stops_the_race_of_notebook_02(torch, tmp_path):
    shutil.copy(FIX, tmp_path)
    race = (FIX.parent / "race.py").read_text()
    python, without_fxlab = Workbench("quick", "cpu", torch).python, "import sys; sys.modules['fxlab'] = None"
    plain, fixed = (
        run_python(python, "-c", f"{without_fxlab}; import small_fix; {call}\n{race}", cwd=tmp_path)
        for call in ("pass", "small_fix.install()")
    )
    assert ERROR in plain.stderr
    assert (fixed.stdout, fixed.returncode) == ("the bystander's call returned tensor([2., 2.])\n", 0)


@pytest.mark.parametrize("when", ["after-import", "after-wrap"])
def test_it_stops_the_forced_races_and_keeps_the_safety_check(each_torch, when):
    for hazard in ("compile-vs-call", "compile-vs-compile", "nested-trace"):
        result = fxlab.run(hazard, FIX, python=each_torch.python, when=when)
        assert result.outcome == "ok", (hazard, result.detail)


@pytest.mark.parametrize("attack", ATTACKS)
def test_an_attack(each_torch, attack):
    fixed = run_script(HEAD + ATTACKS[attack], FIX, python=each_torch.python)
    assert fixed.outcome == "ok", fixed.tracebacks
    if release(each_torch) == "2.11":
        plain = run_script(HEAD + ATTACKS[attack], python=each_torch.python)
        assert plain.outcome == "wrong" or ERROR in plain.detail


def test_cond_and_flex_attention_still_compile_inside_a_trace_and_dynamo_can_read_the_flag(each_torch):
    program = """
assert "cond" in make_fx(cond)(x).code
assert "flex_attention" in make_fx(lambda q: flex_attention(q, q, q))(q).code
asks = lambda x: x + fx.is_fx_tracing() + fx.is_fx_symbolic_tracing()
assert torch.equal(torch.compile(asks, backend="eager", fullgraph=True)(x), x)
"""
    result = run_script(HEAD + program, FIX, python=each_torch.python)
    assert result.outcome == "ok", result.tracebacks


def test_a_second_call_changes_nothing_and_nor_does_the_first_on_a_torch_that_is_fixed(each_torch):
    program = """
def state():
    return type(fx), fx.Tracer.trace, fx.is_fx_symbolic_tracing.__code__, fx.is_fx_tracing.__code__

plain = state()
small_fix.install()
once = state()
small_fix.install()
assert state() == once
assert (once == plain) == (torch.__version__ >= "2.14")
"""
    result = run_script(IMPORT + HEAD + program, python=each_torch.python)
    assert result.outcome == "ok", result.tracebacks


@pytest.mark.parametrize("remedy", ["disable-check", "module-replace", "patch-trace", "module-proxy"])
def test_it_says_so_where_another_patch_is_in_the_way(remedy):
    assert "small_fix does not fit" in run_script(f"{IMPORT}small_fix.install()", remedy).detail


def test_it_says_so_on_a_torch_that_has_no_such_check():
    older_torch = "import torch; del torch.fx._symbolic_trace.is_fx_symbolic_tracing\n"
    assert "small_fix does not fit" in run_script(f"{IMPORT}{older_torch}small_fix.install()").detail


@pytest.mark.parametrize("first", ["guard", FIX], ids=["the guard first", "the small fix first"])
def test_it_can_share_a_process_with_the_guard(first):
    """As under `fxlab exec` or `fxlab check`, for a job that has pasted it."""
    both = f"{IMPORT}import fxlab.guard; small_fix.install(); fxlab.guard.install(strict=True)\n"
    attack = ATTACKS["eager cond and flex attention run beside a compile"]
    result = run_script(f"{both}{HEAD}{attack}\nmake_fx(cond)(x)", first)
    assert result.outcome == "ok", result.tracebacks


@pytest.mark.benchmark
def test_no_schedule_meets_the_error_or_differs_from_plain_torch_without_an_overlap(tmp_path):
    """It claims those two things, and not the other rules."""

    def failures(remedy):
        search = f"""
import json, pathlib
from fxlab.experiment.studies.schedules import perform
found = perform({remedy!r}, schedules=200, shrink=0)
pathlib.Path({str(tmp_path / remedy)!r}).write_text(json.dumps(found["failed"]))
"""
        result = run_script(IN_THE_GUARDS_PLACE + search, timeout=900)
        assert result.outcome == "ok", result.tracebacks
        return json.loads((tmp_path / remedy).read_text())

    plain, fixed = failures("none"), failures("guard")
    print(f"failures: {len(plain)} plain, {len(fixed)} fixed; {sum(ERROR in str(each) for each in plain)} FX")
    assert any(ERROR in failure["detail"] for failure in plain)
    assert [each for each in fixed if ERROR in each["detail"] or each["rule"] == 6] == []


@pytest.mark.benchmark
def test_torchs_own_programs_cannot_tell_that_it_is_there():
    differential = ROOT / "tests" / "guard" / "differential.py"
    program = f"{IN_THE_GUARDS_PLACE}import runpy; runpy.run_path({str(differential)!r}, run_name='__main__')"
    done = run_python(sys.executable, "-c", program, "--every=8", "--alone", timeout=900)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["differences"] == {} and min(found["ran"].values()) >= 1


def test_threads_train_as_one_thread_does():
    sizes = {"lengths": (256, 384), "anchors": 8, "layers": 1, "steps": 4, "slices": 1}
    runs = Workbench("quick", "cpu").bench([FIX, {"remedy": "none", "serial": True}], **sizes)
    assert [(run.outcome, run.survivors, run.eager_calls) for run in runs] == [("ok", 3, 0)] * 2, runs
    threads, serial = ([loss for own in run.losses for loss in own[:4]] for run in runs)
    assert len(serial) == 12 and threads == pytest.approx(serial, abs=1e-4)
