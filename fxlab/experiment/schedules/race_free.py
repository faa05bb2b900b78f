"""A random program whose threads strictly take turns, in plain torch. `run(seed)` returns all that it saw.

It has no race, so plain torch is right, and a guarded run must see exactly the same.
"""

import asyncio
import contextlib
import functools
import gc
import queue
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

WAIT = 30
Job = Callable[[], Any]


@functools.cache
def way(name: str) -> Callable[[Job], object]:
    """Return a function that gives a job to another thread. A way's thread starts when it is first used."""
    if name == "a new thread":
        return lambda job: threading.Thread(target=job, daemon=True).start()
    if name in ("a pool", "the helpers' pool"):
        return ThreadPoolExecutor(1).submit
    if name == "an event loop":
        loop = asyncio.new_event_loop()
        way("a new thread")(loop.run_forever)
        return loop.call_soon_threadsafe
    kinds = {"a Queue": queue.Queue, "a SimpleQueue": queue.SimpleQueue, "an Event": Mailbox}
    jobs = kinds[name.removesuffix(" for helpers")]()

    def serve() -> None:
        while True:
            jobs.get(timeout=10 * WAIT)()

    way("a new thread")(serve)
    return jobs.put


class Mailbox(threading.Event):
    def put(self, job: Job) -> None:
        self.job = job
        self.set()

    def get(self, timeout: float) -> Job:
        assert self.wait(timeout)
        self.clear()
        return self.job


WAYS = ("here", "a new thread", "a pool", "a Queue", "a SimpleQueue", "an Event", "an event loop")
HELPERS = ("a new thread", "the helpers' pool", "a SimpleQueue for helpers", "an Event for helpers")


def hand_over(name: str, job: Job) -> Any:
    """Run the `job` in the way with this `name`, and wait for its result."""
    if name == "here":
        return job()
    answer: Future = Future()

    def work() -> None:
        try:
            answer.set_result(job())
        except Exception as error:
            answer.set_exception(error)

    way(name)(work)
    return answer.result(WAIT)


class Wrapper(nn.Module):
    """As in PEFT, what it lacks is looked up in the model that it wraps, whose weights are frozen."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = OddNames().requires_grad_(False)
        self.adapter = nn.Linear(4, 4)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x) * self.scale + self.adapter(x)


class OddNames(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modules = [nn.Linear(4, 4), nn.Dropout()]
        self.layers = nn.Sequential(*self.modules)
        self.type = {"of": "layers"}
        self.scale = 2.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


class Noise(torch.autograd.Function):
    """It draws in both directions."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rand_like(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient + torch.rand_like(gradient)


class Noisy(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Noise.apply(super().forward(x))


class ByHand(torch.autograd.Function):
    """A checkpoint as reversible layers write it."""

    @staticmethod
    def forward(context: Any, block: Any, x: torch.Tensor) -> torch.Tensor:
        context.saved = block, x, torch.get_rng_state()
        return block(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        block, x, state = context.saved
        x = x.detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(state)
            y = block(x)
        y.backward(gradient)
        return None, x.grad


MODELS = (Wrapper, OddNames, lambda: Noisy(4, 4), lambda: nn.Sequential(nn.LazyLinear(4), nn.Dropout()))
CHECKPOINTS = (
    lambda block, x: block(x),
    functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    ByHand.apply,
)


def stand_in_for_gpus(count: int, current_gpu: Callable[[], int]) -> tuple[torch.Generator, ...]:
    """Give torch.cuda `count` CPU generators, and tell checkpoints that their inputs are on current_gpu()."""
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(count))
    for module in (torch.cuda, torch.cuda.random):
        module.is_initialized = lambda: True
        module._lazy_init = lambda: None
        module.current_device = current_gpu
        module.device_count = lambda: count
        module._lazy_call = lambda call, **_: call()
    torch.cuda._initialized = True
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.utils.checkpoint._infer_device_type = lambda *_: "cuda"
    torch.utils.checkpoint.get_device_states = lambda *_: ([current_gpu()], [torch.cuda.get_rng_state()])
    return torch.cuda.default_generators


class Program:
    """Each method that is named in STEPS is a step, and returns what it saw."""

    def __init__(self, chance: random.Random, is_alone: bool, gpu: torch.Generator | None) -> None:
        self.chance, self.is_alone, self.gpu = chance, is_alone, gpu
        self.model = chance.choice(MODELS)()
        self.compiled = torch.compile(self.model, backend=self.keep_graph)
        self.backend = chance.choice(("eager", "eager", "aot_eager"))
        self.graphs: list[str] = []
        self.pending: list[tuple[torch.Tensor, torch.Tensor]] = []  # forward passes that await a backward
        self.outputs: list[weakref.ref] = []
        self.saved = torch.get_rng_state()
        self.tokens = self.seeded_tokens()

    def keep_graph(self, graph: Any, inputs: Any) -> Any:
        self.graphs.append(graph.code)
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

    def seeded_tokens(self) -> Iterator[float]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            for _ in range(3):
                yield torch.rand(1).item()

    def batch(self) -> torch.Tensor:
        return torch.randn(self.chance.choice((2, 2, 3)), 4, requires_grad=True)

    def block(self, layer: Any, depth: int = 0) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return the `layer` in a random checkpoint, perhaps with a helper thread, and perhaps nested."""
        helper = "here" if self.is_alone or self.chance.random() < 0.6 else self.chance.choice(HELPERS)
        inner = self.block(layer, depth + 1) if depth < 2 and self.chance.random() < 0.3 else layer

        def forward(x: torch.Tensor) -> torch.Tensor:
            x = x * torch.rand(4, generator=self.gpu)
            return inner(x * hand_over(helper, lambda: torch.rand(4)))

        return functools.partial(self.chance.choice(CHECKPOINTS), forward)

    def draw(self) -> object:
        return torch.rand(2).tolist(), random.random(), torch.rand(2, generator=self.gpu).tolist()

    def seed(self) -> object:
        return torch.manual_seed(self.chance.randrange(9)).initial_seed()

    def save(self) -> None:
        self.saved = torch.get_rng_state()

    def restore(self) -> None:
        torch.set_rng_state(self.saved)

    def stream(self) -> object:
        return next(self.tokens, None)

    def forward(self, is_compiled: bool = False) -> object:
        x = self.batch()
        y = self.block(self.compiled if is_compiled else self.model)(x)
        if self.chance.random() < 0.1:
            y.register_hook(lambda gradient: gradient * torch.manual_seed(3).initial_seed())
        self.pending.append((x, y))
        self.outputs.append(weakref.ref(y))
        return y.tolist()

    def compiled_forward(self) -> object:
        return self.forward(is_compiled=True)

    def evaluate(self) -> object:
        with torch.no_grad():
            return self.block(self.model)(self.batch()).tolist()

    def backward(self) -> object:
        """One loss over some of the forward passes, as with microbatches."""
        count = self.chance.randint(1, 3)
        passes, self.pending = self.pending[-count:], self.pending[:-count]
        if passes:
            torch.cat([y for _, y in passes]).square().sum().backward()
        tensors = [*(x for x, _ in passes), *self.model.parameters()]
        return [None if tensor.grad is None else tensor.grad.tolist() for tensor in tensors]

    def compiled_backward(self) -> object:
        x = self.batch()
        loss = self.chance.choice(CHECKPOINTS)(self.model, x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return x.grad.tolist()

    def export(self) -> object:
        return str(torch.export.export(self.model, (self.batch(),)).graph)

    def trace(self) -> object:
        return torch.fx.symbolic_trace(self.model).code


# Each step, and how often it comes. Those that compile are slow, and so are rare.
STEPS = {"forward": 30, "backward": 20, "draw": 10, "stream": 12, "seed": 6, "save": 4, "restore": 4}
STEPS |= {"evaluate": 4, "trace": 3, "compiled_forward": 3, "export": 2, "compiled_backward": 1}


def run(seed: int) -> list[object]:
    """Run the program of this `seed`, in a process that is then thrown away."""
    chance = random.Random(seed)
    is_alone, has_idle_thread, has_collector, has_gpu = (
        chance.random() < odds for odds in (0.15, 0.3, 0.7, 0.25)
    )
    if not has_collector:
        gc.disable()
    if has_idle_thread:
        way("a new thread")(lambda: threading.Event().wait(10 * WAIT))
    gpu = stand_in_for_gpus(1, lambda: 0)[0] if has_gpu else None
    torch.manual_seed(seed)
    random.seed(seed)
    program = Program(chance, is_alone, gpu)
    ways = ["here"] if is_alone else chance.sample(WAYS, 3)
    seen: list[object] = []
    for step in [*chance.choices([*STEPS], [*STEPS.values()], k=chance.randint(4, 12)), "backward", "draw"]:
        name = chance.choice(ways)
        try:
            seen.append([step, name, hand_over(name, getattr(program, step))])
        except Exception as error:  # plain torch refuses some of these programs, and the guard must too
            seen.append([f"{step} raised", name, type(error).__name__])
    seen.append(["graphs", "", program.graphs])
    if not has_collector and not program.graphs:  # a compile makes cycles of its own
        seen.append(["outputs freed", "", [output() is None for output in program.outputs]])
    return seen
