"""Overlapping config patches each keep their own value, and none is left behind.

Torch: up to 2.11, config.patch() saves a setting, writes it, and later writes the saved value back.
Fails: A patches, B patches, A ends, B ends. B has now restored A's value, for good.
Change: a patch is a layer that its thread adds and removes. A thread reads its own top layer, or else
    the newest shared one, so workers still see a patch that their parent made.
Assumes: torch's own save-and-restore helpers are the three that _writer() knows.
"""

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

from .edits import Edits, NotNeeded
from .rewriting import rewrite


@dataclass(eq=False, slots=True)
class _Layer:
    thread: int
    value: object
    writer: object  # tells this layer from others of the same thread
    shared: bool


class _LayeredEntry(_ConfigEntry):
    """A setting becomes one of these when first patched, so reading any other costs what it did."""

    layers: list[_Layer]

    @property
    def user_override(self) -> object:
        layer = _visible(self)
        return layer.value if layer else vars(self).get("user_override", _config_module._UNSET_SENTINEL)


_layered: list[Any] = []


def apply(edits: Edits) -> None:
    if hasattr(_config_module, "ContextVar"):
        raise NotNeeded("this torch already keeps config per thread")

    def recreate(patch: Any) -> Any:
        """Called each time a decorated function runs, so it reaches decorators made before install()."""
        if isinstance(patch, _Patch):
            return patch
        config = inspect.getclosurevars(type(patch).__enter__).nonlocals.get("config")
        return _Patch(config, patch.changes) if isinstance(config, ConfigModule) else patch

    edits.on_undo(_flatten)
    edits.described.append("changes a config entry's class to _LayeredEntry when it is first patched")
    edits.set(_ConfigEntry, "layers", ())
    edits.set(_ConfigEntry, "__setattr__", _writer())
    edits.set(ContextDecorator, "_recreate_cm", recreate)
    layered = {"ConfigPatch()": "_guard_patch(config, changes)"}
    rewrite(edits, _config_module, "ConfigModule.patch", layered, _guard_patch=_Patch)
    private = {"return change": "return _guard_private(self, changes, change)"}
    rewrite(edits, _config_module, "ConfigModule._make_closure_patcher", private, _guard_private=_private)


def _layers(entry: Any) -> list[_Layer]:
    layers = vars(entry).setdefault("layers", [])
    if type(entry) is not _LayeredEntry:
        object.__setattr__(entry, "__class__", _LayeredEntry)
        _layered.append(entry)
    return layers


def _flatten() -> None:
    while _layered:
        entry = _layered.pop()
        object.__setattr__(entry, "__class__", _ConfigEntry)
        vars(entry).pop("layers", None)


def _visible(entry: Any) -> _Layer | None:
    me, inherited = threading.get_ident(), None
    for layer in entry.layers[::-1]:
        if layer.thread == me:
            return layer
        if layer.shared and inherited is None:
            inherited = layer
    return inherited


def _push(entry: Any, value: object, writer: object, shared: bool) -> None:
    _layers(entry).append(_Layer(threading.get_ident(), value, writer, shared))


def _pop(entry: Any, writer: object) -> bool:
    """Remove the writer's newest layer; this thread's, unless the patch was entered on another."""
    me = threading.get_ident()
    layers = [layer for layer in getattr(entry, "layers", ())[::-1] if layer.writer is writer]
    if layers:
        entry.layers.remove(next((layer for layer in layers if layer.thread == me), layers[0]))
    return bool(layers)


def _private(config: Any, changes: Mapping[str, object], plain: Callable[[], Any]) -> Callable[[], Any]:
    """dynamic=True or False patches the config around every call, so this one has to be fast."""
    entries = [(config._config[key], value) for key, value in changes.items()]

    def change() -> Callable[[], None]:
        for entry, _ in entries:
            if type(entry) is not _LayeredEntry:  # the first call, or a call after uninstall()
                return plain()
        me, added = threading.get_ident(), []
        for entry, value in entries:
            layer = _Layer(me, value, None, False)
            entry.layers.append(layer)
            added.append((entry.layers, layer))

        def revert() -> None:
            for layers, layer in added:
                layers.remove(layer)

        return revert

    return change


def _writer() -> Callable[[Any, str, object], None]:
    """Torch also saves and restores settings by hand, at call time. Those writes become private layers."""
    change = torch._dynamo.config._make_closure_patcher()  # as held by functions wrapped before install()
    change_code, revert_code = change.__code__, change().__code__
    by_hand = (hop_utils._set_compilation_env, torch._dynamo.utils.disable_cache_limit)  # eager flex, cond
    by_hand_names = {function.__name__ for function in by_hand}

    def write(entry: Any, name: str, value: object) -> None:
        caller = sys._getframe(1)
        if name != "user_override":
            vars(entry)[name] = value
        elif caller.f_code == change_code:
            _push(entry, value, change_code, shared=False)
        elif caller.f_code == revert_code and _pop(entry, change_code):
            pass
        elif caller.f_back is not None and caller.f_back.f_code.co_name in by_hand_names:
            if not _pop(entry, caller.f_back):
                _push(entry, value, caller.f_back, shared=False)
        elif layer := _visible(entry):
            layer.value = value  # as in torch, an assignment inside a patch ends with the patch
        else:
            vars(entry)[name] = value

    return write


def _entry(config: Any, key: str) -> Any:
    entry = config._config[key]
    config._is_dirty = True
    return _entry(*config._get_alias_module_and_name(entry)) if entry.alias else entry


class _Patch(ContextDecorator):
    def __init__(self, config: Any, changes: Mapping[str, object]) -> None:
        self.config, self.changes = config, changes

    def __enter__(self) -> None:
        if "layers" not in vars(_ConfigEntry):  # made under the guard, and entered after uninstall()
            self._plain = self.config.patch(dict(self.changes))
            return self._plain.__enter__()
        for key in self.changes:
            getattr(self.config, key)  # an unknown key fails before anything has changed
        for key, value in self.changes.items():
            _push(_entry(self.config, key), value, self, shared=True)

    def __exit__(self, *exc_info: object) -> None:
        if plain := self.__dict__.pop("_plain", None):
            return plain.__exit__(*exc_info)
        for key in self.changes:
            _pop(_entry(self.config, key), self)
