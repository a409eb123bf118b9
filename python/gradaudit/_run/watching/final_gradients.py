"""Probes gradients as optimizers receive them."""

from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer

from gradaudit._run.watching.gradients import Gradients
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch.updates import UpdateListener, parameters_of


class FinalGradients(UpdateListener):
    """Of every optimizer that steps, watched or not, for the parameters that have names."""

    def __init__(
        self, sites: Sites, gradients: Gradients, name_of: Callable[[torch.Tensor], str | None]
    ) -> None:
        self._sites = sites
        self._gradients = gradients
        self._name_of = name_of
        self.optimizers: set[Optimizer] = set()
        self.wants_gradients = sites.probing
        self._is_hidden: Callable[[], bool] = lambda: False

    def show_unless(self, is_hidden: Callable[[], bool]) -> None:
        """For a run without probes, whose graphs must stay the user's."""
        self.wants_gradients, self._is_hidden = True, is_hidden

    def optimized(self) -> set[str]:
        parameters = [p for optimizer in self.optimizers for p in parameters_of(optimizer)]
        return {name for name in map(self._name_of, parameters) if name is not None}

    def without_gradient(self, optimizer: Optimizer) -> set[str]:
        lacking = (p for p in parameters_of(optimizer) if self._gradients.of(p) is None)
        return {name for name in map(self._name_of, lacking) if name is not None}

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self.optimizers.add(optimizer)

    def gradients_ready(self, optimizer: Optimizer) -> None:
        if self._is_hidden():
            return
        # A GradScaler leaves both unscaling and skipping to a fused optimizer's kernel.
        scale = getattr(optimizer, "grad_scale", None)
        skipped = getattr(optimizer, "found_inf", None)
        inverse = scale.double().reciprocal().float() if isinstance(scale, torch.Tensor) else None
        if inverse is None and skipped is None:
            self._sites.observe_together({Kind.FINAL_GRAD: self._gradients_of(optimizer)})
            return
        for name, grad in self._sites.placed(self._gradients_of(optimizer), Kind.FINAL_GRAD):
            if not self._sites.selects(name, Kind.FINAL_GRAD):
                continue
            seen = grad if inverse is None else grad.detach() * inverse.reshape(()).to(grad.device)
            unless = skipped.to(grad.device).float() if isinstance(skipped, torch.Tensor) else None
            self._sites.observe(seen, name, Kind.FINAL_GRAD, unless)

    def _gradients_of(self, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
        for parameter in parameters_of(optimizer):
            name, grad = self._name_of(parameter), self._gradients.of(parameter)
            # A partial DTensor is reduced by the update itself, so only its sum over ranks counts.
            is_partial = any(place.is_partial() for place in getattr(grad, "placements", ()))
            if name is not None and grad is not None and (self._sites.placer or not is_partial):
                yield name, grad
