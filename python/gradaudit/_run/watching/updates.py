"""Probes gradients as optimizers receive them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradaudit._run.watching.gradients import Gradients
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import internals


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


class Updates:
    """Follows every optimizer that steps, watched or not, for the parameters that have names."""

    def __init__(
        self, sites: Sites, gradients: Gradients, name_of: Callable[[torch.Tensor], str | None]
    ) -> None:
        self._sites = sites
        self._gradients = gradients
        self._name_of = name_of
        self._hooks: dict[Optimizer, tuple[RemovableHandle, RemovableHandle]] = {}
        self._depths: dict[Optimizer, int] = {}
        self._finder = register_optimizer_step_pre_hook(
            lambda optimizer, _args, _kwargs: self.follow(optimizer)
        )

    @internals.never_compiled
    def follow(self, optimizer: Optimizer) -> None:
        if optimizer not in self._hooks:
            self._depths[optimizer] = 0
            self._hooks[optimizer] = (
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            )

    def refresh(self) -> None:
        """Puts our hooks behind the user's, which may change gradients."""
        for optimizer, (before, _) in self._hooks.items():
            internals.run_hook_last(optimizer, before.id)
            self._depths[optimizer] = 0  # A step that raised never ran its post-hook.

    def optimized(self) -> set[str]:
        parameters = [p for optimizer in self._hooks for p in parameters_of(optimizer)]
        return {name for name in map(self._name_of, parameters) if name is not None}

    def close(self) -> None:
        self._finder.remove()
        for before, after in self._hooks.values():
            before.remove()
            after.remove()

    @internals.never_compiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # The hooks run again when a subclass calls super().step().
        self._depths[optimizer] += 1
        if self._depths[optimizer] > 1 or not self._sites.probing:
            return None
        positional = len(args) > 1 and callable(args[1])
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            self._observe(optimizer)
            return None

        def observed_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            self._observe(optimizer)
            return loss

        if positional:
            return (args[0], observed_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": observed_closure}

    @internals.never_compiled
    def _after_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        self._depths[optimizer] = max(0, self._depths[optimizer] - 1)

    @internals.never_compiled
    def _observe(self, optimizer: Optimizer) -> None:
        # A GradScaler leaves both unscaling and skipping to a fused optimizer's kernel.
        scale = getattr(optimizer, "grad_scale", None)
        skipped = getattr(optimizer, "found_inf", None)
        inverse = scale.double().reciprocal().float() if isinstance(scale, torch.Tensor) else None
        if inverse is None and skipped is None:
            self._sites.observe_together({Kind.FINAL_GRAD: self._gradients_of(optimizer)})
            return
        for name, grad in self._gradients_of(optimizer):
            if not self._sites.selects(name, Kind.FINAL_GRAD):
                continue
            seen = grad if inverse is None else grad.detach() * inverse.reshape(()).to(grad.device)
            unless = skipped.to(grad.device).float() if isinstance(skipped, torch.Tensor) else None
            self._sites.observe(seen, name, Kind.FINAL_GRAD, unless)

    def _gradients_of(self, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
        for parameter in parameters_of(optimizer):
            name, grad = self._name_of(parameter), self._gradients.of(parameter)
            # A partial DTensor is reduced by the update itself.
            is_partial = any(place.is_partial() for place in getattr(grad, "placements", ()))
            if name is not None and grad is not None and not is_partial:
                yield name, grad
