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


def plain_and_guarded(hazard, vary, runner):
    """The outcomes of a hazard that `vary` has changed, inside the experiment's process."""

    def guarded():
        fxlab.guard.install(strict=True)
        vary()

    return [fxlab.run(hazard, remedy, python=runner.python).outcome for remedy in (vary, guarded)]


@pytest.mark.parametrize("via", ["decorator", "dynamic", "flex"])
def test_every_way_to_leak_config(runner, via):
    def vary():
        import torch
        from torch.nn.attention.flex_attention import flex_attention

        from fxlab.experiment.hazards import config

        def inside_dynamic_call(gate):
            torch.compile(lambda: torch.compiler.disable(gate)(), backend="eager", dynamic=True)()

        def inside_eager_flex(gate):  # what eager flex_attention, cond and scan wrap their work in
            with flex_attention.__globals__["setup_compilation_env"]():
                gate()

        decorated = torch._dynamo.config.patch(recompile_limit=32)(lambda gate: gate())
        ways = {"decorator": decorated, "dynamic": inside_dynamic_call, "flex": inside_eager_flex}
        config.inside_patch = ways[via]

    plain, guarded = plain_and_guarded("config-leak", vary, runner)
    assert (plain != "ok", guarded) == (release(runner) == "2.11", "ok")


def test_recipe_for_lost_config(runner):
    def copy_the_context():
        import contextvars
        import functools

        from fxlab.experiment.harness.stage import Stage

        alone = Stage.alone
        Stage.alone = lambda stage, name, work: alone(
            stage, name, functools.partial(contextvars.copy_context().run, work)
        )

    assert fxlab.run("config-lost", copy_the_context, python=runner.python).outcome == "ok"


def test_the_incident_and_its_control():
    race = fxlab.run("compile-vs-call")
    assert FX_ERROR in race.tracebacks["bystander"]
    error = next(event for event in race.timeline if event["kind"] == "error")
    assert (error["thread"], error["flag"], race.timeline[-1]["flag"]) == ("bystander", True, False)
    assert fxlab.run("compile-vs-call", one_thread=True).outcome == "ok"


@pytest.mark.parametrize("setting", ["deterministic", "precision"])
def test_every_setting_that_a_compile_writes_back(runner, setting):
    def vary():
        import torch

        from fxlab.experiment.hazards import settings

        deterministic = torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled
        precision = torch.set_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32
        ways = {"deterministic": (*deterministic, False, True), "precision": (*precision, "highest", "high")}
        settings.SETTING = setting, *ways[setting]

    assert plain_and_guarded("setting-stuck", vary, runner) == [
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
