"""Probes or scales the tensors that backwards start from."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._run.watching.sites import Kind
from gradaudit._torch import internals, tree
from gradaudit._torch.patching import patched


def with_losses_probed(run: OpenRun) -> AbstractContextManager[None]:
    def probe(loss: torch.Tensor) -> torch.Tensor:
        run.sites.observe(loss, core.LOSS, Kind.VALUE)
        return loss

    return _changing_losses(probe)


def with_losses_scaled(factor: float) -> AbstractContextManager[None]:
    def scale(loss: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            return loss * factor

    return _changing_losses(scale)


def _changing_losses(
    change: Callable[[torch.Tensor], torch.Tensor],
) -> AbstractContextManager[None]:
    backward = torch.autograd.backward

    @internals.never_compiled
    def changed(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        # One that is given a gradient, or runs within another, only goes on with an earlier one.
        if grad_tensors is None and not internals.is_in_backward():
            tensors = tree.map_tensors(tensors, change)
        backward(tensors, grad_tensors, *args, **kwargs)

    return patched(torch.autograd, "backward", changed)
