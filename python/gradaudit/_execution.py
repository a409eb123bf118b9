"""Runs the user's loop once, and returns its trace."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from gradaudit import _captured, _globals
from gradaudit._backends import BACKENDS
from gradaudit._errors import ConfigError, StopLoop
from gradaudit._failures import describe_failure
from gradaudit._graphs import Graphs
from gradaudit._native import core
from gradaudit._run import Run
from gradaudit._setup import Setup
from gradaudit._watching.sites import Kind, Sites
from gradaudit._watching.watcher import Watcher

# Told the purpose of the run, and the step that begins (None before the first).
Progress = Callable[[str, int | None], None]


def execute(setup: Setup, plan: core.RunPlan, progress: Progress) -> core.Trace:
    progress(plan.purpose, None)
    try:
        return Execution(setup, plan, progress).run()
    finally:
        if torch.cuda.is_initialized():
            gc.collect()  # A graph that is collected during a later capture would end it.
            core.free_retired()


class Execution:
    def __init__(self, setup: Setup, plan: core.RunPlan, progress: Progress) -> None:
        self.device = setup.device
        self.is_reference = plan.role == core.Role.REFERENCE
        self._setup = setup
        self._config = setup.config
        self._plan = plan
        self._progress = progress
        self._is_bare = plan.role == core.Role.BARE
        self._tracer = core.Tracer(setup.config, plan)
        self._sites = Sites(self._tracer, bare=self._is_bare)
        self._watcher = Watcher(self._sites)
        self._graphs = Graphs(before_capture=lambda: self._watcher.refresh(with_unnamed=True))
        backend = BACKENDS["eager" if self.is_reference else setup.backend]
        self._backend = backend(setup.config, setup.device, self._graphs)
        self._facts = core.Facts()
        self._result_names: set[str] = set()
        self._probed_names: set[str] = set()
        self._steps_begun = 0
        self._step: int | None = None
        self._abandoned_step: int | None = None
        self._ended = False

    def run(self) -> core.Trace:
        try:
            self._run_loop()
        finally:
            self._ended = True
            self._watcher.close()
            self._sites.close()
            trace = self._tracer.close(self._gather_facts())
        return trace

    def watch(self, things: list[tuple[str, Any]]) -> None:
        self._require_running()
        for keyword, thing in things:
            self._watcher.watch(thing, keyword)
        self._watcher.refresh(with_unnamed=False)
        self._facts.watched_late |= bool(self._graphs.replays)

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._require_running()
        call = self._backend.capture(function)
        if isinstance(function, torch.nn.Module):
            module = function

            def report(result: Any) -> None:
                # With probes, the module's own forward has shown it.
                name = self._watcher.name_of_module(module)
                if self._is_bare and name is not None:
                    self._observe_result(result, name)

            return module if self.is_reference else _captured.reporting(module, call, report)

        name = getattr(function, "__name__", type(function).__name__)
        if name in self._result_names:
            name += f"#{len(self._result_names) + 1}"
        self._result_names.add(name)
        return _captured.reporting(function, call, lambda out: self._observe_result(out, name))

    def probe(self, tensor: torch.Tensor, name: str) -> None:
        self._probed_names.add(name)
        if self._sites.probing:
            self._sites.observe_with_grad(tensor, name)
            if tensor.requires_grad and tensor.is_leaf:
                self._sites.hook_leaf(tensor, name, Kind.GRAD)

    def begin_step(self) -> None:
        self._require_running()
        if self._step is not None:
            raise ConfigError(f"step {self._step} has not ended, and steps cannot be nested")
        if self._graphs.capturing:
            raise ConfigError("run.step() belongs around the call of a captured function")
        if self._is_past_end(self._steps_begun):
            raise StopLoop
        step = self._step = self._steps_begun
        self._steps_begun += 1
        self._abandoned_step = None
        self._progress(self._plan.purpose, step)
        if step == 0:
            _globals.seed(self._config.seed)
        self._watcher.refresh(with_unnamed=True)
        _wait_for_gpu()
        self._graphs.counting = step >= self._config.first_step
        self._tracer.begin_step(step if self._graphs.counting else None)
        if step == self._config.first_step:
            self._watcher.observe_state()
            self._tracer.end_start()

    def end_step(self) -> None:
        self._require_running()
        step = self._step
        if step is None:
            raise ConfigError("run.end_step() was called outside a step")
        if self._graphs.counting:
            _wait_for_gpu()
            self._watcher.observe_surviving_grads()
            self._watcher.observe_state()
            self._tracer.end_step()
        self._step, self._graphs.counting = None, False
        if self._is_past_end(step + 1):
            raise StopLoop

    def abandon_step(self) -> None:
        self._abandoned_step, self._step, self._graphs.counting = self._step, None, False

    def _run_loop(self) -> None:
        try:
            with ExitStack() as stack:
                stack.enter_context(_globals.for_one_run(self._setup))
                stack.enter_context(self._graphs.watching_cuda())
                loop = self._setup.reference if self.is_reference else self._setup.train
                loop(Run(self))
        except StopLoop:
            pass
        except (ConfigError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self.is_reference or (self._setup.backend == "eager" and not self._graphs.replays):
                raise
            step = self._abandoned_step if self._step is None else self._step
            self._facts.failure = describe_failure(error, step, self._graphs.end_error)
        finally:
            self._graphs.end_error = None  # Its traceback holds the loop's tensors.

    def _gather_facts(self) -> core.Facts:
        facts = self._facts
        facts.backend = self._setup.backend
        facts.device = str(self.device)
        facts.watched = bool(self._probed_names) or not self._watcher.is_empty
        facts.names = self._watcher.names | self._probed_names
        facts.results = self._result_names - facts.names
        facts.optimized = self._watcher.optimized()
        facts.replays = self._graphs.replays
        facts.limits = self._backend.limits()
        return facts

    def _observe_result(self, result: Any, name: str) -> None:
        if not (self._is_bare and self._graphs.capturing):
            self._sites.observe_all(result, name, Kind.VALUE)

    def _is_past_end(self, step: int) -> bool:
        end, last = self._config.end_step, self._plan.last_step
        return (end is not None and step >= end) or (last is not None and step > last)

    def _require_running(self) -> None:
        if self._ended:
            raise ConfigError("this run has ended; use the `run` that the loop was called with")


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
