"""What `run.capture` hands back."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class CapturedModule(torch.nn.Module):
    """Stands in for a module, wherever a module is needed. Calls go through the backend.

    It shares the module's attributes, so parameters, `state_dict()` and `train()` are the same.
    """

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        vars(self).update(_gradaudit_module=module, _gradaudit_call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gradaudit_call(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_gradaudit_")):  # Asked of an empty instance by copy and pickle.
            raise AttributeError(name)
        return getattr(self._gradaudit_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._gradaudit_module, name, value)

    def train(self, mode: bool = True) -> "CapturedModule":
        self._gradaudit_module.train(mode)
        return self


def original(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `module` stands in for, or itself."""
    inner: torch.nn.Module = vars(module).get("_gradaudit_module", module)
    return inner


def reporting(
    function: Callable[..., Any], call: Callable[..., Any], report: Callable[[Any], None]
) -> Callable[..., Any]:
    """Looks like `function`, runs `call`, and shows each result to `report`."""

    def captured(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        report(result)
        return result

    if isinstance(function, torch.nn.Module):
        return CapturedModule(function, captured)
    return functools.wraps(function)(captured)
