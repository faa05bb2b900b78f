"""What a value looked like at one moment, and whether a later look shows a change that matters."""

import collections
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import common_constant_types

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


class Missing:
    """Stands for an attribute or an item that is not there."""


class Snapshot(NamedTuple):
    value: Any
    kind: type
    items: list[Any]  # a dict's keys, or another container's items
    properties: object  # of a tensor or a function


def take(value: Any) -> Snapshot:
    """Return a snapshot of `value`, without running any code of the user's."""
    kind, items = type(value), []
    properties: object = None
    if issubclass(kind, CONTAINERS):
        base: Any = next(base for base in (collections.OrderedDict, *CONTAINERS) if issubclass(kind, base))
        items = list(base.__iter__(value))
    elif issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            properties = value.dtype, value.device, value.requires_grad, torch._C._dispatch_keys(value)
    elif kind is FunctionType:
        properties = value.__code__
    return Snapshot(value, kind, items, properties)


def same_presence(old: Snapshot, new: Snapshot) -> bool:
    return (old.value is Missing) == (new.value is Missing)


def same_type(old: Snapshot, new: Snapshot) -> bool:
    return old.kind is new.kind


def same_length(old: Snapshot, new: Snapshot) -> bool:
    return old.kind is new.kind and len(old.items) == len(new.items)


def same_object(old: Snapshot, new: Snapshot) -> bool:
    return old.value is new.value


def same_value(old: Snapshot, new: Snapshot) -> bool:
    """For a guard that compares with ==, whatever the value's type."""
    return same_contents(old, new) and bool(old.items or _equal(old.value, new.value))


def same_contents(old: Snapshot, new: Snapshot) -> bool:
    """Other objects count only by their type, since a property may build a new one at each read."""
    if not same_length(old, new) or old.properties != new.properties:
        return False
    if old.kind in common_constant_types:
        return _equal(old.value, new.value)
    pairs = zip(old.items, new.items, strict=True)
    return all(first is second or same_contents(take(first), take(second)) for first, second in pairs)


def _equal(old: Any, new: Any) -> bool:
    return old is new or bool(old == new) or (old != old and new != new)  # NaN differs from itself


# What each kind of dynamo's guards depends on. Any other kind is taken to depend on a value's contents.
# A guard that brings its facts from the trace, such as that a key is absent, only needs the type here: if
# the facts have changed, it fails when dynamo first tries it.
KINDS = {
    same_type: "TYPE_MATCH NOT_PRESENT_IN_GENERIC_DICT DUPLICATE_INPUT "
    "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS",
    same_length: "SEQUENCE_LENGTH",
    same_object: "ID_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH FUNCTION_MATCH NN_MODULE",
    same_value: "EQUALS_MATCH CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH",
    same_presence: "HASATTR EMPTY_NN_MODULE_HOOKS_DICT",
}
COMPARISONS = {kind: compare for compare, kinds in KINDS.items() for kind in kinds.split()}
