"""Makes each update of a 16-bit parameter in float32 first, to see how much of it can be kept."""

import copy
import inspect
import math
from typing import Any

import torch
from torch.optim import Optimizer

from gradaudit._derivatives.function import is_plain
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import internals, tree
from gradaudit._torch.settings import syncs_allowed
from gradaudit._torch.updates import UpdateListener


class LostUpdates(UpdateListener):
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._learning: set[str] = set()  # One update that is kept settles a parameter.

    def gradients_ready(self, optimizer: Optimizer) -> None:
        run = self._run
        if not run.steps.is_compared or run.graphs.capturing:
            return
        narrow = [
            (group, parameter)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.element_size() == 2 and parameter.grad is not None
        ]
        step = inspect.unwrap(type(optimizer).step)
        # Another may keep what is lost, or round at random. LBFGS runs the model.
        if not step.__module__.startswith("torch.optim.") or isinstance(
            optimizer, torch.optim.LBFGS
        ):
            if narrow:
                run.answers.other_optimizers |= {type(optimizer).__name__}
            return
        watched = run.watcher.parameters() if narrow else ()
        names = {id(one): name for name, one in watched if name not in self._learning}
        with internals.unobserved(), syncs_allowed(), torch.no_grad():
            measured = [
                (
                    names[id(parameter)],
                    float(group["lr"]),
                    _kept_share(optimizer, step, group, parameter),
                )
                for group, parameter in narrow
                if id(parameter) in names and is_plain(parameter) and is_plain(parameter.grad)
            ]
            for name, rate, on_device in measured:
                if math.isfinite(share := float(on_device)):
                    run.answers.add_update(name, run.steps.upcoming(), share, rate)
                if share >= core.LEAST_KEPT_SHARE:
                    self._learning.add(name)


def _kept_share(
    optimizer: Optimizer, step: Any, group: dict[str, Any], parameter: torch.Tensor
) -> torch.Tensor:
    """NaN if there is no update."""
    assert parameter.grad is not None
    wide = parameter.float()
    wide.grad = parameter.grad.float() / getattr(optimizer, "grad_scale", 1)
    state = optimizer.state.get(parameter, {})
    plain: dict[str, Any] = {
        key: False for key in ("fused", "foreach", "capturable") if key in group
    }
    twin = object.__new__(type(optimizer))
    twin.defaults = optimizer.defaults
    twin.param_groups = [{**group, **plain, "params": [wide]}]
    twin.state = copy.copy(optimizer.state)
    twin.state[wide] = tree.map_tensors(dict(state), lambda part: part.float().clone())
    step(twin)
    meant, kept = wide - parameter, wide.to(parameter.dtype).float() - parameter
    return (meant * kept).sum(dtype=torch.float64) / meant.square().sum(dtype=torch.float64)
