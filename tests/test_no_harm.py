"""Programs that we did not write give the same graphs, breaks, warnings and values under the guard."""

import json
import os
import sys

import expecttest
import pytest
from conftest import ROOT, fxlab, run_python

PROGRAMS = ROOT / "tests" / "programs"


@pytest.mark.parametrize("company", [[], ["--alone"]], ids=["heartbeat", "alone"])
def test_torchs_own_programs_cannot_tell_that_the_guard_is_there(each_torch, tmp_path, company):
    (tmp_path / "expecttest").symlink_to(os.path.dirname(expecttest.__file__))  # torch's databases import it
    every = 1 if each_torch.python == sys.executable else 3
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    command = [ROOT / "tests" / "differential.py", f"--every={every}", *company]
    done = run_python(each_torch.python, *command, env=path, timeout=1600)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert found["differences"] == {}
    assert found["ran"].pop("cold inductor") == 2
    assert min(found["ran"].values()) >= 15 / every, found["ran"]


@pytest.mark.parametrize("name", sorted(path.stem for path in PROGRAMS.glob("*.py")))
def test_a_program_that_needs_a_fresh_interpreter_passes_under_exec(each_torch, name, tmp_path):
    options = ["--watch"] * name.endswith("_under_watch")
    done = fxlab("exec", *options, PROGRAMS / f"{name}.py", python=each_torch.python, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
