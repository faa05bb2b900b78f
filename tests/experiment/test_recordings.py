"""A notebook tells its reader how to repeat each recording. That command must run what was recorded."""

import dataclasses
from collections import Counter

import pytest

from fxlab.experiment import catalogue, throughput
from fxlab.experiment.dflash.settings import Settings
from fxlab.experiment.shipped_results import recording
from fxlab.experiment.workbench import Workbench

ON_A_CPU = [name for name in catalogue.SLOW if name not in catalogue.FOR_GPUS]
BENCHMARKS = [name for name in ON_A_CPU if "workload" in recording(name)[0]]
SETTINGS = [field.name for field in dataclasses.fields(Settings) if field.name not in ("seed", "lengths")]


def runs_by_settings(results):
    return Counter((run.arm, *run.lengths, *((name, run[name]) for name in SETTINGS)) for run in results)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_recording_has_the_settings_and_the_runs_of_its_command(name, monkeypatch):
    def planned(runner, arms, *_):
        for arm in arms:
            yield throughput.Result(dataclasses.asdict(arm.settings), arm=arm.label, outcome="ok")

    monkeypatch.setattr(throughput, "_one_repeat", planned)
    would_run = catalogue.find(name)(Workbench("full", "cpu"))
    assert runs_by_settings(recording(name)) == runs_by_settings(would_run)
