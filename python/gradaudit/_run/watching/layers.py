"""Notes what sets micro-batches apart from a whole batch, as the watched modules are called."""

import pickle
import random

import numpy as np
import torch

from gradaudit._native.shims import shim
from gradaudit._run.steps import Steps
from gradaudit._torch import internals
from gradaudit._torch.graphs import Graphs

# Reading the generators takes longer than a small layer, and a recording may be long.
_STEPS_WITH_MARKS = 4


class Layers:
    def __init__(self, steps: Steps, graphs: Graphs) -> None:
        self._steps = steps
        self._graphs = graphs
        self._marks: dict[int | None, int] = {}  # At the first call of each step.
        self.modules: dict[str, torch.nn.Module] = {}
        self.batch_norms: set[str] = set()
        self.dropout_rates: set[float] = set()
        self.draws = False

    @internals.never_compiled
    def note_call(self, name: str, *, is_traced: bool) -> None:
        """At the start and the end of a forward. Code that is traced or captured runs later."""
        runs_later = is_traced or self._graphs.capturing
        if not (runs_later or self._steps.is_compared):
            return
        module = self.modules[name]
        if internals.uses_batch_statistics(module):
            self.batch_norms.add(name)
        elif rate := internals.dropout_rate(module):
            self.dropout_rates.add(rate)
        step = self._steps.current
        is_due = step in self._marks or len(self._marks) < _STEPS_WITH_MARKS
        if is_due and not (runs_later or self.draws):
            mark = _mark_of_generators()
            self.draws = self._marks.setdefault(step, mark) != mark


def _mark_of_generators() -> int:
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))
    return hash((shim.generator_mark(gpu), random.getstate(), of_numpy))
