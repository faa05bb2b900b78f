"""Small programs that draw. Those in keep/ have no race. The default guard mends those in fix/.

Those in own_rng/ seed or restore beside another thread, and need that option.
"""

import json
import os
import sys

import anyio
import pytest
from conftest import ROOT, fxlab, release, run_python

from fxlab.experiment.scripts import run_script
from fxlab.processes.runner import runner_for

SCRIPTS = ROOT / "tests" / "guard" / "scripts" / "generators"
KEEP, FIX, NEED_OWN_RNG = (
    sorted(f"{folder}/{path.stem}" for path in (SCRIPTS / folder).glob("*.py"))
    for folder in ("keep", "fix", "own_rng")
)
# Nothing forces their races, so on plain torch a run may get lucky.
FREE_RUNNING = {
    "fix/one_trainer_and_prefetch",
    "fix/same_seed_two_forwards",
    "fix/stress_ckpt",
    "own_rng/stress_seeded_checkpoints",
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
    assert "fxlab.guard" not in result.printed.replace("fxlab.guard: two threads have each set a seed", "")


@pytest.mark.parametrize("name", FIX)
def test_plain_torch_fails(name):
    tries = 5 if name in FREE_RUNNING else 1
    assert any(run(name, "none").outcome == "wrong" for _ in range(tries))


@pytest.mark.parametrize("name", NEED_OWN_RNG)
def test_clashing_seeds_keep_torchs_meaning_until_own_rng_separates_them(name):
    tries = 5 if name in FREE_RUNNING else 1
    assert any(run(name, "guard").outcome == "wrong" for _ in range(tries))
    result = run(name, "guard", own_rng=True)
    assert result.outcome == "ok", (result.detail, result.tracebacks)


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


def test_checkpoints_on_a_real_gpu():
    if not runner_for().environment["gpus"]:
        pytest.skip("needs a GPU")
    script = SCRIPTS.parent / "on_a_gpu.py"
    plain = json.loads(run_python(sys.executable, script).stdout)
    guarded = json.loads(fxlab("exec", script).stdout)
    differences = {
        "cpu_mask_beside_a_prefetcher": ["right"],
        "another_seed": ["raises"],
        "another_checkpoint": ["raises"],
    }
    assert {name for name in plain if plain[name] != ["right"]} == {*differences, "another_plain_draw"}
    assert guarded == plain | differences
