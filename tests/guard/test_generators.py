"""Small programs under the default guard. Those in keep/ have no race, and those in fix/ have one."""

import os

import anyio
import pytest
from conftest import ROOT, release

from fxlab.experiment.scripts import run_script

SCRIPTS = ROOT / "tests" / "guard" / "scripts" / "generators"
KEEP, FIX, AMBIGUOUS = (
    sorted(f"{folder}/{path.stem}" for path in (SCRIPTS / folder).glob("*.py"))
    for folder in ("keep", "fix", "ambiguous")
)
# Nothing forces their races, so on plain torch a run may get lucky.
FREE_RUNNING = {
    "fix/one_trainer_and_prefetch",
    "fix/same_seed_two_forwards",
    "fix/stress_ckpt",
    "fix/stress_seeded_checkpoints",
}


def run(name, remedy, runner=None, **options):
    python = runner and runner.python
    return run_script(SCRIPTS / f"{name}.py", remedy, python=python, timeout=180, remedy_options=options)


@pytest.mark.parametrize("name", KEEP + FIX)
def test_passes_with_no_option(each_torch, name, tmp_path):
    if release(each_torch) == "2.13":
        pytest.skip("the oldest and the newest release are enough")
    (tmp_path / "anyio").symlink_to(os.path.dirname(anyio.__file__))  # the other torches' Pythons have none
    program = f"import sys; sys.path.append({str(tmp_path)!r})\n" + (SCRIPTS / f"{name}.py").read_text()
    result = run_script(program, "guard", python=each_torch.python, timeout=180)
    assert result.outcome == "ok", (result.detail, result.tracebacks)
    assert "fxlab.guard" not in result.printed


@pytest.mark.parametrize("name", sorted({*FIX} - FREE_RUNNING))
def test_plain_torch_fails(name):
    result = run(name, "none")
    assert result.outcome == "wrong", (result.detail, result.tracebacks)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_what_the_manual_calls_ambiguous_is_still_so(name):
    assert run(name, "guard").outcome == "wrong"


@pytest.mark.parametrize(
    "name",
    [
        "anyio_streaming",
        "engine_seeded_once_main_reseeds",
        "engine_seeds_main_draws",
        "handler_seeds_engine_draws",
        "main_fork_rng_engine_draws",
        "simplequeue_engine_draws",
        "worker_fork_rng_pool_draws",
    ],
)
def test_own_rng_warns_when_it_keeps_a_seed_from_the_thread_that_draws(name):
    result = run(f"keep/{name}", "guard", own_rng=True)
    assert result.outcome == "wrong" and "with own_rng" in result.printed


@pytest.mark.parametrize("name", ["python_draws_repeat", "trace_through_priority_queue"])
def test_a_compile_or_a_trace_beside_a_worker(each_torch, name):
    result = run(name, "guard", each_torch)
    assert result.outcome == "ok", (result.detail, result.tracebacks)
