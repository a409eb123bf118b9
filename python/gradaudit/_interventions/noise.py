"""Jitters the results of a reference run's ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import internals
from gradaudit._torch.ops import Call, OpMode
from gradaudit._torch.updates import UpdateListener

_FLOAT32_ULP_BELOW_ONE = 2.0**-24


@contextmanager
def jittered(run: OpenRun, jitter: core.Jitter) -> Iterator[None]:
    steps = run.steps
    run.updates.listeners.append(_Hyperparameters(jitter, steps.upcoming))
    with _Results(jitter, lambda: steps.current):
        yield


class _Results(OpMode):
    skips_views = True

    def __init__(self, jitter: core.Jitter, current_step: Callable[[], int | None]) -> None:
        super().__init__()
        self._jitter = jitter
        self._current_step = current_step
        self._step: int | None = None
        self._calls = 0

    def handle(self, call: Call) -> Any:
        result = call.run()
        step = self._current_step()
        if step is None or step < self._jitter.first_step:
            return result
        if internals.is_collective(call.namespace):  # Its result may be in flight.
            return result
        if outputs := call.outputs(result):
            # Counted anew in each step, so that a mirrored run finds the same pattern again.
            self._calls = self._calls + 1 if step == self._step else 0
            self._step = step
            seed = hash((self._jitter.seed, step, self._calls)) % 2**63
            shim.jitter(call, outputs, seed, self._jitter.mirrored, self._jitter.least_eps)
        return result


class _Hyperparameters(UpdateListener):
    """Fused and capturable optimizers hold a decay such as 0.999 in float32. That moves 1 - 0.999,
    and with it the moment and the size of the update, by some hundred ulps."""

    def __init__(self, jitter: core.Jitter, upcoming_step: Callable[[], int]) -> None:
        self._jitter = jitter
        self._upcoming_step = upcoming_step
        # For each optimizer: a group, a key, its own value, and ours.
        self._changes: dict[Optimizer, list[tuple[dict[str, Any], str, Any, Any]]] = {}

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self.update_ended(optimizer, is_nested=is_nested)  # Its last one may have raised.
        if self._upcoming_step() < self._jitter.first_step:
            return
        shift = _FLOAT32_ULP_BELOW_ONE * (-1 if self._jitter.mirrored else 1)
        changes = self._changes[optimizer] = []
        for group in filter(_has_float32_decays, optimizer.param_groups):
            shifted = {
                "lr": group["lr"] * (1 + shift / (1 - float(max(group["betas"])))),
                "betas": tuple(beta * (1 + shift) for beta in group["betas"]),
            }
            changes += [(group, key, group[key], value) for key, value in shifted.items()]
            group.update(shifted)

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        for group, key, own, ours in self._changes.pop(optimizer, []):
            if group[key] is ours:
                group[key] = own


def _has_float32_decays(group: dict[str, Any]) -> bool:
    in_doubles = all(parameter.dtype == torch.float64 for parameter in group["params"])
    return bool(group.get("betas")) and group.get("lr") is not None and not in_doubles
