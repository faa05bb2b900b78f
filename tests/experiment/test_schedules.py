"""A seeded sample of the random schedules, and proof that they can find the faults that we know."""

import sys

import pytest
from conftest import run_python

from fxlab import guard
from fxlab.experiment.catalogue import SCHEDULES_PER_RELEASE
from fxlab.experiment.schedules import PRELUDE, race_free, steps
from fxlab.experiment.schedules.generate import BACKENDS, as_lines, draw_schedule
from fxlab.experiment.shipped_results import recording
from fxlab.experiment.workbench import Workbench


def search(python=None, **options):
    return Workbench("quick", "cpu", python=python).study("schedules", **options)


def test_a_sample_breaks_no_rule_under_the_guard(each_torch):
    count = 100 if each_torch.python == sys.executable else 30
    found = search(each_torch.python, remedy="guard", first_seed=500_000, schedules=count)
    assert (found.outcome, found.schedules) == ("ok", count), found.get("failed") or found.tracebacks
    assert found.pauses > count


def test_programs_with_no_race_see_what_they_see_on_plain_torch(each_torch):
    count = 150 if each_torch.python == sys.executable else 50
    lab = Workbench("quick", "cpu", python=each_torch.python)
    found = lab.study("schedules:without_races", first_seed=500_000, schedules=count)
    assert (found.outcome, found.schedules) == ("ok", count), found.get("failed") or found.tracebacks
    taken = found.steps_taken  # a step that always raised would compare nothing
    assert all(taken[step] > taken.get(f"{step} raised", 0) for step in race_free.STEPS), taken


def test_a_guard_that_changes_seeded_numbers_fails_the_programs_with_no_race():
    found = Workbench("quick", "cpu").study("schedules:without_races", schedules=10, own_rng=True)
    assert {failure["rule"] for failure in found.failed} == {6}


def test_without_its_patch_a_stale_graph_is_found_and_shrinks_to_a_script_that_stands_alone(script):
    [failure] = search(skip=["stale_graphs"], schedules=200, stop_after=1).failed
    assert failure["rule"] == 2 and failure["lines"].count("start(") == 2
    text = PRELUDE.read_text() + failure["lines"]
    assert "fxlab" not in text
    assert "rule 2: a graph is stale" in run_python(sys.executable, script(text)).stderr


@pytest.mark.fast
def test_a_seed_gives_one_schedule_and_every_pause_is_resumed():
    places = {(backend, step): [[("f", 1), ("g", 2)]] for backend in BACKENDS for step in steps.ALL}
    scripts = [as_lines(draw_schedule(seed, places)) for seed in range(300)]
    assert scripts == [as_lines(draw_schedule(seed, places)) for seed in range(300)]
    assert len(set(scripts)) == 300
    assert all(lines.count("pause_in") == lines.count("resume(") for lines in scripts)
    assert all(any(step.partition("{")[0] in lines for lines in scripts) for step in steps.ALL)


@pytest.mark.fast
def test_the_recordings_have_no_guarded_failure_and_find_each_known_fault():
    runs = recording("schedules")
    for torch in ("2.11.0", "2.16.0"):
        guarded, plain = (runs.where(remedy=remedy, torch=torch) for remedy in ("guard", "none"))
        for races in (True, False):
            assert sum(run.schedules for run in guarded.where(races=races)) == SCHEDULES_PER_RELEASE
        assert sum(run.failures for run in guarded) == 0 < sum(run.failures for run in plain)
    without = {run.skipped[0]: run for run in recording("schedules-by-patch")}
    assert without.keys() <= guard.status().keys()
    first = {
        patch: without[patch].failed[0] for patch in ("tracing_flag", "stale_graphs", "shared_generator")
    }
    assert [failure["rule"] for failure in first.values()] == [1, 2, 3]
    assert "symbolically trace" in first["tracing_flag"]["detail"]
