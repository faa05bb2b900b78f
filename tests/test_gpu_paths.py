"""All that can be tested of the GPU paths without a GPU."""

import json
import signal
import subprocess
import sys

import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import FxlabError, load
from fxlab.dflash.settings import SIZES, Settings, fitted
from fxlab.isolation.jobs import wait_until
from fxlab.notebook import recorder, slow
from fxlab.experiment.experiments import Experiments
from fxlab.results import Results

SYNTHETIC = {"gpus": ["SYNTHETIC test fixture"], "torch": "2.11.0", "torch_build": "2.11.0+cu130"}


def test_every_kernel_compiles_for_an_h100(tmp_path):
    done = run_python(sys.executable, ROOT / "tests" / "for_sm90.py", env={"TRITON_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr[-3000:]
    binaries = json.loads(done.stdout)
    assert len(binaries) == 5 and all(min(sizes.values()) > 1000 for sizes in binaries.values())
    assert any("tem_fused_flex_attention_backward" in name for name in binaries["train backward"])
    shipped = [path.name for path in (ROOT / "fxlab").rglob("*.py") if "@triton.jit" in path.read_text()]
    assert shipped == ["kernel.py"]


def test_three_fake_gpus_use_up_the_limit(each_torch):
    lab = Experiments("quick", "cpu", python=each_torch.python)
    found = [lab.study("fake_gpus", gpus=gpus, lengths=3) for gpus in ([5], [5, 6, 7])]
    assert [(each.outcome, each.compiles) for each in found] == [("ok", 3), ("uncompiled", 8)]


@pytest.mark.parametrize(("gigabytes", "gpus", "anchors"), [(80, 8, 512), (80, 1, 256), (16, 1, 128)])
def test_sizes_fit_the_card(gigabytes, gpus, anchors):
    settings = fitted(Settings(workload="attention", **SIZES["cuda", "attention"]), gigabytes, gpus)
    assert (settings.anchors, max(settings.lengths)) == (anchors, 24 * anchors)


def test_gpus_under_too_old_a_driver_leave_everything_to_the_cpu(tmp_path):
    """NVML lists such a GPU, and CUDA then refuses it, as it does where there is none."""
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.cuda._device_count_nvml = lambda: 1\n")
    hazards = ["--hazard", "compile-vs-call", "device-guard"]
    done = fxlab("matrix", *hazards, "--remedy", "guard", "--json", env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    found = json.loads(done.stdout)
    if found["environment"]["gpus"]:
        pytest.skip("this machine has a GPU that works")
    assert [(result["device"], result["outcome"]) for result in found["results"]] == [("cpu", "ok")] * 2


def test_record_goes_on_after_ctrl_c_and_after_its_minutes(tmp_path):
    command, path = (
        ["record", "guarded-matrix", "--device", "cpu", "-o", tmp_path],
        tmp_path / "guarded-matrix.json",
    )
    with subprocess.Popen([sys.executable, "-m", "fxlab", *command], stderr=subprocess.DEVNULL) as first:
        assert wait_until(path.exists, 120)
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
    begun = load(path)
    assert "unfinished" in begun.provenance
    second = fxlab(*command, "--minutes", "0.4")
    assert (second.returncode, "out of time" in second.stderr) == (3, True)
    assert load(path)[: len(begun)] == begun


def test_record_saves_each_step_and_carries_on_past_a_hang(tmp_path):
    def steps(stop):
        def make(lab):
            results = [
                lab.script("import time; time.sleep(60)", timeout=1),
                lab.script("import os; print(os.getpid())"),
            ]
            if stop:
                raise recorder.OutOfTime
            return lab.gather([*results, lab.script("pass")])

        return {"three": make}

    assert recorder.record(steps(stop=True), tmp_path, "cpu", None) == ["three"]
    begun = load(tmp_path / "three.json")
    assert recorder.record(steps(stop=False), tmp_path, "cpu", None) == []
    ended = load(tmp_path / "three.json")
    assert [result.outcome for result in ended] == ["hang", "ok", "ok"] and ended[:2] == begun
    assert "steps" not in ended.header
    assert recorder.record({"three": None}, tmp_path, "cpu", None) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["sooak"], "choose from"), (["--minutes", "0"], "above 0"), (["cuda-graphs"], "not a recording")],
)
def test_record_refuses(tmp_path, arguments, said):
    (mine := tmp_path / "cuda-graphs.json").write_text('{"format": 1, "environment": {}, "results": []}')
    done = fxlab("record", *arguments, "--device", "cpu", "-o", tmp_path)
    assert (done.returncode, said in done.stderr, load(mine).command) == (2, True, "")


def synthetic(folder, name, *results):
    rows = [
        {"device": "cuda", "torch": "2.11.0", "outcome": "ok", "detail": "", **result} for result in results
    ]
    Results(rows, environment=SYNTHETIC, header={"command": "synthetic"}).save(folder / f"{name}-cuda.json")


def test_notebooks_show_a_gpu_recording_and_take_verdicts_from_it(tmp_path):
    def arm(name, speed):
        timed = {"ktok_s": speed, "slice_ktok_s": [speed], "seed": 0, "shares_a_gpu": True}
        return {"arm": name, "remedy": name, "workload": "attention", **timed}

    died = {"remedy": "none", "outcome": "crash"}
    synthetic(tmp_path, "forced-drafters", {**died, "detail": "using FX to symbolically trace"})
    synthetic(tmp_path, "cuda-graphs", {"hazard": "cudagraph-tls", "remedy": "none"})
    synthetic(tmp_path, "eager-and-hunt", arm("force-compile, limit 8", 1), arm("force-compile, limit 32", 5))
    synthetic(tmp_path, "hunt", arm("guard", 111))
    synthetic(tmp_path, "whole-grid", {"hazard": "compile-vs-call", **died})
    synthetic(tmp_path, "flex-forced", {"arm": "none", **died})
    done = fxlab(
        "report", "00", "--device", "cpu", cwd=tmp_path, env={slow.RECORDINGS_VARIABLE: str(tmp_path)}
    )
    assert done.returncode == 0, done.stderr
    verdicts = [
        row.verdict for row in load(tmp_path / "reports/results/claims.json") if "SYNTHETIC" in row.verdict
    ]
    assert [verdict.partition(" (")[0] for verdict in verdicts] == [
        "not reproduced",
        "confirmed",
        "confirmed",
    ]
    page = (tmp_path / "reports" / "00_findings.html").read_text()
    for text in (
        "On a GPU: hunt",
        "On a GPU: whole-grid",
        "On a GPU: flex-forced",
        "the drafters share a GPU",
    ):
        assert text in page


def test_no_cpu_result_passes_for_a_gpus(tmp_path, monkeypatch):
    synthetic(tmp_path, "ktok-s", {"device": "cpu"})
    monkeypatch.setenv(slow.RECORDINGS_VARIABLE, str(tmp_path))
    with pytest.raises(FxlabError, match="nothing in it ran on a GPU"):
        slow.gpu_recording("ktok-s")
    assert not any("SYNTHETIC" in path.read_text() for path in (ROOT / "data" / "results").iterdir())
