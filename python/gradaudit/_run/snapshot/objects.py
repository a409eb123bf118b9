"""The Python objects that a step can reach, and how each gets its contents back."""

import argparse
import dataclasses
import operator
import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import cache, partial
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from gradaudit._torch import internals, source

Undo = Callable[[], None]

_LONGEST_ENTERED = 100_000  # A longer container holds data.
_LARGEST_ARRAY = 64 << 20
_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_OF_THREADS = (threading.Thread, Executor, queue.Queue, type(threading.Lock()))
_ABSENT = object()


class Reach(NamedTuple):
    """What is known of a step, beyond what its function leads to."""

    changes: tuple[Any, ...] = ()
    leaves_alone: tuple[Any, ...] = ()


class Objects:
    """It enters modules, optimizers, whatever else has a `state_dict`, plain containers, and the
    user's own functions and classes. Iterators and other libraries' objects may be tied to a file
    or a process that has moved on, so they are left alone."""

    def __init__(self, roots: Iterable[Any], reach: Reach, *, with_arrays: bool = True) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._undos: list[Undo] = []
        passed_over = _ATOMS if with_arrays else {*_ATOMS, np.ndarray}
        seen = {id(thing): thing for thing in reach.leaves_alone}
        waiting = deque([*roots, *reach.changes])
        while waiting:
            if type(value := waiting.popleft()) not in passed_over and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._enter(value)

    def restore(self) -> None:
        for undo in self._undos:
            undo()

    def _enter(self, value: Any) -> Iterable[Any]:
        """Returns what it holds."""
        kind: Any = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            self._undos.append(
                partial(_refill_hooks, value, list(map(dict, internals.hooks_of(value))))
            )
            return list(vars(value).values())
        if issubclass(kind, (dict, list, set, deque, tuple)):
            return self._enter_container(value)
        if kind is FunctionType:
            return self._enter_function(value)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is partial:
            return value.func, value.args, value.keywords
        if undo := _undo_of_leaf(value):
            self._undos.append(undo)
            return ()
        if issubclass(kind, type):
            return self._enter_class(value) if _is_users(value.__module__) else ()
        if kind is ModuleType:
            return [vars(value)] if _is_users(value.__name__) else ()
        if issubclass(kind, torch.utils.data.DataLoader):
            return value.generator, getattr(value.sampler, "generator", None)
        return self._enter_object(value) if _is_entered(kind) else ()

    def _enter_container(self, container: Any) -> Iterable[Any]:
        if isinstance(container, dict):
            self._undos.append(partial(_refill_dict, container, dict(dict.items(container))))
            items = [item for key, item in dict.items(container) if not _is_special(key)]
        else:
            items = list(container)
            if not isinstance(container, tuple):
                self._undos.append(partial(_refill, container, items))
        return items if len(items) <= _LONGEST_ENTERED else ()

    def _enter_function(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        if source.is_machinery_file(function.__code__.co_filename):
            return
        yield vars(function)
        yield from function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                self._undos.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
                yield cell.cell_contents
        if source.is_users_file(function.__code__.co_filename):
            names = _names_in(function.__code__) & function.__globals__.keys()
            used = {name: function.__globals__[name] for name in names}
            self._undos.append(partial(function.__globals__.update, used))
            yield from used.values()

    def _enter_class(self, kind: type) -> Iterable[Any]:
        own = _attributes_of(kind)
        self._undos.append(partial(_refill_attributes, kind, own))
        return [*kind.__bases__, *(getattr(one, "__func__", one) for one in own.values())]

    def _enter_object(self, thing: Any) -> Iterable[Any]:
        own = getattr(thing, "__dict__", {})
        if isinstance(thing, torch.nn.Module):
            self.modules.append(thing)
        elif isinstance(thing, Optimizer):
            self.optimizers.append(thing)
        elif any(issubclass(type(part), _OF_THREADS) for part in own.values()):
            # Another thread's work on it must not be taken back.
            return [part for part in own.values() if _has_state(type(part))]
        kind: Any = type(thing)
        held = [own, kind]
        for slot in _slots_of(kind):
            with suppress(AttributeError):  # It has no value yet.
                held.append(slot.__get__(thing))
                self._undos.append(partial(slot.__set__, thing, held[-1]))
        return held


def default_generators() -> list[Any]:
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *gpus, random, np.random]


def state_of(generator: Any) -> bytes:
    """Of one of those."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random:
        return repr(hash(random.getstate()[1])).encode()
    _, keys, position, *_ = generator.get_state()
    return bytes(keys.tobytes() + repr(position).encode())


def _undo_of_leaf(value: Any) -> Undo | None:
    kind = type(value)
    if value is np.random or kind in (torch.Generator, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if value is random or kind is random.Random:
        return partial(value.setstate, value.getstate())
    if kind is np.random.Generator:
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
        return partial(np.copyto, value, value.copy())
    return None


def _is_special(key: Any) -> bool:
    """As a module's `__builtins__` is."""
    return type(key) is str and key.startswith("__")


def _has_state(kind: type) -> bool:
    return hasattr(kind, "state_dict") and not issubclass(kind, torch.utils.data.DataLoader)


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return source.is_users_file(file) if file else module == "__main__"


@cache
def _is_entered(kind: type) -> bool:
    if hasattr(kind, "__next__") or issubclass(kind, (torch.utils.data.Dataset, *_OF_THREADS)):
        return False
    is_plain = issubclass(kind, (SimpleNamespace, argparse.Namespace))
    return (
        _is_users(kind.__module__) or is_plain or dataclasses.is_dataclass(kind) or _has_state(kind)
    )


@cache
def _slots_of(kind: Any) -> list[MemberDescriptorType]:
    members = (
        one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).values()
    )
    return [one for one in members if type(one) is MemberDescriptorType]


def _attributes_of(kind: type) -> dict[str, Any]:
    return {key: one for key, one in vars(kind).items() if key == "__call__" or key[:2] != "__"}


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)


def _refill_dict(container: dict[Any, Any], old: dict[Any, Any]) -> None:
    """Only what has changed, since compiled code may be guarded on the dict's version."""
    for key in [key for key in dict.keys(container) if key not in old]:
        del container[key]
    for key, value in old.items():
        if dict.get(container, key, _ABSENT) is not value:
            container[key] = value


def _refill(container: Any, old: list[Any]) -> None:
    if len(container) != len(old) or not all(map(operator.is_, container, old)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old)


def _refill_attributes(kind: type, old: dict[str, Any]) -> None:
    for key in _attributes_of(kind).keys() - old.keys():
        delattr(kind, key)
    for key, value in old.items():
        if vars(kind).get(key, _ABSENT) is not value:
            setattr(kind, key, value)


def _refill_hooks(tensor: torch.Tensor, old: list[dict[int, Any]]) -> None:
    for hooks, before in zip(internals.hooks_of(tensor), old, strict=True):
        _refill_dict(hooks, before)
