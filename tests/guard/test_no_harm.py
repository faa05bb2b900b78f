"""Programs that we did not write give the same graphs, breaks, warnings and values under the guard."""

import json
import os
import re
import sys

import expecttest
import pytest
from conftest import ROOT, fxlab, release, run_python

from fxlab.experiment.scripts import run_script

PROGRAMS = ROOT / "tests" / "guard" / "scripts" / "fresh_interpreter"


@pytest.mark.parametrize("company", [[], ["--alone"]], ids=["heartbeat", "alone"])
def test_torchs_own_programs_cannot_tell_that_the_guard_is_there(each_torch, tmp_path, company):
    (tmp_path / "expecttest").symlink_to(os.path.dirname(expecttest.__file__))  # torch's databases import it
    # Most of the guard acts only beside another thread, so that run has the most programs.
    every = (1 if each_torch.python == sys.executable else 4) * (4 if company else 1)
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    command = [ROOT / "tests" / "guard" / "differential.py", f"--every={every}", *company]
    done = run_python(each_torch.python, *command, env=path, timeout=1600)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["differences"] == {}
    assert len(found["models"]) == (3 if each_torch.python == sys.executable and not company else 0)
    assert [found["ran"].pop(way) for way in ("cold inductor", "autotuning inductor")] == [2, 2]
    assert min(found["ran"].values()) >= 15 // every, found["ran"]


@pytest.mark.parametrize("name", sorted(path.stem for path in PROGRAMS.glob("*.py")))
def test_a_program_that_needs_a_fresh_interpreter_passes_under_exec(each_torch, name, tmp_path):
    options = ["--watch"] * name.endswith("_under_watch")
    done = fxlab("exec", *options, PROGRAMS / f"{name}.py", python=each_torch.python, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


SCRIPTS = ROOT / "tests" / "guard" / "scripts"
# By program: the guard's option, and part of the warning that it must give, if any.
EXPECTED = {
    "finished_trial_is_freed": (None, ""),
    "python_random_in_forward": (None, ""),
    "python_random_in_backward": (None, ""),
    "setting_moves_in_every_trace": (None, "keeps changing a process-wide setting"),
    "queue_with_torch_mocked": (None, ""),
    "proxy_in_a_long_list": (None, ""),
    "changed_during_compile": (None, ""),
    "export_changes_min": (None, ""),
    "export_while_serving": (None, ""),
    "failed_checkpoint_kills_neighbour": (None, ""),
    "recompute_picks_other_graph": (None, ""),
    "three_gpus_train_and_evaluate": (None, ""),
    "replicas_draw_alike": ("own_rng", "does not reach a worker"),
    "resume_on_a_pool": ("own_rng", "Seed, save and restore inside each worker"),
    "drop_path_in_cpp_wrapper": ("own_rng", "Compile that code without cpp_wrapper"),
    "division_error_changes_thread": ("release_gil", ""),
}
CAN_ONLY_WARN = ("resume_on_a_pool", "drop_path_in_cpp_wrapper")
NEED_A_FRESH_INTERPRETER = {"seeded_autotune_no_threads": [], "exit_during_a_kernel": ["--release-gil"]}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_script_passes_or_warns(each_torch, name):
    option, warning = EXPECTED[name]
    options = {"remedy_options": {option: True} if option else {}, "timeout": 300}
    result = run_script(SCRIPTS / f"{name}.py", "guard", python=each_torch.python, **options)
    if name == "division_error_changes_thread" and release(each_torch) == "2.11":  # it has no such check
        assert result.detail == run_script(SCRIPTS / f"{name}.py").detail == "the process died on SIGFPE"
        return
    assert result.outcome in (("ok", "wrong") if name in CAN_ONLY_WARN else ("ok",)), result.tracebacks
    warnings = re.findall(r"RuntimeWarning: (fxlab\.guard.*)", result.printed)
    assert [warning in each for each in warnings] == ([True] if warning else []), warnings


@pytest.mark.parametrize("name", NEED_A_FRESH_INTERPRETER)
def test_a_script_passes_under_exec(each_torch, name):
    command = ["exec", *NEED_A_FRESH_INTERPRETER[name], SCRIPTS / f"{name}.py"]
    done = fxlab(*command, python=each_torch.python, env={"TORCHINDUCTOR_VEC_ISA_OK": "1"})
    assert (done.returncode, "fxlab.guard" in done.stderr) == (0, False), done.stderr[-3000:]
