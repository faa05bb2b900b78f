"""The throughput notebook through papermill. Only its structure is tested, since a test must time nothing."""

import csv
import sys

import pytest
from conftest import ROOT, run_python

from fxlab import load
from fxlab.results import RESULTS_VARIABLE

DIE = {"local-wrapper", "module-getattr", "module-replace", "module-proxy"}


@pytest.mark.parametrize("size", ["small", pytest.param("normal", marks=pytest.mark.benchmark)])
def test_throughput(size, tmp_path):
    notebook, parameters = (
        ROOT / "notebooks" / "07_throughput.ipynb",
        ["-p", "size", size, "-p", "device", "cpu"],
    )
    options = {"cwd": tmp_path, "env": {RESULTS_VARIABLE: str(tmp_path)}, "timeout": 2400}
    done = run_python(sys.executable, "-m", "papermill", notebook, "out.ipynb", *parameters, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    headline, train, fake = (load(tmp_path / f"{name}.json") for name in ("headline", "train", "fake-gpus"))
    assert {run.arm for run in headline if run.outcome == "crash"} == (
        DIE if size == "normal" else {"module-proxy"}
    )
    for run in [*headline, *train]:
        assert run.peak_memory_mb > 100
        assert (run.ktok_s is None) == (run.outcome == "crash") == (run.survivors < 3)
    assert [run.outcome for run in headline.where(arm="small_fix")] == ["ok"]
    assert train.where(remedy="guard")[0].eager_calls == 0
    settings = {(run.dynamic, run.cpp_wrapper, run.recompile_limit) for run in headline}
    assert settings == {("auto", False, 8)}
    assert [run.compiles for run in fake.where(remedy="none")] == [4, 8, 8]
    assert [run.eager_calls for run in fake.where(remedy="guard")] == [0, 0, 0]
    assert all(float(row["loss"]) > 0 for row in csv.DictReader(train.to_csv().splitlines()))
    assert "cuda:7" in fake.to_csv()
