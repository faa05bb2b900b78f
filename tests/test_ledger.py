import ast
from collections import Counter

import pytest

from fxlab import guard, ledger
from fxlab.experiment.catalogue import ACTIVITIES, RELEASES
from fxlab.experiment.hazards import HAZARDS
from fxlab.experiment.scripts import cases
from fxlab.experiment.shipped_results import recording
from fxlab.experiment.workbench import Workbench


def test_the_census_finds_nothing_that_the_ledger_lacks(each_torch):
    lab = Workbench("quick", "cpu", python=each_torch.python)
    censuses = lab.gather(lab.study("census", activity=activity, every=40) for activity in ACTIVITIES)
    assert censuses.outcomes() == {"ok"}, [census.tracebacks for census in censuses]
    assert ledger.pieces(censuses) >= {
        "C++ anomaly",
        "C++ default_dtype, written back",
        "C++ cudnn",
        "math.pow",
    }
    assert ledger.unexplained(censuses) == []


@pytest.mark.fast
def test_nor_did_it_on_any_release():
    recorded = recording("census")
    assert {census.torch for census in recorded.where(outcome="ok")} == set(RELEASES)
    assert ledger.unexplained(recorded) == []
    assert ledger.unexplained([{"changed": [{"name": "torch.new"}], "written_back": ["C++ x"]}]) == [
        "C++ x, written back",
        "torch.new",
    ]


@pytest.mark.fast
def test_every_entry_is_backed():
    for entry in ledger.entries():
        if entry["state"] == "fixed":
            assert entry["hazard"] in HAZARDS and entry["patch"] in guard.status()
        elif entry["state"] == "open":
            assert entry["script"] in cases() and entry["way_round"]
        else:
            assert entry["reason"] and entry["pieces"] and entry["read_by"]
    assert max(Counter(piece for entry in ledger.entries() for piece in entry["pieces"]).values()) == 1


@pytest.mark.fast
def test_each_hazard_that_the_latest_release_fails_is_in_one_bug_report():
    latest = recording("versions").where(torch=RELEASES[-1], remedy="none")
    failing = [run.hazard for run in latest if run.outcome not in ("ok", "unavailable")]
    assert sorted(name for bug in ledger.entries(["bug"]) for name in bug.get("hazards", [])) == sorted(
        failing
    )


@pytest.mark.fast
@pytest.mark.parametrize("bug", ledger.entries(["bug"]), ids=lambda bug: bug["script"])
def test_a_bug_has_a_whole_report_a_place_and_a_recorded_failure(bug):
    text = cases()[bug["script"]].read_text()
    _, *parts = ast.get_docstring(ast.parse(text)).split("\n\n")
    assert [part.partition(":")[0] for part in parts] == ["Expected", "Got", "Cause", "Fix"]
    assert "fxlab" not in text
    assert bug["script"] == bug.get("hazards", [bug["script"]])[0].replace("-", "_")
    plain, guarded = recording("bugs").where(script=bug["script"], torch=RELEASES[-1])
    assert plain.outcome in ("wrong", "crash", "hang") and plain.lines
    is_open = bug["script"] in {entry["script"] for entry in ledger.entries(["open"])}
    assert (guarded.outcome != "ok") == is_open
