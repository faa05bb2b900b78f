"""Overlapping config patches each keep their own value, and none is left behind.

Torch patches a setting by saving it, writing it and writing it back, which only works in nested order.
Here a patch is a layer that its thread adds and removes. A thread reads its own top layer, or else the
newest shared one, so workers still see a patch that their parent made.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops import utils as hop_utils
from torch.utils import _config_module
from torch.utils._config_module import ConfigModule, ContextDecorator, _ConfigEntry

from .edits import Edits, NotNeeded, hidden_from_dynamo


@dataclass(eq=False, slots=True)
class _Layer:
    thread: int
    value: object
    writer: object  # tells this layer from others of the same thread
    shared: bool


def apply(edits: Edits) -> None:
    if hasattr(_config_module, "ContextVar"):
        raise NotNeeded("this torch already keeps config per thread")

    def layered(patch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda config, *args, **kwargs: _Patch(config, patch(config, *args, **kwargs).changes)

    def recreate(patch: Any) -> Any:
        """Called each time a decorated function runs, so it reaches decorators made before install()."""
        config = inspect.getclosurevars(type(patch).__enter__).nonlocals.get("config")
        return _Patch(config, patch.changes) if isinstance(config, ConfigModule) else patch

    edits.add(_ConfigEntry, "layers", ())
    edits.replace(_ConfigEntry, "user_override", property(hidden_from_dynamo(_read), _writer()))
    edits.wrap(ConfigModule, "patch", layered)
    edits.add(ContextDecorator, "_recreate_cm", hidden_from_dynamo(recreate))
    for helper in (_visible, _push, _pop, _entry, _Patch.__init__, _Patch.__enter__, _Patch.__exit__):
        hidden_from_dynamo(helper)


def _visible(entry: Any) -> _Layer | None:
    me, inherited = threading.get_ident(), None
    for layer in entry.layers[::-1]:
        if layer.thread == me:
            return layer
        if layer.shared and inherited is None:
            inherited = layer
    return inherited


def _read(entry: Any) -> object:
    if entry.layers and (layer := _visible(entry)):
        return layer.value
    return entry.__dict__.get("user_override", _config_module._UNSET_SENTINEL)


def _push(entry: Any, value: object, writer: object, shared: bool) -> None:
    entry.__dict__.setdefault("layers", []).append(_Layer(threading.get_ident(), value, writer, shared))


def _pop(entry: Any, writer: object) -> bool:
    """Remove the writer's newest layer; this thread's, unless the patch was entered on another."""
    me = threading.get_ident()
    layers = [layer for layer in entry.layers[::-1] if layer.writer is writer]
    if layers:
        entry.layers.remove(next((layer for layer in layers if layer.thread == me), layers[0]))
    return bool(layers)


def _writer() -> Callable[[Any, object], None]:
    """Torch also saves and restores settings by hand, at call time. Those writes become private layers."""
    change = torch._dynamo.config._make_closure_patcher()  # what dynamic=True runs round every call
    change_code, revert_code = change.__code__, change().__code__
    by_hand = (hop_utils._set_compilation_env, torch._dynamo.utils.disable_cache_limit)  # eager flex, cond
    by_hand_codes = [inspect.unwrap(function).__code__ for function in by_hand]

    def write(entry: Any, value: object) -> None:
        caller = sys._getframe(1)
        if caller.f_code is change_code:
            return _push(entry, value, change_code, shared=False)
        if caller.f_code is revert_code and _pop(entry, change_code):
            return None
        if caller.f_back is not None and caller.f_back.f_code in by_hand_codes:
            return None if _pop(entry, caller.f_back) else _push(entry, value, caller.f_back, shared=False)
        if layer := _visible(entry):
            layer.value = value
        else:
            entry.__dict__["user_override"] = value
        return None

    return hidden_from_dynamo(write)


def _entry(config: Any, key: str) -> Any:
    entry = config._config[key]
    config._is_dirty = True
    return _entry(*config._get_alias_module_and_name(entry)) if entry.alias else entry


class _Patch(ContextDecorator):
    def __init__(self, config: Any, changes: Mapping[str, object]) -> None:
        self.config, self.changes = config, changes

    def __enter__(self) -> None:
        for key in self.changes:
            getattr(self.config, key)  # an unknown key fails before anything has changed
        for key, value in self.changes.items():
            _push(_entry(self.config, key), value, self, shared=True)

    def __exit__(self, *exc_info: object) -> None:
        for key in self.changes:
            _pop(_entry(self.config, key), self)

    def _recreate_cm(self) -> Any:
        # A function decorated under the guard must keep working after uninstall().
        return self.config.patch(dict(self.changes))
