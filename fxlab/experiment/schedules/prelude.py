"""A schedule of threads, in plain torch. It ends with an AssertionError if it breaks a rule. Linux only."""

import contextlib
import itertools
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

SHIFT = 1
a, b, c, pool = (ThreadPoolExecutor(1, name) for name in ("a", "b", "c", "pool"))
jobs: list[Future] = []
stopped = threading.Event()  # a step has just paused or ended
pauses: list[str] = []  # those that were reached
calls: list[tuple[Any, Any, int]] = []
draws: list[list[float]] = []
seen: list[object] = []  # every number and graph, to compare with another run's


class Net(torch.nn.Module):
    """It makes no constant tensor, with which the guard would refuse a trace that another thread disturbs."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.dropout, self.activation = (
            torch.nn.Linear(4, 4),
            torch.nn.Dropout(1),
            torch.nn.Tanh(),
        )
        self.scale, self.stages, self.options = 2.0, [torch.sin], {"power": 1}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.activation(self.linear(x)) * self.scale + self.dropout(x) + SHIFT
        for stage in self.stages:
            x = stage(x)
        return x ** self.options["power"]


def function(x: torch.Tensor) -> torch.Tensor:
    if len(x) == 1:
        raise ValueError("a bad request")
    return x * net.scale + SHIFT + len(net.stages) + net.training + net.linear.bias + torch.ones(4)


def block(x: torch.Tensor) -> torch.Tensor:
    """A static graph and a dynamic one save different tensors of one shape, as two layouts can."""
    is_padded = torch.fx.experimental.symbolic_shapes.statically_known_true(len(x) == 4)
    product = (weight.T @ x.T).square().T if is_padded else (x @ weight).square()
    return torch.nn.functional.dropout(product)


def compiled(eager: Any, backend: str) -> Any:
    def keep_and_compile(graph: Any, inputs: Any) -> Any:
        seen.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(eager, backend=keep_and_compile)


def rows(count: int) -> torch.Tensor:
    return torch.linspace(1, 2, count * 4, dtype=torch.float32).view(count, 4).requires_grad_()


def call(fast: Any, eager: Any, count: int) -> None:
    calls.append((fast, eager, count))
    seen.append(fast(rows(count)).tolist())


def train(function: Any, count: int, reentrant: bool = False) -> None:
    """The loss is quadratic in x, whatever the mask. So x times its gradient sums to twice the loss."""
    x = rows(count)
    loss = checkpoint(function, x, use_reentrant=reentrant).sum()
    loss.backward()
    seen.append(x.grad.tolist())
    assert torch.allclose((x * x.grad).sum(), 2 * loss), "rule 3: a gradient is not its forward pass's"


def draw(count: int = 3) -> None:
    draws.append(torch.randint(2**24, (count,)).tolist())
    draws.append([random.random() for _ in range(count)])


def on_a_new_thread(step: Callable[[], object]) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(step).result(60)


def fails(step: Callable[[], object]) -> None:
    with contextlib.suppress(ValueError):
        step()
        raise AssertionError("rule 1: an error was lost")


def start(thread: Any, step: Callable[[], object], pause_in: str = "", entry: int = 1) -> threading.Event:
    """Run `step` on `thread`. It pauses at that `entry` into the function `pause_in`, until resume()."""
    resumed, entries = threading.Event(), itertools.count(1)

    def listen(frame: Any, event: str, _: object) -> None:
        if frame.f_code.co_qualname == pause_in and next(entries) == entry:
            sys.settrace(None)
            pauses.append(pause_in)
            stopped.set()
            resumed.wait(60)

    def run() -> None:
        sys.settrace(listen if pause_in else None)
        step()

    if not jobs:  # starting one later could make this thread wait for a lock that a paused step holds
        for each in (a, b, c):
            each.submit(int).result(60)
    torch._dynamo.eval_frame.skip_code(listen.__code__)
    jobs.append(thread.submit(run))
    jobs[-1].add_done_callback(lambda _: stopped.set())
    until_all_threads_wait()
    return resumed


def resume(paused: threading.Event) -> None:
    paused.set()
    until_all_threads_wait()


def is_asleep(thread: threading.Thread) -> bool:
    with contextlib.suppress(OSError):
        return ") S " in Path(f"/proc/self/task/{thread.native_id}/stat").read_text()
    return False


def until_all_threads_wait() -> None:
    """A thread may be idle, paused, or waiting for a lock. Look several times, as one may wake another."""
    deadline, looks = time.monotonic() + 60, 0
    while looks < 3 and time.monotonic() < deadline:
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        looks = looks + 1 if all(map(is_asleep, others)) else 0
        stopped.wait(0.0002 if looks else 0.03)
        stopped.clear()


def expect(value: object, wanted: object) -> None:
    assert value == wanted, f"rule 5: a setting is {value}, and the program last set {wanted}"


def finish(may_repeat: bool = False) -> None:
    for job in jobs:
        job.result(60)
    draw(200)
    pairs = [pair for numbers in draws for pair in itertools.pairwise(numbers)]
    assert may_repeat or len(set(pairs)) == len(pairs), "rule 4: a draw repeats"
    with torch.compiler.set_stance("eager_on_recompile"):  # it is the stored graphs that are in question
        for fast, eager, count in calls:
            got, wanted = fast(rows(count)), eager(rows(count))
            assert got.dtype == wanted.dtype and torch.allclose(got, wanted), "rule 2: a graph is stale"
            gradients = [torch.autograd.grad(y.sum(), trained(), allow_unused=True) for y in (got, wanted)]
            assert len({tuple(each is None for each in found) for found in gradients}) == 1, (
                "rule 2: no gradient"
            )


def trained() -> list[torch.Tensor]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


torch.manual_seed(0)
random.seed(0)
net, weight = Net(), torch.randn(4, 4)
