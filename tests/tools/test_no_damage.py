"""A check forces races in a real job, so the job must never get to use the wrong result of one."""

import pytest
from conftest import ROOT, fxlab

from fxlab import load
from fxlab.tools.check import runs
from fxlab.tools.check.runs import check

SCRIPTS = ROOT / "tests" / "tools" / "scripts"
STALE = """
    import pathlib, torch
    from concurrent.futures import ThreadPoolExecutor
    model, pool = torch.nn.Dropout(), ThreadPoolExecutor(1)
    def backend(graph, inputs):
        pool.submit(model.eval).result(60)
        return graph.forward
    torch.compile(lambda x: model(x), backend=backend)(torch.ones(2))
    pathlib.Path("saved").touch()
"""


def test_a_job_saves_no_wrong_gradient_and_a_guard_that_did_nothing_is_untested(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STOP_SECONDS", 3)  # the job's loader never ends once its trainer has raised
    (result,) = check([str(SCRIPTS / "resumes_from_its_output.py")], folder=tmp_path)
    assert not (tmp_path / "model.txt").exists()
    assert ([each["kind"] for each in result.findings], result.errors) == (["checkpoint-mismatch"], [])
    assert (result.verdict, "guard is untested" in result.summary) == ("at-risk", True)


def test_every_kind_of_checkpoint_that_was_paused_is_stopped_and_none_under_the_guard(each_torch):
    (result,) = check([str(SCRIPTS / "checkpoints_of_every_kind.py")], python=each_torch.python)
    plain, guarded = (run["printed"] for run in result.runs.values())
    assert (plain.count("was stopped"), guarded.count("went on"), result.verdict) == (4, 4, "needs-guard")


@pytest.mark.parametrize("accept", [[], ["stale-graph:script.py"]])
def test_a_stale_graph_is_not_used_unless_it_is_accepted(script, tmp_path, accept):
    (result,) = check([str(script(STALE))], folder=tmp_path, as_is=True, accept=accept)
    assert ([each["kind"] for each in result.findings], result.errors) == (["stale-graph"], [])
    assert (tmp_path / "saved").exists() == bool(accept)


def test_watch_never_raises(script, tmp_path):
    done = fxlab("exec", "--no-guard", "--record", "r.json", script(STALE), cwd=tmp_path)
    assert (done.returncode, load(tmp_path / "r.json")[0].failures[0]["kind"]) == (0, "stale-graph")
