"""Another thread changes something that a compile has read. Later calls must follow it, as eager calls do."""

import types
from concurrent.futures import ThreadPoolExecutor

import torch

other, x, SCALE = ThreadPoolExecutor(1), torch.arange(1.0, 7.0), 2
options, steps, net, knobs = (
    {"k": 2},
    [torch.sin],
    torch.nn.Sequential(torch.nn.Tanh()),
    types.SimpleNamespace(t=0.5, bias=None, act=torch.sin),
)
CASES = {
    "a float": (lambda x: x / knobs.t, lambda: setattr(knobs, "t", 2.0)),
    "a global": (lambda x: x * SCALE, lambda: globals().update(SCALE=3)),
    "a dict's value": (lambda x: x.topk(options["k"])[0].sum(), lambda: options.update(k=5)),
    "None": (lambda x: x * 2 if knobs.bias is None else x + knobs.bias, lambda: setattr(knobs, "bias", 1.5)),
    "a function": (lambda x: knobs.act(x), lambda: setattr(knobs, "act", torch.cos)),
    "a list's length": (lambda x: sum(step(x) for step in steps), lambda: steps.append(torch.cos)),
    "a submodule": (lambda x: net(x), lambda: net.__setitem__(0, torch.nn.ReLU())),
}
wrong = []
for name, (function, change) in CASES.items():
    changes = [change]

    def backend(graph, inputs):
        while changes:
            other.submit(changes.pop()).result(30)
        return graph.forward

    fast = torch.compile(function, backend=backend)
    try:
        fast(x)
        if not torch.allclose(fast(x), function(x)):
            wrong.append(name)
    except Exception as error:
        wrong.append(f"{name} ({type(error).__name__})")
print("wrong:", wrong)
assert not wrong
