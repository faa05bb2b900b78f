"""Crashes that no hazard or case shows. The tests of those ask triage about each of theirs."""

import pytest
from conftest import ROOT

from fxlab import triage
from fxlab.experiment.scripts import run_script
from fxlab.tools.check.runs import check

SCRIPT = (ROOT / "tests" / "tools" / "scripts" / "crashes_in_a_compile.py").read_text()


@pytest.mark.parametrize("how", ["dropped", "resized", "deleted", "popped", "emptied", "exports"])
def test_triage_tells_each_once_and_advises_the_guard(each_torch, tmp_path, how):
    result = run_script(SCRIPT.replace("sys.argv[1]", repr(how)), python=each_torch.python)
    (tmp_path / "log").write_text(result.printed + "".join(result.tracebacks.values()))
    (found,) = triage(tmp_path / "log")
    assert found.hazards == (("trace-vs-trace",) if how == "exports" else ("stale-graph",))
    assert "fxlab.guard.install()" in found.advice


@pytest.mark.parametrize(("how", "kind"), [("deleted", "stale-graph"), ("exports", "race-error")])
def test_check_knows_them_too(script, how, kind):
    (result,) = check([str(script(SCRIPT)), how], as_is=True)
    assert (result.verdict, kind in {each["kind"] for each in result.findings}) == ("at-risk", True)
    assert "fxlab.guard.install()" in result.advice[0]
