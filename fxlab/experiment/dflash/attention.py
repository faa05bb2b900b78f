"""torch.compile(flex_attention) under a remedy, counting its compiles and its unfused calls."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx
from torch.nn.attention.flex_attention import flex_attention

from ...remedies import Remedy
from ...results import timeline
from ..harness.crew import span
from .cpu_backward import FlexWithBackward
from .mask import DraftMask
from .settings import DYNAMIC, Settings


def flex_for_worker(worker: str, *args: Any, **kwargs: Any) -> Tensor:
    """Dynamo guards on the text `worker` as it would on a GPU's index. A number it would make dynamic."""
    return flex_attention(*args, **kwargs) if worker != "" else args[0]


class _ThisThread(threading.local):
    worker = calls = 0
    entered = fused = False


class Attention:
    """One compiled function, shared by every thread, as in the incident."""

    def __init__(self, settings: Settings, remedy: Remedy) -> None:
        self.settings, self.remedy = settings, remedy
        self.compiles = 0
        self._eager_calls: list[None] = []  # append is atomic, and += is not
        self._thread = _ThisThread()
        plain = flex_for_worker if settings.per_thread_graphs else flex_attention
        compiled = torch.compile(plain, backend=self._inductor, dynamic=DYNAMIC[settings.dynamic])
        self._flex = remedy.wrap(compiled, plain)

    def enter_thread(self, worker: int) -> None:
        self._thread.worker, self._thread.entered = worker, True
        if torch._dynamo.config.recompile_limit != self.settings.recompile_limit:
            torch._dynamo.config.recompile_limit = self.settings.recompile_limit
        self.remedy.enter_thread()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: DraftMask) -> Tensor:
        if not self._thread.entered:  # autograd's device thread, in a recompute, has a config of its own
            self.enter_thread(self._thread.worker)
        if q.is_cpu and q.requires_grad:
            return FlexWithBackward.apply(self._forward, q, k, v, mask)
        return self._forward(q, k, v, mask)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: DraftMask) -> Tensor:
        self._thread.calls += 1
        variant = self._thread.calls % self.settings.variants
        worker = (f"{self._thread.worker}, {variant}",) if self.settings.per_thread_graphs else ()
        self._thread.fused = False
        out = self._flex(*worker, q, k, v, block_mask=mask.blocks, enable_gqa=True)
        if not self._thread.fused:
            if not self._eager_calls:
                timeline.current.note("runs unfused")
            self._eager_calls.append(None)
        return out

    def _inductor(self, graph: Any, inputs: Any) -> Any:
        options = {
            "cpp_wrapper": self.settings.cpp_wrapper and self.settings.device == "cpu",
            "fx_graph_cache": self.settings.cache != "kernels",
        }
        self.compiles += 1
        with span("compile"):
            compiled = compile_fx(graph, inputs, config_patches=options)

        def run(*args: Any) -> Any:
            self._thread.fused = True
            return compiled(*args)

        return run

    def counts(self) -> dict[str, int]:
        return {"compiles": self.compiles, "eager_calls": len(self._eager_calls)}
