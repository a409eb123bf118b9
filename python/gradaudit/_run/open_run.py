"""Runs the user's loop once, and returns its trace."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from gradaudit._backends import BACKENDS, Backend, captured
from gradaudit._backends.compile import CompileBackend
from gradaudit._errors import ConfigError, StopLoop
from gradaudit._interventions.capture_path import CapturePathBackend
from gradaudit._interventions.dropout import without_dropout
from gradaudit._interventions.noise import Jittering, jittered_hyperparameters
from gradaudit._interventions.stages import Staging
from gradaudit._native import core
from gradaudit._run.replicas import Replicas
from gradaudit._run.run import Run
from gradaudit._run.steps import Steps
from gradaudit._run.taping.recorder import TapeRecorder
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._run.watching.watcher import Watcher
from gradaudit._runners import process_wide
from gradaudit._runners.failures import describe_failure
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts.observer import Observer
from gradaudit._runners.scripts.process import run_in_process
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.setup import Loop, Setup
from gradaudit._torch import compiler, internals
from gradaudit._torch.graphs import GraphListener, Graphs

# Told the purpose of the run, and the step that begins (None before the first).
Progress = Callable[[str, int | None], None]

# Device memory that a run may leave behind. cuBLAS keeps some for each new stream, and a collection
# takes longer than several steps.
_WORTH_COLLECTING = 128 << 20


def execute(
    setup: Setup,
    plan: core.RunPlan,
    progress: Progress,
    listener: GraphListener | None = None,
    exchange: Exchange | None = None,
) -> core.Trace:
    progress(plan.purpose, None)
    if isinstance(script := _loop_of(setup, plan), Script):
        return run_in_process(setup, script, plan, exchange)
    allocated = _allocated(setup.device)
    execution = Execution(setup, plan, progress, listener)
    graphs = execution.graphs
    try:
        return execution.run()
    finally:
        del execution
        if torch.cuda.is_initialized():
            # A graph that is collected during a later capture would end it.
            if graphs.any_is_alive or _allocated(setup.device) > allocated + _WORTH_COLLECTING:
                gc.collect()
            core.free_retired()


def _allocated(device: torch.device) -> int:
    return (
        torch.cuda.memory_allocated(device)
        if device.type == "cuda" and torch.cuda.is_initialized()
        else 0
    )


def _loop_of(setup: Setup, plan: core.RunPlan) -> Loop:
    return setup.reference if plan.role == core.Role.REFERENCE else setup.train


class Execution(GraphListener):
    def __init__(
        self,
        setup: Setup,
        plan: core.RunPlan,
        progress: Progress = lambda _purpose, _step: None,
        listener: GraphListener | None = None,
        writer: core.RunWriter | None = None,
    ) -> None:
        """With a `writer`, each step goes there as it ends, and so does any failure."""
        self.device = setup.device
        self.is_reference = plan.role == core.Role.REFERENCE
        self._setup = setup
        self._plan = plan
        self._progress = progress
        self._writer = writer
        self._loop = _loop_of(setup, plan)
        self._is_script = isinstance(self._loop, Script)
        self._replicas = Replicas()
        self._is_bare = plan.role == core.Role.BARE
        self._steps = Steps(setup.config, plan)
        self.graphs = Graphs()
        self.backend = self._backend_type()(setup.config, setup.device, self.graphs)
        self._staging = Staging(plan.stage)
        self._facts = core.Facts()
        self._result_names: set[str] = set()
        self._has_captured = False
        self._dropouts_left_out: list[float] = []
        self._ended = False

        self._tracer = core.Tracer(setup.config, plan)
        self.sites = Sites(self._tracer, bare=self._is_bare)
        self._watcher = Watcher(self.sites, setup.config)
        self._tape = None
        if plan.tape_captures:
            self._tape = TapeRecorder(plan, self.device, self.graphs, self._watcher, self._steps)
        self.graphs.listeners += filter(None, [self, self._steps, listener, self._tape])

    @property
    def aten_graphs(self) -> dict[torch.fx.GraphModule, str]:
        return self._staging.graphs

    def run(self) -> core.Trace:
        try:
            with internals.dispatch_keys_restored():
                self._run_loop()
                if self._facts.failure:
                    gc.collect()  # Guards that the error left open put back old keys as they die.
        finally:
            self._ended = True
            self._watcher.close()
            self.sites.close()
            self.graphs.listeners.clear()
            tape, self._tape = self._tape, None
            trace = self._tracer.close(self._gather_facts(), tape.finish() if tape else None)
        return trace

    def watch(self, things: list[tuple[str, Any]], *, with_unnamed: bool = False) -> None:
        self._require_running()
        known = len(self._watcher.names)
        for keyword, thing in things:
            self._watcher.watch(thing, keyword)
        self._watcher.refresh(with_unnamed=with_unnamed)
        self._facts.watched_late |= self.graphs.count > 0 and len(self._watcher.names) > known

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._require_running()
        self._has_captured = True
        call = self.backend.capture(function)
        if isinstance(function, torch.nn.Module):
            module = function

            def report(result: Any) -> None:
                # With probes, the module's own forward has shown it.
                if self._is_bare and (name := self._watcher.name_of_module(module)):
                    self._observe_result(result, name)

            return module if call is module else captured.reporting(module, call, report)

        name = getattr(function, "__name__", type(function).__name__)
        if name in self._result_names:
            name += f"#{len(self._result_names) + 1}"
        self._result_names.add(name)
        return captured.reporting(function, call, lambda out: self._observe_result(out, name))

    def capture_began(self, number: int) -> None:
        self._watcher.refresh(with_unnamed=True)

    def begin_step(self) -> None:
        self._require_running()
        if self.graphs.capturing:
            raise ConfigError("run.step() belongs around the call of a captured function")
        step = self._steps.begin()
        self._progress(self._plan.purpose, step)
        if step == 0 and not self._is_script:  # A script's own seed must stand.
            process_wide.seed(self._setup.config.seed)
        self._watcher.refresh(with_unnamed=True)
        _wait_for_gpu()
        self._tracer.begin_step(step if self._steps.is_compared else None)
        if step == self._setup.config.first_step:
            self._watcher.observe_state(_wait_for_gpu, with_grads=False)
            self._tracer.end_start()
        if not self._has_captured:
            self.graphs.pretending = step in self._plan.variant.capturing_steps

    def end_step(self, update: core.Update | None = None) -> None:
        self._require_running()
        if self._steps.current is None:
            raise ConfigError("run.end_step() was called outside a step")
        self.graphs.pretending = False
        self._tracer.catch_up()
        if self._steps.is_compared or self._plan.tape_from is not None:
            self._watcher.layers.note()
            self._watcher.observe_state(_wait_for_gpu, with_grads=True)
        else:
            _wait_for_gpu()
        if self._steps.is_compared:
            self._tracer.end_step(update)
            if self._writer:
                self._tracer.write(self._writer, self._gather_facts())
            if not (self.is_reference or self._watcher.gradients.found):
                setting = self._setup.config.grad_attribute
                raise ConfigError(f"{setting.where}: no watched parameter has {setting.text!r}")
        if self._tape:
            self._tape.collect()
        self._steps.end()

    def abandon_step(self) -> None:
        self._steps.abandon()

    def _backend_type(self) -> type[Backend]:
        if not self.is_reference:
            return BACKENDS[self._setup.backend]
        is_graphed = self._plan.variant.capturing_steps and self._setup.backend != "eager"
        return CapturePathBackend if is_graphed else Backend

    def _run_loop(self) -> None:
        plan = self._plan
        try:
            with ExitStack() as stack:
                stack.enter_context(
                    process_wide.for_one_run(self._setup, is_script=self._is_script)
                )
                stack.enter_context(compiler.settings_for_audit(probed=not self._is_bare))
                stack.enter_context(self._staging.in_force())
                if self._tape:
                    stack.enter_context(self._tape.running())
                if plan.jitter:
                    stack.enter_context(Jittering(plan.jitter, lambda: self._steps.current))
                    stack.enter_context(jittered_hyperparameters(plan.jitter, self._steps.upcoming))
                if plan.variant.without_dropout:
                    stack.enter_context(without_dropout(self._dropouts_left_out))
                stack.enter_context(self.graphs.watching(self.device))
                stack.enter_context(self._replicas.watching())
                self._call_loop()
        except StopLoop:
            self._facts.stopped = True
        except (ConfigError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self._is_users_own_error():
                raise
            step = self._steps.abandoned if self._steps.current is None else self._steps.current
            self._facts.failure = describe_failure(error, step, self.graphs.end_error)
        finally:
            self.graphs.end_error = None  # Its traceback holds the loop's tensors.

    def _call_loop(self) -> None:
        if not isinstance(self._loop, Script):
            self._loop(Run(self))
            return
        # A script cannot ask `run.is_reference`, so its own torch.compile is turned off for it.
        is_own_reference = self.is_reference and self._setup.reference == self._setup.train
        Observer(self).run(self._loop, eagerly=is_own_reference and self._setup.backend != "eager")

    def _is_users_own_error(self) -> bool:
        """Whether the loop ran just as written, so that no capture can be to blame."""
        plan = self._plan
        if plan.stage != core.Stage.AS_WRITTEN or self._writer:
            return False
        if self.is_reference:
            return not plan.variant.capturing_steps and not plan.variant.without_dropout
        if self._is_script:
            return self.graphs.count == 0 and not internals.has_run_dynamo()
        return self._setup.backend == "eager" and self.graphs.count == 0

    def _gather_facts(self) -> core.Facts:
        facts = self._facts
        facts.backend = self._setup.backend
        parameters = self._watcher.parameters()
        facts.device = str(
            parameters[0][1].device if self._is_script and parameters else self.device
        )
        facts.rank = self._setup.rank
        facts.is_script = self._is_script
        facts.replicas = self._replicas.leaders(parameters)
        facts.hides_micro_batches = self._watcher.shards.hides_micro_batches
        facts.watched = bool(self.sites.probed_names) or not self._watcher.is_empty
        facts.names = self._watcher.names | self.sites.probed_names
        facts.results = self._result_names - facts.names
        facts.optimized = self._watcher.optimized()
        facts.replays = [self._steps.replays[number] for number in range(self.graphs.count)]
        facts.replay_steps = self._steps.with_replays
        facts.asked_if_capturing = self.graphs.asked_if_capturing
        facts.dropouts = sorted(self._watcher.layers.dropout_rates)
        facts.dropouts_left_out = self._dropouts_left_out
        counts = zip(internals.compile_counts(), self.graphs.compiled_before, strict=True)
        facts.compilation = core.Compilation(*(now - before for now, before in counts))
        is_same_loop = self._setup.reference == self._setup.train
        facts.compiles_same_loop = is_same_loop and isinstance(self.backend, CompileBackend)
        facts.has_other_reference = not is_same_loop
        facts.batch_norms = self._watcher.layers.batch_norms
        facts.captures = self._has_captured
        self._staging.add_nodes_to(facts)
        facts.limits = [] if self._is_script else self.backend.limits()
        if facts.hides_micro_batches:
            facts.limits = [*facts.limits, "the sums of micro-batches that FSDP did not reduce"]
        return facts

    def _observe_result(self, result: Any, name: str) -> None:
        if not (self._is_bare and self.graphs.capturing):
            self.sites.observe_all(result, name, Kind.VALUE)

    def _require_running(self) -> None:
        if self._ended:
            raise ConfigError("this run has ended; use the `run` that the loop was called with")


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
