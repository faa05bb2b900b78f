"""Programs that we did not write give the same graphs, breaks, warnings and values under the guard."""

import json
import os
import sys

import expecttest
from conftest import ROOT, run_python


def test_torchs_own_programs_cannot_tell_that_the_guard_is_there(each_torch, tmp_path):
    (tmp_path / "expecttest").symlink_to(os.path.dirname(expecttest.__file__))  # torch's databases import it
    every = 1 if each_torch.python == sys.executable else 3
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    done = run_python(
        each_torch.python, ROOT / "tests" / "differential.py", f"--every={every}", env=path, timeout=1600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert found["differences"] == {}
    assert min(found["ran"].values()) >= 15 / every, found["ran"]
