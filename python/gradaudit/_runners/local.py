"""Runs a loop in this process, and owns all that is set around it: seeds, determinism, and the
compiler's reset."""

import gc
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch

from gradaudit._errors import ConfigError, StopLoop
from gradaudit._interventions import intervening
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._runners import process_wide
from gradaudit._runners.failures import describe_failure
from gradaudit._runners.setup import Setup
from gradaudit._torch import compiler, internals


class LocalRunner(ABC):
    is_script = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def drive(self, run: OpenRun) -> None:
        """Runs the loop to its end."""

    @abstractmethod
    def passes_on_errors(self, run: OpenRun) -> bool:
        """For a loop that ran as written: whether its error is the user's own, and no failure that
        a capture could be to blame for."""

    def around_run(self, run: OpenRun) -> AbstractContextManager[None]:
        return process_wide.lazy_modules_apart(run, self.setup.config.seed)

    def answer(self, plan: core.RunPlan) -> core.Trace:
        setup = self.setup
        run = OpenRun(setup.config, plan, setup.device, setup.backend, setup.scratch, setup.anchors)
        run.facts.rank, run.facts.is_script = setup.rank, self.is_script
        try:
            with internals.dispatch_keys_restored():
                self._attempt(run, plan)
                if run.facts.failure:
                    gc.collect()  # Guards that the error left open put back old keys as they die.
        finally:
            trace = run.close()
        return trace

    def _attempt(self, run: OpenRun, plan: core.RunPlan) -> None:
        try:
            with (
                process_wide.for_one_run(self.setup, run),
                self.around_run(run),
                nullcontext() if run.is_inquiring else compiler.drawing_as_eager(),
                compiler.settings_for_audit(probed=not run.is_bare),
                intervening(run, plan),
                run.watching(),
            ):
                self.drive(run)
        except StopLoop:
            run.facts.stopped = True
        except ConfigError:
            raise
        except Exception as error:
            if tool := compiler.missing_tool(error):  # No fault of the loop's.
                raise ConfigError(
                    f"torch.compile needs {tool}, which this machine lacks. A loop that does not "
                    "compile by itself can be audited with --check gradients or another --backend"
                ) from None
            # An audit can do without local judging.
            is_ours = plan.anchoring is not None or plan.following is not None
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)) and not is_ours:
                raise
            if plan.is_as_written and self.passes_on_errors(run):
                raise
            step = run.steps.abandoned if run.steps.current is None else run.steps.current
            run.facts.failure = describe_failure(error, step, run.graphs.end_error)
        finally:
            run.graphs.end_error = None  # Its traceback holds the loop's tensors.
