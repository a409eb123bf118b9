"""Records the ops of a run's captures, and if asked, all ops with their tensors' fingerprints."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.compiled import CompiledCode
from gradaudit._run.steps import Steps
from gradaudit._run.taping.lines import Lines
from gradaudit._run.watching.sites import Sites
from gradaudit._run.watching.watcher import Watcher
from gradaudit._torch.graphs import GraphListener, Graphs
from gradaudit._torch.ops import Call, HandingMode

if TYPE_CHECKING:
    from typing_extensions import CapsuleType


@dataclass
class _Graph:
    index: int  # In the tape.
    replays: int = 0
    knows_writes: bool = False


class TapeRecorder(GraphListener):
    def __init__(
        self,
        plan: core.RunPlan,
        device: torch.device,
        graphs: Graphs,
        sites: Sites,
        watcher: Watcher,
        steps: Steps,
        compiled: CompiledCode,
    ) -> None:
        self._first_step = plan.tape_from
        self._is_detailed = plan.tape_from is not None
        self._graphs = graphs
        self._sites = sites
        self._watcher = watcher
        self._steps = steps
        self._compiled = compiled
        self._taper = shim.Taper(device.index, self._is_detailed, plan.tape_records)
        self._lines = Lines()
        self._taped: dict[int, _Graph] = {}
        self._capture: tuple[_Graph, HandingMode] | None = None
        self._eager = HandingMode(self._handle_eager)
        self._finalizers: list[Any] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            if self._is_detailed:
                self._await_window(self._steps.upcoming())
                with self._eager.without_compiler():
                    yield
            else:
                yield
        finally:
            shim.hide_probes_from_only_mode(False)
            del self._eager.handle  # A cycle would keep the loop's models until a collection.
            for finalizer in self._finalizers:
                finalizer.detach()

    def collect(self) -> None:
        """At each end of a step, once the device is idle."""
        if self._is_detailed:
            self._taper.collect(self._in_window())
            self._await_window(self._steps.upcoming() + 1)
        for graph in self._taped.values():
            if graph.replays and not graph.knows_writes:
                graph.knows_writes = True
                seen = self._watcher.storages() | (self._sites.storages or set())
                self._taper.note_unwatched_writes(graph.index, seen, self._graphs.references_held())
        if all(graph.knows_writes for graph in self._taped.values()):
            self._sites.storages = None

    def finish(self) -> "CapsuleType":
        return self._taper.finish()

    def capture_began(self, number: int) -> None:
        if self._compiled.exists:
            return  # A dispatch mode would make compiled code run eagerly.
        graph = _Graph(self._taper.begin_graph(self._bindings()))
        self._taped[number] = graph
        self._sites.storages = self._sites.storages or set()
        if self._in_window():
            self._taper.note_capture(graph.index, self._when())
        mode = HandingMode(partial(self._handle_captured, graph), skips_views=not self._is_detailed)
        mode.__enter__()
        # Of a detailed tape's two modes, the one for eager ops has no use for a capture's.
        self._eager.is_idle = True
        shim.hide_probes_from_only_mode(not self._graphs.emulating)
        self._capture = graph, mode

    def capture_ending(self, number: int) -> None:
        if self._capture is None:
            return
        (graph, mode), self._capture = self._capture, None
        self._await_window(self._steps.upcoming())
        mode.__exit__(None, None, None)
        self._taper.end_graph(graph.index, self._bindings() if self._is_detailed else None)
        if self._is_detailed:
            for name, tensor in self._watcher.bound_tensors():
                if name.endswith(".grad"):
                    self._await_release(tensor)

    def replaying(self, number: int) -> None:
        graph = self._taped.get(number)
        if graph is None:
            return
        graph.replays += 1
        if self._in_window():
            self._taper.note_replay(graph.index, self._when(), graph.replays, self._bindings())

    def launched(self, number: int) -> None:
        graph = self._taped.get(number)
        if graph is None:
            return
        freed = self._taper.take_freed(graph.index, self._graphs.references_held())
        # The graph's own memory seems borrowed if no op made it, as with TorchScript's fuser.
        pooled = self._graphs.pooled_memory() if freed else []
        for loan in freed:
            if not any(loan.address in segment for segment in pooled):
                self._taper.note_freed(loan, self._steps.upcoming())

    def _when(self) -> tuple[int, bool]:
        return self._steps.upcoming(), self._steps.current is not None

    def _in_window(self) -> bool:
        return self._first_step is not None and self._steps.upcoming() >= self._first_step

    def _await_window(self, step: int) -> None:
        """Until it opens, ops and probes take the short way."""
        self._eager.is_idle = self._first_step is not None and step < self._first_step
        shim.hide_probes_from_only_mode(self._eager.is_idle)

    def _bindings(self) -> shim.Bindings:
        return self._taper.bindings(list(self._watcher.bound_tensors()), self._watcher.flags())

    def _await_release(self, gradient: torch.Tensor) -> None:
        if storage := self._taper.pin(gradient):
            self._finalizers.append(weakref.finalize(gradient, self._note_release, storage))

    def _note_release(self, storage: int) -> None:
        self._taper.note_released(storage, self._lines.caller())

    def _begin_op(self, call: Call) -> shim.Op | None:
        op = self._taper.begin_op(call)
        if op and op.probes_sum:
            self._await_release(call.args[0])
        return op

    def _handle_eager(self, call: Call) -> Any:
        is_due = self._in_window() and not (self._graphs.capturing or self._graphs.emulating)
        op = self._begin_op(call) if is_due else None
        result = call.run()
        if op:
            self._taper.end_eager_op(op, call, result, self._lines.caller(), self._when())
        return result

    def _handle_captured(self, graph: _Graph, call: Call) -> Any:
        op = self._begin_op(call)
        result = call.run()
        if op:
            caller, is_captured = self._lines.caller(), self._graphs.is_stream_captured()
            self._taper.end_captured_op(op, call, result, caller, graph.index, is_captured)
        return result
