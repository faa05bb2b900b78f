"""All that can be tested of the GPU paths without a GPU."""

import json
import signal
import subprocess
import sys
import time

import pytest
from conftest import ROOT, fxlab, run_python

from fxlab import FxlabError, load
from fxlab.experiment import recorder, shipped_results
from fxlab.experiment.catalogue import FOR_GPUS, SLOW
from fxlab.experiment.dflash.settings import SIZES, Settings, fitted
from fxlab.experiment.workbench import Workbench
from fxlab.notebook.incident import from_a_gpu
from fxlab.notebook.lab import Lab
from fxlab.processes.jobs import wait_until
from fxlab.results import Results

SYNTHETIC = {"gpus": ["SYNTHETIC test fixture"], "torch": "2.11.0", "torch_build": "2.11.0+cu130"}


def test_every_kernel_compiles_for_an_h100(tmp_path):
    done = run_python(
        sys.executable,
        ROOT / "tests" / "experiment" / "scripts" / "for_sm90.py",
        env={"TRITON_CACHE_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    binaries = json.loads(done.stdout)
    assert len(binaries) == 5 and all(min(sizes.values()) > 1000 for sizes in binaries.values())
    assert any("tem_fused_flex_attention_backward" in name for name in binaries["train backward"])
    shipped = [path.name for path in (ROOT / "fxlab").rglob("*.py") if "@triton.jit" in path.read_text()]
    assert shipped == ["kernel.py"]


def test_three_fake_gpus_use_up_the_limit_only_with_static_shapes(each_torch):
    lab = Workbench("quick", "cpu", python=each_torch.python)
    found = [lab.study("fake_gpus", gpus=gpus, lengths=3, dynamic="false") for gpus in ([5], [5, 6, 7])]
    assert [(each.outcome, each.compiles) for each in found] == [("ok", 3), ("uncompiled", 8)]
    by_default = lab.study("fake_gpus", gpus=[5, 6, 7], lengths=12, dynamic="auto", in_step=False)
    assert (by_default.outcome, by_default.compiles) == ("ok", 4)


@pytest.mark.fast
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


def test_record_goes_on_after_ctrl_c(tmp_path):
    command = ["record", "cuda-graphs", "guarded-matrix", "--device", "cpu", "-o", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "fxlab", *command], stderr=subprocess.DEVNULL) as first:
        assert wait_until((tmp_path / "guarded-matrix.begun").exists, 120)
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
    finished = (tmp_path / "cuda-graphs.json").read_text()
    second = fxlab(*command, "--minutes", "0.1")
    assert (second.returncode, second.stderr.endswith(" guarded-matrix\n")) == (3, True)
    assert (tmp_path / "cuda-graphs.json").read_text() == finished


def test_record_keeps_and_prints_a_failed_step_and_tries_it_again(tmp_path, capsys):
    mended = tmp_path / "mended"
    hangs = f"import os, time; os.path.exists({str(mended)!r}) or time.sleep(60)"
    crashes = f"import os; os.path.exists({str(mended)!r}) or {{}}['planted']"

    def make(lab):
        steps = [lab.script(hangs, timeout=2), lab.script(crashes, "guard"), lab.script("pass")]
        return lab.gather(steps)

    assert recorder.record({"three": make}, tmp_path, "cpu", None) == ["three"]
    begun = load(tmp_path / "three.json")
    assert [result.outcome for result in begun] == [
        "hang",
        "crash",
        "ok",
    ] and "unfinished" in begun.provenance
    assert "KeyError: 'planted'" in begun[1].tracebacks["MainThread"]
    assert "this step failed: MainThread: KeyError: 'planted'" in capsys.readouterr().err
    mended.touch()
    assert recorder.record({"three": make}, tmp_path, "cpu", None) == []
    assert load(tmp_path / "three.json").outcomes() == {"ok"}
    assert recorder.record({"three": None}, tmp_path, "cpu", None) == []


def test_an_experiment_that_always_hangs_does_not_use_up_every_run(tmp_path):
    Workbench("quick", "cpu")  # so that starting torch takes none of the time
    recordings = {"hangs": lambda lab: time.sleep(600), "quick": lambda lab: lab.gather([{"outcome": "ok"}])}
    assert recorder.record(recordings, tmp_path, "cpu", minutes=0.03) == ["hangs", "quick"]
    assert recorder.record(recordings, tmp_path, "cpu", minutes=0.03) == ["hangs"]


NO_NVML = """
    import os, torch
    def count():
        with open({log!r}, "a") as log:
            print(os.getpid(), file=log)
        return 0
    torch.cuda._device_count_nvml = lambda: -1
    torch._C._cuda_getDeviceCount = count
"""


def test_without_nvml_the_fork_server_still_leaves_cuda_alone(script, tmp_path):
    """Asking the driver starts CUDA, and a process that has started it cannot fork children that use it."""
    script(NO_NVML.format(log=str(tmp_path / "asked")), "sitecustomize.py")
    code = "import os, fxlab.processes.fork_server as s; s._preload(); print(os.getpid())"
    done = run_python(sys.executable, "-c", code, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    askers = (tmp_path / "asked").read_text().split()
    assert askers and done.stdout.split()[0] not in askers


def test_an_experiment_on_the_cpu_sees_no_gpu():
    def hidden():
        import os

        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""

    assert Workbench("quick", "cpu").run("nested-trace", hidden).outcome == "ok"


def test_a_restore_of_cudas_generator_gets_through_on_a_host_where_cuda_has_started():
    def guarded_with_cuda_started():
        import torch

        import fxlab.guard

        fxlab.guard.install()
        torch.cuda.is_initialized = lambda: True
        torch.cuda.random.get_rng_state = lambda *_: None

    result = Workbench("quick", "cpu").run("rng-restore-lost", guarded_with_cuda_started)
    assert result.outcome == "ok", (result.detail, result.tracebacks)


def test_a_recompute_on_autograds_thread_is_not_blamed_on_threads(script, tmp_path):
    """A stand-in for autograd's device thread, which `threading` did not start."""
    job = script("""
        import _thread, itertools, threading, torch
        from torch.utils.checkpoint import checkpoint
        scales, done = itertools.count(1), threading.Event()
        x = torch.ones(64, requires_grad=True)
        loss = checkpoint(lambda x: (x * next(scales)).sin(), x, use_reentrant=False).sum()
        _thread.start_new_thread(lambda: (loss.backward(), done.set()), ())
        assert done.wait(60)
    """)
    fxlab("exec", "--record", tmp_path / "r.json", job)
    assert (load(tmp_path / "r.json")[0].outcome, load(tmp_path / "r.json")[0].failures) == ("ok", [])


def test_the_same_numbers_experiment_comes_last_and_runs_on_a_cpu():
    assert FOR_GPUS[-1] == "same-numbers"
    found = SLOW["same-numbers"](Workbench("quick", "cpu"))
    assert [result.outcome for result in found] == ["ok", "unavailable", "ok"]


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


def arm(name, speed, **more):
    timed = {"ktok_s": speed, "slice_ktok_s": [speed], "seed": 0, "shares_a_gpu": True}
    return {"arm": name, "remedy": name, "workload": "attention", **timed, **more}


def plain(outcome, detail=""):
    return [{"remedy": "none", "outcome": outcome, "detail": detail}]


def hunt(slow_speed, control="ok"):
    limited = arm("force-compile, limit 8", slow_speed, outcome="uncompiled")
    return [limited, arm("force-compile, limit 32", 2), arm("guard, limit 8", 5, outcome=control)]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "results", "verdict"),
    [
        ("forced-drafters", plain("crash", "using FX to symbolically trace"), "confirmed"),
        ("forced-drafters", plain("ok"), "not reproduced"),
        ("forced-drafters", plain("hang"), "not tested"),
        ("forced-drafters", plain("crash", "CUDA error: out of memory"), "not tested"),
        ("cuda-graphs", plain("crash", "holder: AssertionError"), "confirmed"),
        ("cuda-graphs", plain("killed"), "not tested"),
        ("eager-and-hunt", hunt(1), "confirmed"),
        ("eager-and-hunt", hunt(4), "not reproduced"),
        ("eager-and-hunt", hunt(1, control="uncompiled"), "not tested"),  # the limit was hit with no race
        ("eager-and-hunt", [arm("force-compile, limit 8", None, outcome="hang")], "not tested"),
    ],
)
def test_a_gpu_verdict_comes_only_from_a_run_that_tested_the_claim(
    tmp_path, monkeypatch, name, results, verdict
):
    monkeypatch.setenv(shipped_results.RECORDINGS_VARIABLE, str(tmp_path))
    monkeypatch.setattr(shipped_results, "shipped", lambda _: tmp_path)
    assert from_a_gpu(name) == "needs a GPU"
    synthetic(tmp_path, name, *results)
    assert from_a_gpu(name).startswith(verdict) and "SYNTHETIC" in from_a_gpu(name)


def test_a_notebook_shows_a_gpu_recording_beside_the_cpus(tmp_path, monkeypatch):
    shown = []
    for module in ("fxlab.notebook.lab", "fxlab.pages.notes"):
        monkeypatch.setattr(f"{module}.display", lambda item: shown.append(item._repr_html_()))
    monkeypatch.setenv(shipped_results.RECORDINGS_VARIABLE, str(tmp_path))
    synthetic(tmp_path, "causes", arm("guard", 111))
    synthetic(tmp_path, "whole-grid", {"hazard": "compile-vs-call", **plain("crash")[0]})
    synthetic(tmp_path, "flex-unforced", {"arm": "none", **plain("crash")[0]})
    lab = Lab("quick", "cpu", "", "")
    for name in ("causes", "whole-grid", "flex-unforced"):
        lab.recorded(name)
        assert f"On a GPU: {name}" in "".join(shown)
    assert "the drafters share a GPU" in "".join(shown)


@pytest.mark.fast
def test_no_cpu_result_passes_for_a_gpus(tmp_path, monkeypatch):
    synthetic(tmp_path, "ktok-s", {"device": "cpu"})
    monkeypatch.setenv(shipped_results.RECORDINGS_VARIABLE, str(tmp_path))
    with pytest.raises(FxlabError, match="nothing in it ran on a GPU"):
        shipped_results.gpu_recording("ktok-s")
    assert not any("SYNTHETIC" in path.read_text() for path in (ROOT / "data" / "results").iterdir())
