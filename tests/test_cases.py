"""Each script in data/cases, plain and guarded. Plain, so that one that stops racing is noticed."""

import sys

import pytest
from conftest import release

from fxlab import ledger
from fxlab.experiment.scripts import cases, run_script

HARMLESS = {
    "backend_traces_in_pool",
    "checkpoint_dropout_way_round",
    "compiled_vmap",
    "cond_backward_waits",
    "disable_nonrecursive",
    "import_traces_beside_compile",
    "isolate_recompiles",
    "pickle_rng_functions",
    "seeded_beside_logger",
    "traced_worker_bakes_weight",
}
# The releases on which each fails plain, and passes guarded.
FIXED = {
    "anomaly_mode_deadlock": "2.11 2.13 2.16",
    "block_mask_beside_compile": "2.13 2.16",
    "config_patch_decorator": "2.11",
    "dtype_stuck_after_load": "2.11 2.13 2.16",
    "many_threads_many_shapes": "2.11 2.13 2.16",
    "overlapping_make_fx": "2.11 2.13 2.16",
    "print_beside_export": "2.11 2.13 2.16",
    "rng_rewound_by_compile": "2.11 2.13 2.16",
    "triton_autotune_cold": "2.11 2.13 2.16",
}
# These force nothing, or rest on a use after free, so a plain run may get lucky. Each has a forced hazard.
BY_CHANCE = {
    "compile_after_thread_exit",
    "fullgraph_warm_calls",
    "parallel_export_load",
    "shared_model_six_threads",
}
OPEN = {entry["script"] for entry in ledger.entries() if entry["state"] == "open"}
SLOW_TO_FAIL = {"compile_during_import"}


def outcome(runner, name, remedy):
    result = run_script(
        cases()[name], remedy, python=runner.python, timeout=8 if name in SLOW_TO_FAIL else 120
    )
    if result.outcome == "unavailable":
        pytest.skip(result.detail)
    assert result.outcome != "invalid", result.detail
    return result


def test_every_case_is_in_one_group():
    assert sorted([*HARMLESS, *FIXED, *BY_CHANCE, *OPEN]) == sorted(cases())


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED, *BY_CHANCE}))
def test_passes_guarded(runner, name):
    result = outcome(runner, name, "guard")
    assert result.outcome == "ok", (result.detail, result.tracebacks, result.get("printed"))


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED, *BY_CHANCE}))
def test_plain(each_torch, name):
    if name in BY_CHANCE:
        if each_torch.python != sys.executable or name == "fullgraph_warm_calls":
            pytest.skip("chance is given its tries on the incident's release only")
        assert any(outcome(each_torch, name, "none").outcome != "ok" for _ in range(15))
    else:
        result = outcome(each_torch, name, "none")
        assert (result.outcome != "ok") == (release(each_torch) in FIXED.get(name, "")), result.detail


@pytest.mark.parametrize("name", sorted(OPEN - {"reset_beside_calls"}))
def test_what_the_ledger_calls_open_still_fails(each_torch, name):
    passes = name == "limit_unseen_in_worker" and release(each_torch) == "2.11"
    passes_plain = passes or (name == "warm_call_waits_for_trace" and release(each_torch) != "2.11")
    found = [outcome(each_torch, name, remedy).outcome == "ok" for remedy in ("none", "guard")]
    assert found == [passes_plain, passes]


def test_a_reset_beside_calls_still_fails():
    for remedy in ("none", "guard"):
        assert any(run_script(cases()["reset_beside_calls"], remedy).outcome != "ok" for _ in range(10))
