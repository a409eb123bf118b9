"""The runner of a script, within the script's process."""

import sys
from contextlib import AbstractContextManager, nullcontext

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._runners.local import LocalRunner
from gradaudit._runners.scripts.batches import Batches
from gradaudit._runners.scripts.entropy import without_entropy
from gradaudit._runners.scripts.observer import Observer
from gradaudit._runners.scripts.own_ranks import without_own_ranks
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.stopping import Stopper
from gradaudit._runners.setup import Setup
from gradaudit._torch import internals


class ScriptRunner(LocalRunner):
    """It does not seed again at step 0, so that a script's own seed stands."""

    is_script = True

    def __init__(self, setup: Setup, script: Script, writer: core.RunWriter | None = None) -> None:
        """With a `writer`, each step goes there as it ends, and so does any failure."""
        super().__init__(setup)
        self._script = script
        self._writer = writer
        self._shares_batches = False

    def answer(self, plan: core.RunPlan) -> core.Trace:
        self._shares_batches = plan.shares_batches
        trace = super().answer(plan)
        if self._writer:
            self._writer.finish(trace)
        return trace

    def around_run(self, run: OpenRun) -> AbstractContextManager[None]:
        """A recording has the script's own numbers."""
        return nullcontext() if self._writer else super().around_run(run)

    def drive(self, run: OpenRun) -> None:
        if self._writer:
            run.step_listeners.append(_Writing(run, self._writer))
        stopper = Stopper()
        batches = Batches(run, self.setup.scratch, is_shared=self._shares_batches)
        with (
            nullcontext() if self._writer else batches.watching(),
            without_entropy(run, self.setup.config.seed),
            without_own_ranks(is_reference=run.is_reference),
            Observer(run, stopper).watching() as observer,
        ):
            with stopper.around(sys._getframe()):
                self._script.run()
            observer.finish()

    def passes_on_errors(self, run: OpenRun) -> bool:
        is_plain = run.graphs.count == 0 and not internals.has_run_dynamo()
        return self._writer is None and (run.is_reference or is_plain)


class _Writing(StepListener):
    def __init__(self, run: OpenRun, writer: core.RunWriter) -> None:
        self._run = run
        self._writer = writer

    def step_recorded(self) -> None:
        self._run.write(self._writer)
