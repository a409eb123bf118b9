"""The one set of optimizer hooks. It sees every optimizer that steps, whoever made it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from gradaudit._torch import internals


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """ZeRO's third stage fills the groups only for an update. Its state tells what they held."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return iter(held or [key for key in optimizer.state if isinstance(key, torch.Tensor)])


class UpdateListener:
    """It hears of each `step()` once, though torch runs the hooks again when a subclass calls
    `super().step()`. An update is nested if another optimizer's `step()` makes it."""

    wants_gradients = False

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        pass

    def gradients_ready(self, optimizer: Optimizer) -> None:
        """After the optimizer's own pre-hooks, or after each call of its closure."""

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        """Not if the update raised."""


class Updates:
    """It keeps no count of the updates in progress, since one that raises runs no post-hook. It
    reads them off the stack."""

    def __init__(self) -> None:
        self.listeners: list[UpdateListener] = []
        self._last_hooks: dict[Optimizer, RemovableHandle] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._forget)
            stack.enter_context(register_optimizer_step_pre_hook(self._begin))
            stack.enter_context(register_optimizer_step_post_hook(self._end))
            yield

    def _forget(self) -> None:
        while self._last_hooks:
            self._last_hooks.popitem()[1].remove()
        self.listeners.clear()

    @internals.never_compiled
    def _begin(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        outer = internals.stepping_optimizers()[1:]
        if _is_among(optimizer, outer):
            return
        for listener in self.listeners:
            listener.update_begins(optimizer, is_nested=bool(outer))
        # Global hooks run first, and the optimizer's own may yet change its gradients.
        if optimizer not in self._last_hooks:
            self._last_hooks[optimizer] = optimizer.register_step_pre_hook(self._after_own_hooks)
        internals.run_hook_last(optimizer, self._last_hooks[optimizer].id)

    @internals.never_compiled
    def _after_own_hooks(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        is_wanted = any(listener.wants_gradients for listener in self.listeners)
        if not is_wanted or _is_among(optimizer, internals.stepping_optimizers()[1:]):
            return None
        positional = len(args) > 1 and callable(args[1])
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            self._show_gradients(optimizer)
            return None

        def observed_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            self._show_gradients(optimizer)
            return loss

        if positional:
            return (args[0], observed_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": observed_closure}

    @internals.never_compiled
    def _show_gradients(self, optimizer: Optimizer) -> None:
        for listener in self.listeners:
            listener.gradients_ready(optimizer)

    @internals.never_compiled
    def _end(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        outer = internals.stepping_optimizers()[1:]
        if not _is_among(optimizer, outer):
            for listener in self.listeners:
                listener.update_ended(optimizer, is_nested=bool(outer))


def _is_among(optimizer: Optimizer, others: list[Optimizer]) -> bool:
    return any(optimizer is other for other in others)
