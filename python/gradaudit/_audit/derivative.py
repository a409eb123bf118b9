"""`gradaudit.check_derivative`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch

from gradaudit._derivatives.calls import examined, line_of, of_call
from gradaudit._derivatives.function import Argument, Function
from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._report.report import Report
from gradaudit._runners.setup import read_config
from gradaudit._torch import functions, source, tree


def check_derivative(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Checks that the backward of `function(*args, **kwargs)` is the derivative of its forward.

    It checks the tensors that require a gradient, and a module's parameters. If no argument
    requires one, it checks all that are floating point. The function is only given copies.

    Raises:
        ConfigError: for a wrong use. An exception in the function is passed on as it is.
    """
    return check_with({}, function, args, kwargs)


def check_with(
    settings: Mapping[str, Any], call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Report:
    """Of `settings`, `allow` and `detect` count."""
    read_config(None, settings, config := core.Config())
    if isinstance(call, type) and issubclass(call, torch.autograd.Function):
        call = call.apply
    if not callable(call):
        raise ConfigError(
            f"check_derivative takes a function or a module; got {type(call).__name__}"
        )
    if torch.is_inference_mode_enabled():
        raise ConfigError("check_derivative needs gradients, so call it outside inference_mode")
    is_implied = not any(tensor.requires_grad for tensor in tree.tensors((args, kwargs)))
    if is_implied:
        args, kwargs = tree.map_tensors(
            (args, kwargs), lambda t: t.detach().requires_grad_(t.is_floating_point())
        )
    function = _of_module(call, args, kwargs) if isinstance(call, torch.nn.Module) else None
    function = function or of_call(call, args, kwargs, torch.Tensor.detach)
    with (inner := _Inner()).watching():
        made = examined(_describe(call), function)
    if len(inner.found) == 1 and made.name not in inner.found:
        ((name, custom),) = inner.found.items()
        made.modules, made.source = [source.encodable(name)], line_of(custom.code) or made.source
    if is_implied:  # Nobody said that labels or masks should have a gradient.
        given = [derivative for derivative in made.derivatives if not derivative.is_missing]
        made.derivatives = given or made.derivatives
    device = str(function.tensors[0].device) if function.tensors else "cpu"
    result = core.report_on(config, made, device)
    result.set_subject(made.name, "", str(torch.__version__))
    return Report(result)


class _Inner(functions.FunctionListener):
    """Notes the custom functions within a call."""

    def __init__(self) -> None:
        self.found: dict[str, functions.Custom] = {}

    def watching(self) -> AbstractContextManager[None]:
        return functions.Functions([self]).watching()

    def forward_ended(self, custom: functions.Custom, ctx: Any, result: Any) -> None:
        if not (custom.is_torchs_own or custom.is_compiled):
            self.found[custom.name] = custom


def _of_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    state = dict(chain(module.named_parameters(), module.named_buffers()))

    def call(*values: Any, **named: Any) -> Any:
        return torch.func.functional_call(module, values[-1], values[:-1], named)

    function = of_call(call, (*args, state), kwargs, torch.Tensor.detach)
    prefix = f"input {len(args)}["
    for index, (position, name) in function.arguments.items():
        if name.startswith(prefix):
            function.arguments[index] = Argument(position, name[len(prefix) : -1])
    return function


def _describe(call: Any) -> core.TriedFunction:
    while isinstance(call, partial):
        call = call.func
    custom = functions.custom_of(call)
    made = core.TriedFunction()
    made.name = source.encodable(
        custom.name if custom else getattr(call, "__name__", type(call).__name__)
    )
    made.source = line_of(custom.code if custom else [getattr(call, "forward", call)])
    made.must_take_any_strides = True
    return made
