"""The runner of a loop that is a function of `run`."""

import gc
from collections.abc import Callable

import torch

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._run.run import Run
from gradaudit._run.steps import StepListener
from gradaudit._runners import process_wide
from gradaudit._runners.local import LocalRunner
from gradaudit._runners.setup import Setup
from gradaudit._torch.graphs import Graphs

# Device memory that a run may leave behind. cuBLAS keeps some for each new stream, and a collection
# takes longer than several steps.
_WORTH_COLLECTING = 128 << 20
_WORTH_RELEASING = 0.25  # Of the device's memory.


class FunctionRunner(LocalRunner, StepListener):
    def __init__(
        self, setup: Setup, loop: Callable[[Run], object], on_open: Callable[[OpenRun], None]
    ) -> None:
        """`on_open` may add listeners to a run, before its loop starts."""
        super().__init__(setup)
        self._loop = loop
        self._on_open = on_open
        self._graphs = Graphs()  # Of the latest run.

    def answer(self, plan: core.RunPlan) -> core.Trace:
        if plan.anchoring:
            self._make_room()
        allocated = self._allocated()
        try:
            return super().answer(plan)
        finally:
            if torch.cuda.is_initialized():
                # A graph that is collected during a later capture would end it.
                if self._graphs.any_is_alive or self._allocated() > allocated + _WORTH_COLLECTING:
                    gc.collect()
                core.free_retired()

    def drive(self, run: OpenRun) -> None:
        self._graphs = run.graphs
        self._on_open(run)
        run.step_listeners.append(self)
        self._loop(Run(run))
        run.facts.open_step = run.steps.unfinished()

    def step_begins(self, step: int) -> None:
        if step == 0:  # What a warm-up drew must not count.
            process_wide.seed(self.setup.config.seed)

    def passes_on_errors(self, run: OpenRun) -> bool:
        return run.is_reference or (run.facts.backend == "eager" and run.graphs.count == 0)

    def _make_room(self) -> None:
        """Anchors lie outside torch's allocator, which keeps all that an earlier run has taken."""
        if self._uses_gpu():
            total = torch.cuda.get_device_properties(self.setup.device).total_memory
            if torch.cuda.memory_reserved(self.setup.device) > _WORTH_RELEASING * total:
                torch.cuda.empty_cache()

    def _uses_gpu(self) -> bool:
        return self.setup.device.type == "cuda" and torch.cuda.is_initialized()

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.setup.device) if self._uses_gpu() else 0
