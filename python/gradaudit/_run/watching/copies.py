"""Finds copies of the weights in the loop's variables, such as an average in a plain dict.

Other tensors there may hold a time or unwritten memory, or mean something else in each run.
"""

import inspect
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gradaudit._native.shims import shim
from gradaudit._run.watching.names import Named
from gradaudit._torch import internals, source
from gradaudit._torch.settings import syncs_allowed

_DEEPEST = 4
_SAMPLED = 8  # Elements of a tensor.
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CLOSED = (type, ModuleType, torch.optim.Optimizer)

# The shapes of some weights, and a row with the first elements of each.
_Heads = tuple[list[torch.Size], torch.Tensor]


class Copies:
    """A tensor is a copy if it equals a weight when its name is first seen, and then stays one.
    It may also have been made before the latest update, from the weights as they were then."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()  # A step may end on autograd's.
        callers = traceback.walk_stack(sys._getframe())
        self._outside = {id(frame) for frame, _ in callers if source.is_users_frame(frame)}
        self._is_copy: dict[str, bool] = {}
        self._earlier: list[_Heads] = []

    def find(self, weights: Named, watched: Callable[[], set[int]]) -> Named:
        """`watched` gives the storages that are read anyway."""
        dense = [weight for _, weight in weights if _is_dense(weight)]
        by_shape = defaultdict(list)
        for weight in dense:
            by_shape[weight.shape].append(weight)
        by_shape[flat := torch.Size([sum(weight.numel() for weight in dense)])] += dense[:1]
        walk = _Walk(longest=4 * len(weights) + 64)
        groups = [
            [(n, t) for n, t in walk.tensors(value, variable) if t.shape in by_shape]
            for variable, value in sorted(self._variables().items())
        ]
        taken = watched() if any(groups) else set()
        found: Named = []
        # A loop over a list leaves its last item in a variable of its own.
        for group in sorted(groups, key=len, reverse=True):
            own = [(name, tensor) for name, tensor in group if shim.storage_id(tensor) not in taken]
            if new := [(name, tensor) for name, tensor in own if name not in self._is_copy]:
                self._is_copy |= _judge(new, by_shape, self._earlier)
            copies = [(name, tensor) for name, tensor in own if self._is_copy[name]]
            taken |= {shim.storage_id(tensor) for _, tensor in copies}
            found += copies
        matrices = [weight for weight in dense if weight.dim() > 1] or dense
        self._earlier = _heads_of([(w.shape, w) for w in matrices] + [(flat, w) for w in dense[:1]])
        return found

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread]):
            if id(frame) in self._outside:
                break
            if source.is_users_frame(frame):
                used = frame.f_globals.keys() & frame.f_code.co_names
                variables |= {name: frame.f_globals[name] for name in used}
                variables |= _locals_of(frame)
        return variables


class _Walk:
    def __init__(self, longest: int) -> None:
        """A longer container holds data."""
        self._longest = longest
        self._entered: dict[int, int] = {}  # With the depth that was left.

    def tensors(self, value: Any, name: str, depth: int = _DEEPEST) -> Named:
        if type(value) in _PLAIN:
            return [(name, value)] if _is_dense(value) else []
        if depth <= self._entered.get(id(value), 0):
            return []
        self._entered[id(value)] = depth
        items = self._items(value)
        return [one for key, item in items for one in self.tensors(item, name + key, depth - 1)]

    def _items(self, value: Any) -> list[tuple[str, Any]]:
        """It runs no code of the value's own, which might load something."""
        kind = type(value)
        if issubclass(kind, dict) and dict.__len__(value) <= self._longest:
            keyed = [(key, item) for key, item in dict.items(value) if type(key) in (str, int)]
            return [(f"[{internals.uncompiled_path(str(key))}]", item) for key, item in keyed]
        if kind in (list, tuple) and len(value) <= self._longest:
            return [(f"[{position}]", item) for position, item in enumerate(value)]
        if kind is MethodType:
            return [("", value.__self__)]
        if kind is FunctionType:
            return _closure_of(inspect.unwrap(value, stop=_wraps_no_function))
        is_ours = str(kind.__module__).startswith("gradaudit.")
        if is_ours or issubclass(kind, _CLOSED) or not kind.__dictoffset__:
            return []
        attributes = list(object.__getattribute__(value, "__dict__").items())
        if issubclass(kind, torch.nn.Module):
            attributes = [(key, item) for key, item in attributes if not key.startswith("_")]
        return [(f".{key}", item) for key, item in attributes]


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a function's frame keeps the dict that this fills, and `locals()` gives
    the same one. Left full, it would keep the step's tensors and their graph alive."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and "locals" in frame.f_code.co_names:
        return {}
    given = frame.f_locals
    variables = dict(given)
    if is_function and type(given) is dict:
        given.clear()
    return variables


def _wraps_no_function(function: Any) -> bool:
    return type(function.__wrapped__) is not FunctionType


def _closure_of(function: FunctionType) -> list[tuple[str, Any]]:
    items = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            items.append((f".{name}", cell.cell_contents))
    return items


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.is_floating_point() and internals.has_values(tensor)


def _judge(
    named: Named,
    weights: dict[torch.Size, list[torch.Tensor]],
    earlier: list[_Heads],
) -> dict[str, bool]:
    """Zeros and ones are alike by chance, so they count only beside another copy. A copy of an
    earlier weight vouches for its whole container."""
    with internals.unobserved(), syncs_allowed():
        shapes = {tensor.shape for _, tensor in named}
        now = {(shape, _sample(weight)) for shape in shapes for weight in weights[shape]}
        before = {
            (shape, tuple(head))
            for of_each, heads in earlier
            for shape, head in zip(of_each, heads.bfloat16().tolist(), strict=True)
        }
        samples = {name: (tensor.shape, _sample(tensor)) for name, tensor in named}
    telling = [(_container(name), one) for name, one in samples.items() if len(set(one[1])) > 1]
    of_now = {container for container, sample in telling if sample in now}
    of_before = {container for container, sample in telling if sample in before}
    return {
        name: _container(name) in of_before or (sample in now and _container(name) in of_now)
        for name, sample in samples.items()
    }


def _container(name: str) -> str:
    return name.rpartition("[")[0] if name.endswith("]") else name


def _heads_of(weights: list[tuple[torch.Size, torch.Tensor]]) -> list[_Heads]:
    """With few kernels, since every step pays for it."""
    alike = defaultdict(list)
    with internals.unobserved():
        for shape, weight in weights:
            head = _head(weight)
            alike[head.device, head.dtype, len(head)].append((shape, head))
        return [
            ([s for s, _ in some], torch.stack([h for _, h in some])) for some in alike.values()
        ]


def _head(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor.detach().as_strided([min(tensor.numel(), _SAMPLED)], [1])
    return tensor.detach().reshape(-1)[:_SAMPLED]


def _sample(tensor: torch.Tensor) -> tuple[float, ...]:
    """In bfloat16, since a copy may have another type."""
    return tuple(_head(tensor).bfloat16().tolist())
