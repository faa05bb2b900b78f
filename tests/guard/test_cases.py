"""Each script in data/cases and scripts/controls. They run plain too, to notice one that stops racing."""

import re

import pytest
from conftest import ROOT, assert_triage_knows, release, run_python

from fxlab import ledger
from fxlab.experiment.scripts import cases, run_script
from fxlab.processes.runner import runner_for

SCRIPTS = cases() | {path.stem: path for path in ROOT.glob("tests/guard/scripts/controls/*.py")}
HARMLESS = {
    "backend_traces_in_pool",
    "checkpoint_dropout_way_round",
    "compiled_code_sets_determinism",
    "compiled_vmap",
    "cond_backward_waits",
    "disable_nonrecursive",
    "import_traces_beside_compile",
    "isolate_recompiles",
    "locals_beside_trace",
    "pickle_rng_functions",
    "seeded_beside_logger",
    "setstate_through_helper",
    "traced_worker_bakes_weight",
}
ALL = "2.11 2.13 2.16"
# The releases on which each fails plain, and part of what it then says. Each passes guarded.
FIXED = {
    "anomaly_leak": (ALL, "hang"),
    "caching_autotuner": (ALL, "not enough values to unpack"),
    "call_vs_export": (ALL, "answer is a FakeTensor"),
    "checkpoint_vs_draw": (ALL, "entries are wrong"),
    "config_patch_decorator": ("2.11", "prior should be empty"),
    "copy_vs_compile": (ALL, "'copied during': False"),
    "cudagraph_step": (ALL, "has ended this step"),
    "duplicate_compile": (ALL, "shape number 5 ran in eager mode"),
    "fork_during_trace": (ALL, "module is not installed"),
    "limit_across_gpus": (ALL, "shape number 4 on cuda:1 ran in eager mode"),
    "list_change_lost_in_export": (ALL, "the export undid the change"),
    "load_vs_load": (ALL, "_CURRENT_DESERIALIZER"),
    "many_threads_many_shapes": (ALL, "wrong"),
    "mask_vs_compile": ("2.13 2.16", "KeyError: 'custom'"),
    "print_vs_export": (ALL, "fake tensor"),
    "recompute_vs_compile": (ALL, "a wrong gradient"),
    "rng_restore_lost": (ALL, "did nothing"),
    "rng_rewind": (ALL, "twice from ['torch', 'random']"),
    "setting_stuck": (ALL, "afterwards: torch.bfloat16"),
    "stale_graph": (ALL, "dropout stays on"),
    "stream_index_cleared": (ALL, "Index not registered"),
    "stream_vs_compile": (ALL, "used the second one's module"),
    "trace_vs_module": (ALL, "module is not installed"),
    "trace_vs_trace": (ALL, "CURRENT_PATCHER is None"),
    "triton_autotuner": (ALL, "not a mapping"),
}
# These force nothing, or rest on a use after free, so a plain run may get lucky. Each has a forced hazard.
BY_CHANCE = {
    "compile_after_thread_exit": "SIGSEGV|_ensureCUDADeviceGuardSet",
    "fullgraph_warm_calls": "found no compiled frames",
    "shared_model_six_threads": "symbolically trace|module is not installed",
}
# The releases on which each fails plain, and part of what it says when it fails guarded.
OPEN = {
    "annotate_round_a_pool": ("", "wrong"),
    "buffer_beside_export": (ALL, "OrderedDict mutated during iteration"),
    "compile_during_import": (ALL, "hang"),
    "compile_inside_sdpa_kernel": (ALL, "keeps math attention"),
    "compiled_autograd_switched_off": (ALL, "the backward ran without compiled autograd"),
    "config_lost": ("2.13 2.16", "only 8 of 12 shapes"),
    "division_error_changes_thread": ("2.13 2.16", "divisions by zero returned"),
    "export_changes_bystander": (ALL, "wrong"),
    "fake_op_loses_context": (ALL, "new_dynamic_size"),
    "reset_beside_calls": ("2.11 2.13", "SIGSEGV"),
    "sdpa_kernel_left_behind": (ALL, "flash attention is now off"),
    "seed_in_each_thread": (ALL, "seeded runs differ in threads"),
    "stance_skips_other_guards": (ALL, "got [2.0, 2.0]"),
    "submodule_replaced_in_trace": (ALL, "module is not installed"),
    "warm_call_waits_for_trace": ("2.11 2.13", "waited for the trace"),
    "warning_filter_lost": (ALL, "the filter is gone"),
}


def failure(runner, name, remedy, **options):
    """Everything that a run said, with its outcome first; or nothing, if it passed."""
    result = run_script(SCRIPTS[name], remedy, python=runner.python, timeout=120, remedy_options=options)
    if result.outcome == "unavailable":
        pytest.skip(result.detail)
    assert result.outcome != "invalid", result.detail
    said = [result.outcome, result.detail, result.get("printed", ""), *result.tracebacks.values()]
    return "" if result.outcome == "ok" else "\n".join(said)


def fails_with(said, expected):
    """`wrong` is the script's own assertion. A typo in it would be a `crash`."""
    return said.startswith(expected) if expected in ("wrong", "hang") else expected in said


@pytest.mark.fast
def test_every_case_is_in_one_group():
    assert sorted([*HARMLESS, *FIXED, *BY_CHANCE, *OPEN]) == sorted(SCRIPTS)
    assert OPEN.keys() == {entry["script"] for entry in ledger.entries() if entry["state"] == "open"}


@pytest.mark.fast
def test_each_bug_of_the_latest_release_is_run_on_it_plain_and_guarded():
    on_the_latest = {name for name, (releases, _) in (FIXED | OPEN).items() if "2.16" in releases}
    assert {bug["script"] for bug in ledger.entries(["bug"])} <= on_the_latest


@pytest.mark.parametrize("name", ["stale_graph", "recompute_vs_compile", "limit_across_gpus"])
def test_a_bug_that_needs_no_second_thread(each_torch, name):
    done = run_python(each_torch.python, SCRIPTS[name], "--one-thread", env={"CUDA_VISIBLE_DEVICES": ""})
    assert FIXED[name][1] in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED, *BY_CHANCE}))
def test_passes_guarded(each_torch, name):
    assert failure(each_torch, name, "guard") == ""


@pytest.mark.parametrize("name", ["seed_in_each_thread", "checkpoint_vs_draw"])
def test_passes_with_own_rng(each_torch, name):
    assert failure(each_torch, name, "guard", own_rng=True) == ""


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED}))
def test_plain(each_torch, name, tmp_path):
    releases, expected = FIXED.get(name, ("", ""))
    said = failure(each_torch, name, "none")
    assert fails_with(said, expected) if release(each_torch) in releases else said == "", said
    if said.startswith("crash"):
        assert_triage_knows([said], tmp_path)


@pytest.mark.parametrize("name", sorted(BY_CHANCE.keys() - {"fullgraph_warm_calls"}))
def test_plain_by_chance(name, tmp_path):
    """On the installed torch only, which does not count compiled frames."""
    runs = (failure(runner_for(), name, "none") for _ in range(15))
    said = next((each for each in runs if re.search(BY_CHANCE[name], each)), "")
    assert_triage_knows([said], tmp_path)


@pytest.mark.parametrize("name", sorted(OPEN.keys() - {"reset_beside_calls"}))
def test_what_the_ledger_calls_open_still_fails(each_torch, name):
    releases, expected = OPEN[name]
    plain, guarded = (failure(each_torch, name, remedy) for remedy in ("none", "guard"))
    if name == "config_lost" and release(each_torch) == "2.11":
        assert plain == guarded == ""
        return
    assert fails_with(guarded, expected), guarded
    expected = "symbolically trace" if name == "warm_call_waits_for_trace" else expected
    assert fails_with(plain, expected) if release(each_torch) in releases else plain == "", plain


@pytest.mark.parametrize("remedy", ["none", "guard"])
def test_a_reset_beside_calls_still_fails(remedy):
    assert any(failure(runner_for(), "reset_beside_calls", remedy).startswith("killed") for _ in range(10))
