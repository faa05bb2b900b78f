"""The expected outcomes are written out here, apart from the recordings that the notebooks check against."""

import re

import pytest
from conftest import assert_triage_knows, release

import fxlab
from fxlab.experiment.hazards import HAZARDS
from fxlab.experiment.workbench import Workbench

FX_ERROR = "Detected that you are using FX to symbolically trace a dynamo-optimized function"
EVERYWHERE = {
    "trace-vs-call": "crash",
    "trace-vs-module": "crash",
    "trace-vs-trace": "crash",
    "rng-rewind": "wrong",
    "checkpoint-vs-draw": "wrong",
    "duplicate-compile": "uncompiled",
    "triton-autotuner": "crash",
    "accumulated-limit": "uncompiled",
    "setting-stuck": "wrong",
    "stale-graph": "wrong",
    "recompute-vs-compile": "wrong",
    "limit-across-gpus": "uncompiled",
    "call-vs-export": "wrong",
    "anomaly-leak": "wrong",
    "rng-restore-lost": "wrong",
    "cond-vs-compile": "crash",
    "print-vs-export": "crash",
    "load-vs-load": "crash",
    "caching-autotuner": "crash",
    "copy-vs-compile": "uncompiled",
    "stream-vs-compile": "crash",
    "cudagraph-step": "wrong",
}
FAILURES = {
    "2.11": {
        "compile-vs-call": "crash",
        "compile-vs-compile": "crash",
        "config-leak": "wrong",
        "cudagraph-tls": "crash",
        "fullgraph-count": "unavailable",
    },
    "2.13": {
        "mask-vs-compile": "crash",
        "is-compiling-leak": "wrong",
        "fullgraph-count": "crash",
        "config-lost": "wrong",
    },
    "2.16": {"mask-vs-compile": "crash", "config-lost": "wrong"},
}
# A crash counts only with the hazard's own error. Any slip in a hazard's code would be a crash too.
ERRORS = {
    "compile-vs-call": FX_ERROR,
    "compile-vs-compile": FX_ERROR,
    "trace-vs-call": f"{FX_ERROR}|module is not installed",
    "trace-vs-module": "module is not installed",
    "trace-vs-trace": "module is not installed",
    "triton-autotuner": "not a mapping",
    "cond-vs-compile": "CURRENT_PATCHER is None",
    "print-vs-export": "empty mode stack",
    "load-vs-load": "_CURRENT_DESERIALIZER",
    "caching-autotuner": "not enough values to unpack",
    "stream-vs-compile": "Index not registered",
    "cudagraph-tls": "AssertionError",
    "mask-vs-compile": "KeyError: 'custom'",
    "fullgraph-count": "found no compiled frames",
}
PORTABLE = [hazard for hazard in HAZARDS if hazard != "device-guard"]


@pytest.mark.parametrize("hazard", PORTABLE)
def test_unguarded(runner, hazard, tmp_path):
    if release(runner) not in FAILURES:
        pytest.skip("no outcomes are written down for this release")
    result = fxlab.run(hazard, python=runner.python)
    assert result.outcome == {**EVERYWHERE, **FAILURES[release(runner)]}.get(hazard, "ok"), result.detail
    assert result.outcome != "crash" or re.search(ERRORS[hazard], result.detail), result.detail
    assert result.timeline or result.outcome == "unavailable"
    if result.outcome == "crash":
        assert_triage_knows(result.tracebacks.values(), tmp_path)


@pytest.mark.parametrize("hazard", [*PORTABLE, "device-guard"])
def test_guarded(runner, hazard):
    result = fxlab.run(hazard, "guard", python=runner.python)
    if result.outcome == "unavailable":
        pytest.skip(result.detail)
    intended = hazard == "config-lost" and release(runner) != "2.11"
    assert result.outcome == ("wrong" if intended else "ok"), result.tracebacks
    waiting = "compile-vs-compile trace-vs-trace duplicate-compile accumulated-limit call-vs-export"
    assert result.waited == (hazard in waiting.split())


@pytest.mark.parametrize("via", ["decorator", "dynamic", "flex"])
def test_every_way_to_leak_config(runner, via):
    def outcome(remedy):
        return fxlab.run("config-leak", remedy, python=runner.python, hazard_options={"via": via}).outcome

    assert outcome("guard") == "ok"
    assert (outcome("none") != "ok") == (release(runner) == "2.11")


def test_recipe_for_lost_config(runner):
    assert (
        fxlab.run("config-lost", python=runner.python, hazard_options={"copy_context": True}).outcome == "ok"
    )


def test_the_incident_and_its_control():
    race = fxlab.run("compile-vs-call")
    assert FX_ERROR in race.tracebacks["bystander"]
    error = next(event for event in race.timeline if event["kind"] == "error")
    assert (error["thread"], error["flag"], race.timeline[-1]["flag"]) == ("bystander", True, False)
    assert fxlab.run("compile-vs-call", one_thread=True).outcome == "ok"


@pytest.mark.parametrize("setting", ["deterministic", "precision"])
def test_every_setting_that_a_compile_writes_back(runner, setting):
    options = {"python": runner.python, "hazard_options": {"setting": setting}}
    assert [fxlab.run("setting-stuck", name, **options).outcome for name in ("none", "guard")] == [
        "crash" if setting == "precision" else "wrong",  # half restored, it cannot even be read
        "ok",
    ]


def test_a_result_says_where_it_ran_and_what_it_covers():
    result = fxlab.run("cudagraph-tls", "guard", device="cpu")
    assert (result.device, result.covers) == ("cpu", "thread state only")
    assert fxlab.run("compile-vs-call", device="cpu").devices == dict.fromkeys(
        ["MainThread", "holder", "bystander"], "cpu"
    )


@pytest.mark.parametrize(
    ("remedy", "race", "safety_check"),
    [
        pytest.param("local-wrapper", "crash", "ok", marks=pytest.mark.fast),
        pytest.param("disable-check", "ok", "wrong", marks=pytest.mark.fast),
        pytest.param("module-getattr", "crash", "ok", marks=pytest.mark.fast),
        pytest.param("module-replace", "crash", "ok", marks=pytest.mark.fast),
        pytest.param("patch-trace", "ok", "ok", marks=pytest.mark.fast),
        pytest.param("module-proxy", "crash", "ok", marks=pytest.mark.fast),
        ("first-call-lock", "crash", "ok"),
        ("warm-up", "crash", "ok"),
        ("lock-every-call", "ok", "ok"),
        ("force-compile", "ok", "wrong"),
        ("ignore-nested", "uncompiled", "wrong"),
        ("eager", "invalid", "invalid"),
    ],
)
def test_remedies(remedy, race, safety_check):
    results = fxlab.matrix(["compile-vs-call", "nested-trace"], remedy)
    assert [result.outcome for result in results] == [race, safety_check]
    assert race != "crash" or FX_ERROR in results[0].detail


def test_a_short_sweep_finds_nothing_under_the_guard(each_torch):
    """The fix's notebook runs it beside its unguarded control."""
    sweep = Workbench("quick", "cpu", python=each_torch.python).sweep("guard", every=12)
    assert sweep.outcome == "ok", sweep.tracebacks
    assert len(sweep.stops) >= 150
    assert {stop["part"] for stop in sweep.stops} >= {"dynamo", "AOTAutograd", "Inductor"}
