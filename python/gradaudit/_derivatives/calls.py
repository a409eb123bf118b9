"""From a call with any arguments to its trials."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch

from gradaudit._derivatives.function import (
    Argument,
    Function,
    Tensors,
    UntriableError,
    autocast_now,
    generators_restored,
)
from gradaudit._derivatives.point import Layouts, Point
from gradaudit._derivatives.trials import Examination
from gradaudit._native import core
from gradaudit._torch import source, tree
from gradaudit._torch.settings import syncs_allowed


def of_call(
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    keep: Callable[[torch.Tensor], torch.Tensor],
) -> Function:
    """Its inputs are the tensors that require a gradient, each on its own. `keep` may copy one."""
    tensors: Tensors = []
    arguments: dict[int, Argument] = {}
    owners: dict[int, torch.Tensor] = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        is_direct = isinstance(key, int) and isinstance(value, torch.Tensor)
        for name, tensor in tree.named_tensors(
            value, key if isinstance(key, str) else f"input {key}"
        ):
            if tensor.requires_grad:
                position = key if is_direct and isinstance(key, int) else None
                arguments[len(tensors)] = Argument(position, source.encodable(name))
            if vars(tensor) and tensor.is_leaf:
                owners[len(tensors)] = tensor
            tensors.append(keep(tensor))

    def filled(values: Iterable[torch.Tensor], template: Any) -> Any:
        remaining = iter(values)
        return tree.map_tensors(template, lambda _: next(remaining), tree.DEEPEST + 2)

    template = filled(tensors, _with_new_generators(args, kwargs))  # It has none of the caller's.

    def calling(values: Tensors) -> Any:
        positional, named = _with_new_generators(*filled(values, template))
        return call(*positional, **named)

    return Function(calling, tensors, arguments, autocast_now(), owners)


def _with_new_generators(args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    def renewed(value: Any) -> Any:
        return value.clone_state() if isinstance(value, torch.Generator) else value

    return tuple(map(renewed, args)), {key: renewed(value) for key, value in kwargs.items()}


def tried(
    made: core.TriedFunction, function: Function, layouts: Layouts | None
) -> core.TriedFunction:
    """For a function of a loop, which may depend on more than its arguments."""
    try:
        return examined(made, function, layouts)
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        made.trouble = source.encodable(f"called again, it raised {type(error).__name__}: {said}")
        return made


def examined(
    made: core.TriedFunction, function: Function, layouts: Layouts | None = None
) -> core.TriedFunction:
    try:
        with generators_restored(), syncs_allowed(), torch.no_grad(), _without_autocast():
            made.derivatives = Examination(Point(function, layouts)).derivatives()
    except UntriableError as error:
        made.trouble = str(error)
    return made


def line_of(functions: Iterable[Any]) -> core.Source | None:
    """The `def` of the first that is neither torch's nor built in."""
    for function in functions:
        if code := getattr(function, "__code__", None):
            lines, first = _lines_of(code)
            offset = next((n for n, line in enumerate(lines) if "def " in line), 0)
            if found := source.user_line([(code.co_filename, first + offset)]):
                return found
    return None


@lru_cache(256)
def _lines_of(code: Any) -> tuple[list[str], int]:
    try:
        return inspect.getsourcelines(code)
    except OSError:
        return [], code.co_firstlineno


@contextmanager
def _without_autocast() -> Iterator[None]:
    """A backward runs outside it, and so does our own arithmetic."""
    with ExitStack() as stack:
        for device in autocast_now():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
