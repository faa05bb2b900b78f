"""Other threads' work makes a compile or an export raise. The argument says how."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
other, x = ThreadPoolExecutor(1), torch.ones(2)
state = types.SimpleNamespace(history=torch.ones(2), scale=2, table={"a": 1}, layers=[torch.sin])


def compile_during(change):
    changes = [change]

    def backend(graph, inputs):
        while changes:
            other.submit(changes.pop()).result(30)
        return graph.forward

    def step(x):
        return state.layers[0](x) * state.scale + state.table["a"] + state.history.sum()

    torch.compile(step, backend=backend)(x)


def export_beside_an_export():
    inside, second = threading.Event(), []

    class Waits(torch.nn.Module):
        def forward(self, x):
            inside.set()
            wait(second, 5)  # under the guard, the second export waits for this one
            return x + 1

    def export_second():
        inside.wait(60)
        torch.export.export(torch.nn.ReLU(), (x,))

    second.append(other.submit(export_second))
    torch.export.export(Waits(), (x,))
    second[0].result(60)


CHANGES = {
    "dropped": lambda: setattr(state, "history", None),
    "resized": lambda: state.history.resize_(3).fill_(1),
    "deleted": lambda: delattr(state, "scale"),
    "popped": lambda: state.table.pop("a"),
    "emptied": lambda: state.layers.clear(),
}
if sys.argv[1] == "exports":
    export_beside_an_export()
else:
    compile_during(CHANGES[sys.argv[1]])
