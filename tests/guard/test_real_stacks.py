"""Other people's libraries under the guard, tiny and offline.

Each program first makes its own reference on plain torch. One that has a race also checks that plain torch
gets it wrong, so that it cannot pass by never overlapping. Only then does it install the guard.
"""

import importlib.util
import json
import sys

import pytest
from conftest import ROOT, run_python

SCRIPTS = ROOT / "tests" / "guard" / "scripts" / "real_stacks"
STACKS = ("optuna_sweep", "lightning_trainers", "fairscale_checkpoint", "fastapi_stream", "peft_export")


def run(name, *arguments, folder):
    offline = {"HF_HUB_OFFLINE": "1"}
    done = run_python(
        sys.executable, SCRIPTS / f"{name}.py", *arguments, env=offline, cwd=folder, timeout=900
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stderr


@pytest.mark.parametrize(
    "name",
    ["hugging_face_checkpoints", *(pytest.param(name, marks=pytest.mark.real_stacks) for name in STACKS)],
)
def test_a_library_gives_the_results_of_its_plain_or_serial_run(name, tmp_path):
    assert "fxlab.guard:" not in run(name, folder=tmp_path)


@pytest.mark.real_stacks
@pytest.mark.parametrize("module", ["test_threading", "test_queue", "test_concurrent_futures"])
def test_cpythons_own_tests_pass_as_they_do_without_the_guard(module, tmp_path):
    if not (importlib.util.find_spec("test") and importlib.util.find_spec(f"test.{module}")):
        pytest.skip(f"this Python was installed without {module}")

    def outcome(way):
        printed = run("cpython_suite", f"test.{module}", way, "report.json", folder=tmp_path)
        return json.loads((tmp_path / "report.json").read_text()), printed

    plain, printed = outcome("plain")
    assert plain["ran"] - len(plain["failed"]) > 30, printed
    for way in ("guard", "own_rng"):  # only own_rng keeps the hooks in queues and pools busy
        guarded, printed = outcome(way)
        assert guarded["ran"] == plain["ran"], printed
        assert set(guarded["failed"]) <= set(plain["failed"]), printed
