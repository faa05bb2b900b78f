"""A compile no longer rewinds the random generators past another thread's draws.

Dynamo saves each generator's state and puts it back, to hide draws of its own. That restore still
happens when no other thread can have drawn in between, so seeded programs give the same numbers.
"""

from __future__ import annotations

import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .edits import Edits
from .thread_activity import Moment, noting_starts

RESTORING_MODULES = ("torch._dynamo.convert_frame", "torch._dynamo.utils")


class _Save(NamedTuple):
    frame_id: int
    instruction: int
    moment: Moment
    state: object


class _RecentSaves(threading.local):
    def __init__(self) -> None:
        self.saves: deque[_Save] = deque(maxlen=64)


def apply(edits: Edits) -> None:
    edits.wrap(threading.Thread, "start", noting_starts)
    _protect(edits, torch.random, "get_rng_state", "set_rng_state")
    _protect(edits, torch.cuda, "get_rng_state", "set_rng_state")
    _protect(edits, random, "getstate", "setstate", from_cpp=True)


def _protect(edits: Edits, owner: Any, getter: str, setter: str, from_cpp: bool = False) -> None:
    recent = _RecentSaves()
    plain_get = getattr(owner, getter)

    def saving(get_state: Callable[..., Any]) -> Callable[..., Any]:
        def save(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            if not from_cpp and caller.f_globals.get("__name__") not in RESTORING_MODULES:
                return get_state(*args, **kwargs)
            moment = Moment()
            state = get_state(*args, **kwargs)
            recent.saves.appendleft(_Save(id(caller), caller.f_lasti, moment, state))
            return state

        return save

    def restoring(set_state: Callable[..., None]) -> Callable[..., None]:
        def restore(*args: Any, **kwargs: Any) -> None:
            caller = sys._getframe(1)
            by_dynamo = caller.f_globals.get("__name__") in RESTORING_MODULES
            for save in recent.saves:
                # Dynamo's C++ has no frame, so its save and restore seem to come from one instruction.
                by_cpp = save.instruction == caller.f_lasti and bool(args) and args[0] is save.state
                if save.frame_id == id(caller) and (by_dynamo or by_cpp):
                    if _same(plain_get(*args[1:]), args[0]) or save.moment.others_may_have_drawn():
                        return
                    break
            set_state(*args, **kwargs)

        return restore

    edits.wrap(owner, getter, saving)
    edits.wrap(owner, setter, restoring)


def _same(now: Any, saved: Any) -> bool:
    if isinstance(saved, tuple):
        return now == saved
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.equal(now, saved)
