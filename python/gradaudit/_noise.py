"""Jitters the results of a reference run's ops."""

from collections.abc import Callable
from typing import Any

from gradaudit import _tree
from gradaudit._native import core
from gradaudit._ops import Call, OpMode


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
        if step is None:
            return result
        results = _tree.tensors(result)
        outputs = [tensor for tensor, new in zip(results, call.is_new(results), strict=True) if new]
        outputs += [tensor for _, _, tensor in call.writes()]
        if outputs:
            # Counted anew in each step, so that a mirrored run finds the same pattern again.
            self._calls = self._calls + 1 if step == self._step else 0
            self._step = step
            seed = hash((self._jitter.seed, step, self._calls)) % 2**63
            core.jitter(call.name, call.tensors(), outputs, seed, self._jitter.mirrored)
        return result
