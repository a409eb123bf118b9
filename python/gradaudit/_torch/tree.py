"""Finds and replaces the tensors in nested tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType
from typing import Any

import torch

# Deeper than any real argument; it ends the walk of a container that holds itself.
DEEPEST = 8

# Dynamo breaks its graph when asked whether one of these is a dataclass.
_ATOMS = (
    int, float, complex, str, bytes, slice, range, set, frozenset, type, Enum, EllipsisType,
    FunctionType, MethodType, BuiltinFunctionType, partial,
    torch.dtype, torch.device, torch.nn.Module,
)  # fmt: skip


def children(value: Any) -> list[tuple[Any, Any]]:
    """A container's keys and items; nothing for anything else."""
    if value is None or isinstance(value, _ATOMS):
        return []
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    return []


def leaves(value: Any, depth: int = DEEPEST) -> list[Any]:
    """All in `value` that has no items of its own."""
    items = children(value) if depth > 0 else []
    return [leaf for _, item in items for leaf in leaves(item, depth - 1)] if items else [value]


def named_tensors(value: Any, name: str, depth: int = DEEPEST) -> list[tuple[str, torch.Tensor]]:
    """Each tensor in `value`, named like `name[0][logits]`."""
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    found = []
    if depth > 0:
        for position, (key, item) in enumerate(children(value)):
            # Another key's text may hold an address, which differs between runs.
            label = key if isinstance(key, (str, int)) else position
            found += named_tensors(item, f"{name}[{label}]", depth - 1)
    return found


def tensors(value: Any, depth: int = DEEPEST) -> list[torch.Tensor]:
    """As `named_tensors` without the names. It runs for every op of a replay."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    if depth > 0:
        items = value if isinstance(value, (tuple, list)) else [item for _, item in children(value)]
        for item in items:
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif type(item) is not int:
                found += tensors(item, depth - 1)
    return found


def map_tensors(value: Any, convert: Callable[[torch.Tensor], Any], depth: int = DEEPEST) -> Any:
    """`value` with each tensor converted. A container without tensors is not copied."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    old = children(value) if depth > 0 else []
    new = {key: map_tensors(item, convert, depth - 1) for key, item in old}
    if all(new[key] is item for key, item in old):
        return value
    if isinstance(value, tuple):
        items = list(new.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return new
    result = copy.copy(value)
    for key, item in new.items():
        if isinstance(value, (list, Mapping)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result
