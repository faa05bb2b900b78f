"""Each thread but the main one has its own random generator on the CPU.

Torch: all threads draw from one generator, and torch.manual_seed also seeds every GPU.
Fails: one thread's seed or draw lands in the middle of another's stream. Seeded runs cannot be reproduced,
    and activation checkpointing replays dropout with the wrong mask, so the gradients are wrong.
Change: draws and torch.random's functions use the calling thread's generator. A new thread's seed comes from
    its starter's seed, and the number of threads started since. A thread seeds only its current GPU.
Assumes: one thread does not seed on behalf of another. The CUDA part has not run on a GPU.
"""

import hashlib
import itertools
import threading
from typing import Any

import torch

from . import generators
from .edits import Edits
from .rewriting import BODY, rewrite

_mine = threading.local()  # `generator`, and `started`: how many threads since this one last seeded
_unannounced = itertools.count()  # threads that were started before install(), or from C++


def apply(edits: Edits) -> None:
    generators.route_draws(edits)
    edits.set(generators, "outside_compiles", _own_generator)
    starting = {BODY: "if not _guard_in_dynamo(): _guard_choose_seed(self)\n..."}
    hooks = {"_guard_choose_seed": _choose_seed, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    rewrite(edits, threading, "Thread.start", starting, **hooks)
    seeding = {"torch.cuda.manual_seed_all": "_guard_seed_cuda", BODY: "_guard_mine.started = 0\n..."}
    for function in ("_manual_seed_impl", "seed"):
        rewrite(edits, torch.random, function, seeding, _guard_seed_cuda=_seed_cuda, _guard_mine=_mine)


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _own_generator() -> Any:
    if not hasattr(_mine, "generator"):
        if _is_main():
            _mine.generator = torch.default_generator
        else:
            seed = vars(threading.current_thread()).get("_guard_seed")
            seed = seed or _mix(torch.default_generator.initial_seed(), "unannounced", next(_unannounced))
            _mine.generator = torch.Generator().manual_seed(seed)
    return _mine.generator


def _choose_seed(thread: threading.Thread) -> None:
    # Inductor starts threads only when its cache is cold, so counting those would change later seeds.
    if not generators.is_compiling():
        _mine.started = getattr(_mine, "started", 0) + 1
        vars(thread)["_guard_seed"] = _mix(_own_generator().initial_seed(), _mine.started)


def _seed_cuda(seed: int) -> None:
    (torch.cuda.manual_seed_all if _is_main() else torch.cuda.manual_seed)(seed)


def _mix(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
