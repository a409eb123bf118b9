"""One run in progress: what `Run` and a script's observer call."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from gradaudit._backends import BACKENDS, Backend, captured
from gradaudit._backends.compile import CompileBackend
from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._run.anchors import AnchorKeeper, Store
from gradaudit._run.compiled import CompiledCode
from gradaudit._run.replicas import Replicas
from gradaudit._run.steps import StepListener, Steps
from gradaudit._run.taping.recorder import TapeRecorder
from gradaudit._run.taping.writes import WriteProbes
from gradaudit._run.update_notes import UpdateNotes
from gradaudit._run.watching.layers import Layers
from gradaudit._run.watching.placer import Placer
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._run.watching.watcher import Watcher
from gradaudit._torch import compiler
from gradaudit._torch.graphs import GraphListener, Graphs
from gradaudit._torch.settings import wait_for_gpus
from gradaudit._torch.updates import Updates


class OpenRun(GraphListener):
    """It changes no setting of the process, and does not know who runs the loop."""

    def __init__(
        self,
        config: core.Config,
        plan: core.RunPlan,
        device: torch.device,
        backend: str,
        scratch: Path,
        anchors: Store,
    ) -> None:
        self.is_inquiring = plan.inquiry is not None
        compiles = issubclass(BACKENDS[backend], CompileBackend)
        needs_each_op = self.is_inquiring or plan.following is not None
        backend = "eager" if needs_each_op and not compiles else backend
        self.first_step = config.first_step
        self.device = device
        self.scratch = scratch
        self.anchors = anchors
        self.is_reference = plan.role == core.Role.REFERENCE
        self.is_bare = plan.role == core.Role.BARE
        self.asked_role = False
        self.has_captured = False
        self._config = config
        self._plan = plan
        self._result_names: set[str] = set()
        self._captured_names: set[str] = set()
        self._ended = False

        # Runners and interventions listen to these, and add what they know to `facts`.
        self.steps = steps = Steps(config, plan)
        self.graphs = graphs = Graphs()
        self.updates = Updates()
        self.step_listeners: list[StepListener] = []
        self.facts = core.Facts()
        self.facts.backend, self.facts.device = backend, str(device)
        self.changed: set[str] = set()  # How this run is not the user's program, in words.
        self.measurements: list[core.Measurement] = []
        self.answers = core.Answers()
        self.aten_graphs: dict[torch.fx.GraphModule, str] = {}  # With "forward" or "backward".
        self.backend = (Backend if self.is_reference else BACKENDS[backend])(config, device, graphs)

        self._compiled = CompiledCode(lambda: steps.is_compared or graphs.capturing)
        self._draws_as_eager = compiler.draws_as_eager()  # By the user's own setting.
        self._replicas = Replicas()
        shelf = str(scratch / f"values-{os.urandom(8).hex()}") if scratch.is_absolute() else ""
        self._tracer = core.Tracer(config, plan, shelf)
        layers = Layers(steps, graphs) if plan.note_layers else None
        placer = Placer(self._tracer, plan.placing, config) if plan.placing else None
        self.sites = Sites(self._tracer, plan, layers, placer)
        self.watcher = Watcher(self.sites, config)
        self.update_notes = UpdateNotes(self.watcher.final_gradients.without_gradient)
        self._tape = self._writes = None
        if plan.tape_captures:
            self._tape = TapeRecorder(
                plan, device, graphs, self.sites, self.watcher, steps, self._compiled
            )
        if plan.writes:
            self._writes = WriteProbes(plan.writes, graphs, self.sites, self.watcher)
            self.step_listeners.append(self._writes)
        if plan.anchoring:
            keeper = AnchorKeeper(anchors, plan.anchoring.set, steps, self._tracer.take_anchors)
            self.step_listeners.append(keeper)
            if self.is_bare:
                self.watcher.final_gradients.show_unless(lambda: graphs.capturing)
        graphs.listeners += filter(None, [self, steps, self.update_notes, self._tape, self._writes])
        self.updates.listeners += [self.watcher.final_gradients, self.update_notes]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The loop runs within it."""
        with ExitStack() as stack:
            if self._tape:
                stack.enter_context(self._tape.running())
            if self._writes:
                stack.enter_context(self._writes.running())
            stack.enter_context(self.watcher.watching())
            stack.enter_context(self.graphs.watching(self.device))
            stack.enter_context(self.updates.watching())
            stack.enter_context(self._compiled.watching())
            stack.enter_context(self._replicas.watching())
            yield

    def watch(self, things: list[tuple[str, Any]], *, with_unnamed: bool = False) -> None:
        self._require_running()
        known = len(self.watcher.names)
        for keyword, thing in things:
            self.watcher.watch(thing, keyword)
        self.watcher.refresh(with_unnamed=with_unnamed)
        self.facts.watched_late |= self.graphs.count > 0 and len(self.watcher.names) > known

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._require_running()
        self.has_captured = True
        name = getattr(function, "__name__", type(function).__name__)
        if isinstance(function, torch.nn.Module):
            module = function
            call = self._under_backend(module, self.watcher.members.name_of(module) or name)

            def report(result: Any) -> None:
                # With probes, the module's own forward has shown it.
                if self.is_bare and (watched := self.watcher.members.name_of(module)):
                    self.observe_result(result, watched)

            return module if call is module else captured.reporting(module, call, report)

        name = _claim(name, self._result_names)
        call = self._under_backend(function, name)
        return captured.reporting(function, call, lambda out: self.observe_result(out, name))

    def observe_result(self, result: Any, name: str) -> None:
        self._result_names.add(name)
        if not (self.is_bare and self.graphs.capturing):
            self.sites.observe_all(result, name, Kind.VALUE)

    def capture_began(self, number: int) -> None:
        self.watcher.refresh(with_unnamed=True)

    def begin_step(self) -> None:
        self._require_running()
        if self.graphs.capturing:
            raise ConfigError("run.step() belongs around the call of a captured function")
        step = self.steps.begin()
        for listener in self.step_listeners:
            listener.step_begins(step)
        self.watcher.refresh(with_unnamed=True)
        wait_for_gpus()
        self.update_notes.take()
        self._tracer.begin_step(step if self.steps.is_compared else None)
        if step == 0 < self.first_step:
            self.watcher.copies(self.watcher.parameters())
        if step == self.first_step:
            self.watcher.observe_state(wait_for_gpus, with_grads=False)
            self._tracer.end_start()
            for listener in self.step_listeners:
                listener.start_recorded()

    def end_step(self) -> None:
        self._require_running()
        if self.steps.current is None:
            raise ConfigError("run.end_step() was called outside a step")
        for listener in self.step_listeners:
            listener.step_ends()
        self._tracer.catch_up()
        if self.steps.is_compared or self._plan.tape_from is not None:
            self.watcher.observe_state(wait_for_gpus, with_grads=True)
        else:
            wait_for_gpus()
        if self.steps.is_compared:
            self._tracer.end_step(self.update_notes.take())
            for listener in self.step_listeners:
                listener.step_recorded()
            if not (self.is_reference or self.watcher.gradients.found):
                setting = self._config.grad_attribute
                raise ConfigError(f"{setting.where}: no watched parameter has {setting.text!r}")
        if self._tape:
            self._tape.collect()
        self.steps.end()

    def write(self, writer: core.RunWriter) -> None:
        """Hands over the finished steps, so that a long run holds none."""
        self._tracer.write(writer, self._gather_facts())

    def close(self) -> core.Trace:
        self._ended = True
        self.watcher.close()
        self.sites.close()
        self.graphs.listeners.clear()
        self.step_listeners.clear()
        tape, self._tape, self._writes = self._tape, None, None
        return self._tracer.close(
            self._gather_facts(), tape.finish() if tape else None, self.measurements, self.answers
        )

    def _under_backend(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return self.backend.capture(function, _claim(name, self._captured_names))

    def _gather_facts(self) -> core.Facts:
        facts, watcher = self.facts, self.watcher
        facts.asked_role = self.asked_role
        facts.captures = self.has_captured
        facts.replicas = self._replicas.leaders(watcher.parameters())
        facts.has_comm_hook = self._replicas.has_comm_hook
        facts.used_compile_setting = self.backend.used_compile_setting
        facts.models = watcher.members.by_root()
        facts.hides_micro_batches = watcher.shards.hides_micro_batches
        facts.watched = bool(self.sites.probed_names) or not watcher.is_empty
        facts.names = watcher.names | self.sites.probed_names
        facts.results = self._result_names - facts.names
        facts.optimized = watcher.final_gradients.optimized()
        facts.replays = [self.steps.replays[number] for number in range(self.graphs.count)]
        facts.replay_steps = self.steps.with_replays
        facts.functions = self.steps.functions
        facts.asked_if_capturing = self.graphs.asked_if_capturing
        facts.compilation = self._compiled.facts()
        changes_draws = self._compiled.exists and not (self._draws_as_eager or self.is_inquiring)
        facts.changed = self.changed | (
            {"compiled code draws eager's random numbers"} if changes_draws else set()
        )
        if layers := self.sites.layers:
            facts.batch_norms = layers.batch_norms
            facts.dropouts = sorted(layers.dropout_rates)
            facts.draws = layers.draws
        facts.limits = self.backend.limits() if self.has_captured else []
        if facts.hides_micro_batches:
            facts.limits = [*facts.limits, "the sums of micro-batches that FSDP did not reduce"]
        if self._replicas.may_drift:
            facts.limits = [*facts.limits, "whether ranks agree, since local SGD lets them drift"]
        return facts

    def _require_running(self) -> None:
        if self._ended:
            raise ConfigError("this run has ended; use the `run` that the loop was called with")


def _claim(name: str, taken: set[str]) -> str:
    distinct = f"{name}#{len(taken) + 1}" if name in taken else name
    taken.add(distinct)
    return distinct
