"""What counts as a change from a baseline."""

import pandas
import pytest
from conftest import ROOT

from fxlab import FxlabError, load
from fxlab.results import Results
from fxlab.results.baseline import Baseline, store

pytestmark = pytest.mark.fast
RACE = {"hazard": "compile-vs-call", "remedy": "none", "outcome": "crash", "seconds": 1}
FIXED = {**RACE, "outcome": "ok"}


def made(*rows, torch="2.11.0", notebook="mine", **header):
    return Results(rows, environment={"torch": torch}, header={"notebook": notebook, **header})


def put(folder, name, results):
    folder = folder / f"torch-{results.environment['torch']}" / results.header["notebook"]
    folder.mkdir(parents=True, exist_ok=True)
    store(results, folder / f"{name}.json")


def changes(folder, torch="2.11.0", **now):
    comparison = Baseline(folder).compare(now, ["mine"], torch)
    assert comparison.passed == (not comparison.changes)
    return [(change["set"], change["baseline"], change["now"]) for change in comparison.changes]


def test_an_outcome_a_verdict_a_repeat_and_a_set(tmp_path):
    guarded, claim = {**FIXED, "remedy": "guard"}, {"claim": "it dies", "verdict": "confirmed"}
    put(tmp_path, "race", made(RACE, RACE, guarded))
    put(tmp_path, "claims", made(claim))
    put(tmp_path, "race", made(FIXED, notebook="another"))
    same = {"race": made(guarded, {**RACE, "seconds": 9}, RACE), "claims": made(claim), "new": made(RACE)}
    assert changes(tmp_path, **same) == []
    assert changes(tmp_path, race=made(RACE, FIXED, guarded), claims=made({**claim, "verdict": "no"})) == [
        ("claims", "confirmed", "no"),
        ("race", "crash", "ok"),
    ]
    assert changes(tmp_path, race=made(RACE, guarded)) == [
        ("claims", "confirmed", "gone"),
        ("race", "crash", "gone"),
    ]


def test_a_failure_that_only_moves_within_its_log_is_no_change(tmp_path):
    """Another torch has other frames, so the tracebacks before it have another length."""
    failure = {"file": "/tmp/first/race.log", "line": 12, "verdict": "thread-bug"}
    put(tmp_path, "triage", made(failure))
    moved = {**failure, "file": "/tmp/second/race.log", "line": 14}
    assert changes(tmp_path, "2.12.1", triage=made(moved)) == []


def test_the_same_release_counts_or_else_the_last_that_ran(tmp_path):
    put(tmp_path, "race", made(RACE, created="2027-01-02"))
    put(tmp_path, "race", made(FIXED, torch="2.16.0", created="2027-01-01"))
    assert changes(tmp_path, "2.16.0", race=made(FIXED)) == []
    assert changes(tmp_path, "2.11.0", race=made(RACE)) == []
    assert changes(tmp_path, "2.17.0", race=made(FIXED)) == [("race", "crash", "ok")]
    table = pandas.concat(map(pandas.read_csv, sorted(tmp_path.glob("*/*/*.csv"))))
    assert table[["notebook", "set", "torch", "result"]].to_numpy().tolist() == [
        ["mine", "race", torch, 1] for torch in ("2.11.0", "2.16.0")
    ]


def test_luck_and_recordings_are_not_compared_and_so_cannot_pass(tmp_path):
    lucky = {"workload": "train", "remedy": "none", "forced": False, "outcome": "ok"}
    put(tmp_path, "bench", made(lucky, {**RACE, "hazard": "device-guard"}))
    put(tmp_path, "recorded-race", made(RACE))
    now = {"bench": made(lucky), "recorded-race": made(RACE)}
    assert not Baseline(tmp_path).compare(now, ["mine"], "2.11.0").passed
    forced = {**lucky, "forced": True}
    put(tmp_path, "bench", made(lucky, forced))
    assert changes(tmp_path, bench=made({**lucky, "outcome": "crash"}, forced)) == []
    assert changes(tmp_path, bench=made(lucky, {**forced, "outcome": "crash"})) == [("bench", "ok", "crash")]


def test_results_of_an_earlier_release_of_fxlab_serve():
    folder = ROOT / "tests" / "results" / "stored"
    found = load(folder / "release-4-matrix.json")
    assert changes(folder, **{"release-4-matrix": found, "release-3-matrix": made({"timeline": []})}) == []
    was, found[0]["outcome"] = found[0].outcome, "hang"
    assert changes(folder, **{"release-4-matrix": found}) == [("release-4-matrix", was, "hang")]


def test_a_missing_or_damaged_baseline_is_an_error(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FxlabError, match="earlier run's results"):
            Baseline(folder)
    (tmp_path / "race.json").write_text("{")
    with pytest.raises(FxlabError, match="damaged"):
        Baseline(tmp_path)
