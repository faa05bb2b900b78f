import threading

import pytest
import torch

import fxlab
from fxlab.experiment.dflash import training
from fxlab.experiment.dflash.batches import length_at
from fxlab.experiment.dflash.cpu_backward import FlexWithBackward
from fxlab.experiment.dflash.devices import plan
from fxlab.experiment.dflash.forward_only import dense_attention, inputs
from fxlab.experiment.dflash.mask import draft_mask
from fxlab.experiment.dflash.meter import Lap, measure
from fxlab.experiment.dflash.settings import Settings
from fxlab.experiment.harness.crew import Crew
from fxlab.experiment.workbench import Workbench

TINY = Settings(
    lengths=(40, 56), anchors=4, block=4, heads=2, kv_heads=1, head_dim=8, layers=1, slices=0, steps=8
)


def test_mask():
    mask = draft_mask(torch.tensor([1, 3]), context=4, block=2)
    expected = [[1, 0, 0, 0, 1, 1, 0, 0]] * 2 + [[1, 1, 1, 0, 0, 0, 1, 1]] * 2
    assert mask.dense().int().tolist() == expected
    assert mask.blocks.mask_mod(0, 0, torch.arange(4)[:, None], torch.arange(8)).int().tolist() == expected


@pytest.mark.parametrize(("anchors", "block", "kv_heads"), [(20, 16, 4), (20, 16, 2), (50, 6, 1), (1, 4, 4)])
def test_cpu_backward_matches_dense_attention(anchors, block, kv_heads):
    *tensors, mask = inputs(Settings(lengths=(201,), anchors=anchors, block=block, kv_heads=kv_heads), 201)
    q, k, v = (tensor.double().requires_grad_() for tensor in tensors)
    upstream = torch.randn_like(q)
    ours = torch.autograd.grad(FlexWithBackward.apply(dense_attention, q, k, v, mask), (q, k, v), upstream)
    torch.testing.assert_close(ours, torch.autograd.grad(dense_attention(q, k, v, mask), (q, k, v), upstream))


def test_a_draft_cannot_see_the_text_that_it_predicts():
    target, model = training.seeded_models(TINY)
    tokens, mask = torch.arange(40), draft_mask(torch.tensor([10]), 40, 4)
    hidden = target(tokens).requires_grad_()
    model(tokens, hidden, mask, dense_attention).backward()
    assert hidden.grad.abs().sum(1).nonzero().flatten().tolist() == list(range(10))


@pytest.mark.parametrize(
    ("gpus", "targets", "drafters"),
    [(1, [0], [0, 0, 0]), (2, [0, 1], [0, 1, 0]), (4, [0], [1, 2, 3]), (8, [0, 1, 2, 3, 4], [5, 6, 7])],
)
def test_device_plan(gpus, targets, drafters):
    assert plan("auto", gpus, 3) == tuple([f"cuda:{index}" for index in part] for part in (targets, drafters))


def test_an_absent_gpu_is_an_error():
    assert set(plan("auto", 0, 3).drafters) == {"cpu"}
    with pytest.raises(fxlab.FxlabError, match="sees no GPU"):
        plan("cuda", 0, 3)


def test_new_lengths_come_after_the_first_steps():
    seen = [{length_at(Settings(), step, worker) for worker in range(3)} for step in range(5)]
    assert [len(lengths) for lengths in seen] == [1, 1, 2, 2, 3]


def test_the_living_meet_without_the_dead():
    crew, met = Crew(3), {}

    def work(worker):
        crew.meet(worker)
        if worker == 1:
            raise KeyError("mine")
        met[worker] = crew.meet(worker, worker)

    crew.run(work)
    assert (met, crew.deaths) == ({0: [0, 2], 2: [0, 2]}, {"drafter-1": "KeyError: 'mine'"})


class DiesOnce:
    """Dense attention, which fails in one drafter."""

    def enter_thread(self, worker):
        self.calls = 0

    def __call__(self, *args):
        if threading.current_thread().name == "drafter-1":
            self.calls += 1
            assert self.calls < 5, "planted"
        return dense_attention(*args)


def test_a_run_with_a_death_finishes_and_is_not_healthy():
    found = training.run(TINY, DiesOnce(), plan("cpu", 0, 3))
    assert (found["outcome"], found["survivors"], found["ktok_s"]) == ("crash", 2, None)
    assert [len(losses) for losses in found["losses"]] == [8, 2, 8]
    assert "drafter-1: AssertionError: planted" in found["detail"]


def test_ktok_s_counts_draft_tokens_in_steady_state():
    laps = [Lap("cpu", warm_at=9, slices=[(10, 11, 3)]), Lap("cpu", warm_at=9, slices=[(10, 12, 5)])]
    found = measure(Settings(workers=2, anchors=50, block=10), laps, {})
    assert (found["ktok_s"], found["warm_up_seconds"]) == (8 * 500 / 2 / 1000, 9)


@pytest.mark.parametrize(
    "bad",
    [{"workers": 0}, {"lengths": (4,)}, {"cache": "hot"}, {"forced": True}, {"kv_heads": 3}, {"wrokers": 1}],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(fxlab.FxlabError, match=next(iter(bad))):
        fxlab.bench("none", **bad)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(fxlab.FxlabError, match="no-such-compiler is not on PATH"):
        fxlab.bench("none")


def test_guarded_threads_and_processes_train_as_one_thread_does():
    arms = ["guard", "processes", {"arm": "serial", "remedy": "none", "serial": True}]
    sizes = {"lengths": (256, 384), "anchors": 8, "layers": 1, "steps": 4, "slices": 1}
    runs = Workbench("quick", "cpu").bench(arms, **sizes)
    assert {(run.dynamic, run.cpp_wrapper, run.recompile_limit) for run in runs} == {("auto", False, 8)}
    assert [(run.outcome, run.survivors, run.eager_calls) for run in runs] == [("ok", 3, 0)] * 3, runs
    assert [run.compiles for run in runs] == [2, 6, 2]
    assert all(run.ktok_s > 0 and run.busy_cores > 0 and run.peak_memory_mb > 100 for run in runs)
    *others, serial = ([loss for own in run.losses for loss in own[:4]] for run in runs)
    assert len(serial) == 12 and others == [pytest.approx(serial, abs=1e-4)] * 2


def test_a_notebooks_bench_takes_the_options_that_fxlab_bench_does():
    small = {"workload": "attention", "lengths": (256,), "anchors": 8, "workers": 1, "slices": 0}
    runs = Workbench("quick", "cpu").bench("eager", release_gil=True, progress=False, **small)
    assert [(run.arm, run.release_gil, run.outcome) for run in runs] == [
        ("eager", False, "ok"),
        ("guard, release_gil", True, "ok"),
    ]
