"""Jitters the results of a reference run's ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradaudit._native import core
from gradaudit._torch import internals
from gradaudit._torch.ops import Call, OpMode

_FLOAT32_ULP_BELOW_ONE = 2.0**-24


class Jittering(OpMode):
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
            core.jitter(call, outputs, seed, self._jitter.mirrored)
        return result


@contextmanager
def jittered_hyperparameters(
    jitter: core.Jitter, upcoming_step: Callable[[], int]
) -> Iterator[None]:
    """Fused and capturable optimizers hold a decay such as 0.999 in float32. That moves 1 - 0.999,
    and with it the moment and the size of the update, by some hundred ulps."""
    shift = _FLOAT32_ULP_BELOW_ONE * (-1 if jitter.mirrored else 1)
    originals: list[list[tuple[dict[str, Any], dict[str, Any]]]] = []

    def before(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        is_due = upcoming_step() >= jitter.first_step
        groups = list(filter(_has_float32_decays, optimizer.param_groups)) if is_due else []
        originals.append(
            [(group, {key: group[key] for key in ("betas", "lr")}) for group in groups]
        )
        for group in groups:
            group["lr"] = group["lr"] * (1 + shift / (1 - float(max(group["betas"]))))
            group["betas"] = tuple(beta * (1 + shift) for beta in group["betas"])

    def after(_optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        for group, values in originals.pop():
            group.update(values)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def _has_float32_decays(group: dict[str, Any]) -> bool:
    in_doubles = all(parameter.dtype == torch.float64 for parameter in group["params"])
    return bool(group.get("betas")) and group.get("lr") is not None and not in_doubles
