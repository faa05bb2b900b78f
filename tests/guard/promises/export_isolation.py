import copy
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch
from torch import nn

from fxlab import guard
from fxlab.experiment.harness import gates
from fxlab.guard.services import turns

from .helpers import WAIT, compiled, in_thread, raises

X = torch.ones(3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pause = nn.Linear(3, 3), int

    def forward(self, x):
        self.pause()
        return self.layer(x) * max(x[0], x[1]) * math.pow(2, 2)


@contextmanager
def exporting(net, until):
    """Hold an export of `net` inside its forward, until(), and check the program afterwards."""
    inside, exporter = threading.Event(), ThreadPoolExecutor(1, "exporter")

    def pause():
        if threading.current_thread().name.startswith("exporter"):
            inside.set()
            until()

    net.pause = pause
    job = exporter.submit(torch.export.export, net, (X,))
    assert inside.wait(WAIT), job.result(0)
    yield
    assert job.result(WAIT).module()(X).shape == X.shape


def until_the_main_thread_waits():
    assert gates.hold(bool, [threading.main_thread()], WAIT) == "waiting"


def case_min_max_and_pow_are_pythons_own_on_other_threads():
    guard.install()
    done, best, nan = threading.Event(), torch.tensor(1.0), torch.tensor(math.nan)
    with exporting(Net(), lambda: done.wait(WAIT)):
        seen = min(best, nan), max(best, nan), repr(math.pow(2, 3)), max(X)
        torch.backends.cudnn.deterministic = True
        other_model = nn.Linear(3, 3)(X)
        done.set()
    assert seen == (best, best, "8.0", 1) and type(other_model) is torch.Tensor
    assert (
        torch.backends.cudnn.deterministic and torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled
    )


def case_whoever_uses_the_model_waits_for_real_weights():
    guard.install()
    net = Net()
    fast = compiled(lambda x: net.layer(x))
    fast(X)
    uses = [
        lambda: net(X),
        lambda: net.layer(X),
        lambda: fast(X),
        lambda: net.layer.weight * 2,
        lambda: next(net.parameters()).data,
        lambda: net.state_dict()["layer.bias"],
        lambda: copy.deepcopy(net.layer).bias.data,
    ]
    for use in uses:
        expected = use()
        with exporting(net, until_the_main_thread_waits):
            got = use()
        assert type(got) is torch.Tensor and torch.equal(got, expected)
    with exporting(net, until_the_main_thread_waits):
        net.eval()
    assert not net.training and not net.layer.training


def case_a_change_to_a_list_or_a_dict_of_the_model_is_kept():
    guard.install()
    net = Net()
    net.scales, net.layer.options = [1.0], {"power": [1]}
    with exporting(net, until_the_main_thread_waits):
        net.scales.append(2.0)
    with exporting(net, until_the_main_thread_waits):
        net.layer.options["power"][0] = 2
    assert (net.scales, net.layer.options) == ([1.0, 2.0], {"power": [2]})
    assert not hasattr(Net, "scales") and not hasattr(nn.Linear, "options")


class KeepsContainers(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales, self.counts, self.spare = [2.0, 3.0], {"calls": 0}, []
        self.lstm, self.conv = nn.LSTM(3, 3), nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        self.counts["calls"] += 1
        del self.spare
        assert not hasattr(self, "spare")
        self.spare = [x.dim()]
        x = self.conv(self.lstm(x[None])[0])[0]
        return torch.cond(x.sum() > 0, lambda x: x * self.scales[0], lambda x: x * self.scales[1], (x,))


def case_an_export_beside_a_thread_treats_its_own_containers_as_plain_torch_does():
    net = KeepsContainers()
    plain = torch.export.export(net, (X,))
    guard.install()
    torch._dynamo.reset()
    for _ in range(2):
        assert in_thread(torch.export.export, net, (X,)).graph_module.code == plain.graph_module.code
        assert (net.counts, net.spare) == ({"calls": 0}, [])
    net.scales[:] = [5.0, 5.0]
    assert torch.allclose(torch.export.export(net, (X,)).module()(X), net(X))


def case_a_call_that_began_before_the_export_waits_too():
    guard.install()
    net = Net()
    expected, export = net(X), exporting(net, until_the_main_thread_waits)
    net.pause = export.__enter__
    assert torch.equal(net(X), expected)
    export.__exit__(None, None, None)


def case_a_helper_of_the_exported_code_goes_on_as_on_plain_torch():
    guard.install()
    net, counts = Net(), []
    net.pause = lambda: counts.append(in_thread(lambda: sum(each.numel() for each in net.parameters())))
    torch.export.export(net, (X,))
    assert counts == [12] and guard.waits_given_up() == 0


def case_any_other_thread_that_the_export_waits_for_gets_an_error():
    def use_the_model():
        asked.wait(WAIT)
        return net.layer(X)

    guard.install()
    turns.STALL_SECONDS = 0.2
    net, asked = Net(), threading.Event()
    using = ThreadPoolExecutor(1).submit(use_the_model)
    net.pause = lambda: (asked.set(), using.result(WAIT))
    with raises(RuntimeError, "fxlab.guard: another thread is exporting this Linear"):
        torch.export.export(net, (X,))


def case_any_module_exports_alone_or_beside_a_thread():
    class Wrapper(nn.Module):
        """As PEFT wraps a model. Its list of layers also hides a method of nn.Module."""

        def __init__(self):
            super().__init__()
            self.inner, self.shift = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
            self.modules, self.scales = [nn.ReLU()], [2.0]

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

        def forward(self, x):
            return self.inner(x) * self.in_features * self.scales[0] + self.shift

    def graphs():
        return [str(torch.export.export(Wrapper(), (X,), strict=strict).graph) for strict in (False, True)]

    expected = graphs()
    guard.install()
    assert graphs() == expected
    idle = ThreadPoolExecutor(1)
    idle.submit(int).result(WAIT)
    assert graphs() == expected


def case_a_helper_knows_of_the_export_and_a_missing_list_is_an_attribute_error():
    class Model(torch.nn.Module):
        def forward(self, x):
            del self.cache
            with suppress(AttributeError):
                del self.cache
            self.cache = []
            return x + pool.submit(torch.compiler.is_exporting).result(WAIT)

    def exported():
        model = Model()
        model.cache = []
        return str(torch.export.export(model, (torch.ones(2),)).graph)

    pool = ThreadPoolExecutor(1)
    plain = exported()
    guard.install()
    assert exported() == plain
    assert not pool.submit(torch.compiler.is_exporting).result(WAIT)


def case_a_loop_over_the_weights_that_an_export_overtakes_gets_real_ones():
    guard.install()
    net = Net()
    net.last = nn.Linear(3, 3, bias=False)
    net.last.register_parameter("gain", nn.Parameter(torch.ones(3)))  # it comes after a weight that is None
    expected = list(net.parameters())
    for taken in range(1, len(expected)):
        weights = net.parameters()
        before = [next(weights) for _ in range(taken)]
        with exporting(net, until_the_main_thread_waits):
            after = list(weights)
        assert list(map(id, before + after)) == list(map(id, expected))


def case_exported_code_that_looks_at_its_own_class_finds_nothing_of_ours():
    class Model(nn.Module):
        def forward(self, x):
            return x * dir(self).count("scales") + hasattr(Model, "scales") + ("scales" in dir(other))

    def exported():
        return str(torch.export.export(model, (X,)).graph)

    model, other = Model(), Model()
    model.scales = [2.0]
    plain = exported()
    guard.install()
    assert in_thread(exported) == plain


def case_users_of_the_model_wait_for_an_export_that_is_behind_a_first_backward_pass():
    """Inductor builds that pass without a turn, while it holds dynamo's lock."""

    def build():
        with turns.dynamos_lock:
            turns.Build().run(hold)

    def hold():
        building.set()
        assert asked.wait(WAIT)
        until_the_main_thread_waits()
        time.sleep(2 * turns.STALL_SECONDS)  # longer than a trace may stand still

    guard.install()
    layer, building, asked = nn.Linear(3, 3), threading.Event(), threading.Event()
    expected = layer(X)
    torch.export.export(layer, (X,), strict=True)
    turns.STALL_SECONDS = 2
    with ThreadPoolExecutor(2) as pool:
        built = pool.submit(build)
        assert building.wait(WAIT)
        exported = pool.submit(torch.export.export, layer, (X,), strict=True)
        assert gates.hold(lambda: guard.patches.export_isolation.exports, [], WAIT) == "done"
        asked.set()
        assert torch.equal(layer(X), expected)
        built.result(WAIT), exported.result(WAIT)
    assert guard.waits_given_up() == 0


def case_a_list_on_a_plain_module_hides_no_mixins_attribute():
    class Defaults:
        names = ("a", "b")

    class Model(nn.Module, Defaults):
        def forward(self, x):
            return x * len(getattr(self, "names", ())) * len(Model.names) * dir(self).count("names")

    guard.install()
    model = Model()
    model.holder = nn.Module()
    model.holder.names = ["a"]
    assert in_thread(torch.export.export, model, (X,)).module()(X).tolist() == [4, 4, 4]
