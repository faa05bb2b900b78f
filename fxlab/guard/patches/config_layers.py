"""Overlapping config patches each keep their own value, and none is left behind.

Torch: up to 2.11, config.patch() saves a setting, writes it, and later writes the saved value back.
Fails: A patches, B patches, A ends, B ends. B has now restored A's value, for good.
Change: a patch is a layer that its thread adds and removes. A thread reads its own top layer, or else
    the newest shared one, so workers still see a patch that their parent made.
Assumes: torch saves and restores settings by hand only in closure patchers and in the functions of BY_HAND.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _config_module
from torch.utils._config_module import ConfigModule, ContextDecorator, _ConfigEntry

from ..editing.edits import Edits
from ..editing.errors import NotNeeded

# Eager cond and flex attention change these settings on every call, and then put them back.
BY_HAND = {
    ("torch._higher_order_ops.utils", "_set_compilation_env"): (
        "allow_empty_graphs",
        "capture_scalar_outputs",
    ),
    ("torch._dynamo.utils", "disable_cache_limit"): ("recompile_limit", "accumulated_recompile_limit"),
}
CHANGE = "ConfigModule._make_closure_patcher.<locals>.change"
REVERT = f"{CHANGE}.<locals>.revert"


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
        if isinstance(patch, Patch):
            return patch
        config = inspect.getclosurevars(type(patch).__enter__).nonlocals.get("config")
        return Patch(config, patch.changes) if isinstance(config, ConfigModule) else patch

    edits.on_undo(_flatten)
    edits.described.append("changes a config entry's class to _LayeredEntry when it is first patched")
    edits.set(_ConfigEntry, "layers", ())
    edits.set(_ConfigEntry, "__setattr__", _write)
    edits.set(ContextDecorator, "_recreate_cm", recreate)
    layered = {"ConfigPatch()": "_guard.config_layers.Patch(config, changes)"}
    edits.rewrite(_config_module, "ConfigModule.patch", layered)
    private = {"return change": "return _guard.config_layers.private(self, changes, change)"}
    edits.rewrite(_config_module, "ConfigModule._make_closure_patcher", private)
    for (module, function), names in BY_HAND.items():
        edits.rewrite(module, function, f"with _guard.config_layers.own_values{names}: ...")


def own_values(*names: str) -> "Patch":
    """Return a block in which assignments to these settings of dynamo's reach no other thread."""
    config = torch._dynamo.config
    return Patch(config, {name: getattr(config, name) for name in names}, is_shared=False)


def _flatten() -> None:
    for entry in _layered:
        object.__setattr__(entry, "__class__", _ConfigEntry)
        vars(entry).pop("layers", None)
    _layered.clear()


def _visible(entry: Any) -> _Layer | None:
    me, inherited = threading.get_ident(), None
    for layer in entry.layers[::-1]:
        if layer.thread == me:
            return layer
        if layer.shared and inherited is None:
            inherited = layer
    return inherited


def _push(entry: Any, value: object, writer: object, shared: bool) -> None:
    vars(entry).setdefault("layers", []).append(_Layer(threading.get_ident(), value, writer, shared))
    if type(entry) is not _LayeredEntry:
        object.__setattr__(entry, "__class__", _LayeredEntry)
        _layered.append(entry)


def _pop(entry: Any, writer: object) -> bool:
    """Remove the writer's newest layer; this thread's, unless the patch was entered on another."""
    me = threading.get_ident()
    layers = [layer for layer in getattr(entry, "layers", ())[::-1] if layer.writer is writer]
    if layers:
        entry.layers.remove(next((layer for layer in layers if layer.thread == me), layers[0]))
    return bool(layers)


def private(config: Any, changes: Mapping[str, object], plain: Callable[[], Any]) -> Callable[[], Any]:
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


def _write(entry: Any, name: str, value: object) -> None:
    """A function that was wrapped before install() holds torch's own closure patcher, and so writes by hand.

    This looks at the caller's name, because no hook could replace it: nothing leads to those closures.
    """
    caller = sys._getframe(1).f_code.co_qualname
    if name != "user_override":
        vars(entry)[name] = value
    elif caller == CHANGE:
        _push(entry, value, CHANGE, shared=False)
    elif caller == REVERT and _pop(entry, CHANGE):
        pass
    elif layer := _visible(entry):
        layer.value = value  # as in torch, an assignment inside a patch ends with the patch
    else:
        vars(entry)[name] = value


def _entry(config: Any, key: str) -> Any:
    entry = config._config[key]
    config._is_dirty = True
    return _entry(*config._get_alias_module_and_name(entry)) if entry.alias else entry


class Patch(ContextDecorator):
    def __init__(self, config: Any, changes: Mapping[str, object], is_shared: bool = True) -> None:
        self.config = config
        self.changes = changes
        self.is_shared = is_shared
        self.entered_keys: set[str] = set()  # the caller may change its dict inside the block

    def __deepcopy__(self, memo: object) -> "Patch":
        return self  # a config module cannot be copied, and a patch can be entered any number of times

    def __enter__(self) -> None:
        if "layers" not in vars(_ConfigEntry):  # made under the guard, and entered after uninstall()
            self._plain = self.config.patch(dict(self.changes))
            return self._plain.__enter__()
        for key in self.changes:
            getattr(self.config, key)  # an unknown key fails before anything has changed
        self.entered_keys.update(self.changes)
        for key, value in self.changes.items():
            _push(_entry(self.config, key), value, self, self.is_shared)

    def __exit__(self, *exc_info: object) -> None:
        if plain := self.__dict__.pop("_plain", None):
            return plain.__exit__(*exc_info)
        for key in self.entered_keys.copy():
            _pop(_entry(self.config, key), self)
