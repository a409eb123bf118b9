"""Records the ops of a run's captures, and if asked, all ops with their tensors' fingerprints."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradaudit import _torch, _tree
from gradaudit._graphs import GraphListener, Graphs
from gradaudit._native import core
from gradaudit._ops import Call, Operand, OpMode
from gradaudit._steps import Steps
from gradaudit._taping.lines import Lines
from gradaudit._taping.settings import settings_of
from gradaudit._watching.sites import Kind
from gradaudit._watching.watcher import Watcher


@dataclass
class _Graph:
    index: int  # In the tape.
    replays: int = 0
    # Memory from outside that it uses: each storage with its address and the first op to use it.
    borrowed: dict[int, tuple[int, int]] = field(default_factory=dict)


class _Mode(OpMode):
    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self.handle = handle  # type: ignore[method-assign, assignment]


class TapeRecorder(GraphListener):
    def __init__(
        self,
        plan: core.RunPlan,
        device: torch.device,
        graphs: Graphs,
        watcher: Watcher,
        steps: Steps,
    ) -> None:
        self._first_step = plan.tape_from
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._graphs = graphs
        self._watcher = watcher
        self._steps = steps
        self._taper = core.Taper()
        self._lines = Lines()
        self._taped: dict[int, _Graph] = {}
        self._capture: tuple[_Graph, _Mode] | None = None
        self._graph_memory: set[int] = set()
        # They keep each storage's address from being used again, but not its memory.
        self._storages: dict[int, _torch.WeakStorage] = {}
        self._finalizers: list[Any] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            if self._first_step is None:
                yield
            else:
                with _Mode(self._handle_eager).without_compiler():
                    yield
        finally:
            for finalizer in self._finalizers:
                finalizer.detach()

    def collect(self) -> None:
        """At each end of a step, once the device is idle."""
        if self._first_step is not None:
            self._taper.collect(self._in_window())

    def finish(self) -> core.Tape:
        return self._taper.finish()

    def capture_began(self, number: int) -> None:
        if _torch.compile_counts().graphs > self._graphs.compiled_before.graphs:
            return  # A dispatch mode would make compiled code run eagerly.
        graph = _Graph(self._taper.begin_graph(self._bindings(), self._stream()))
        self._taped[number] = graph
        if self._in_window():
            self._taper.note_capture(graph.index, self._when())
        mode = _Mode(lambda call: self._record(call, graph))
        mode.__enter__()
        self._capture = graph, mode

    def capture_ending(self, number: int) -> None:
        if self._capture is None:
            return
        (graph, mode), self._capture = self._capture, None
        mode.__exit__(None, None, None)
        # FSDP gives a storage its memory within the step, and takes it away again.
        for storage in list(graph.borrowed):
            if self._storages[storage].is_alive_at(0, 0):
                del graph.borrowed[storage]
        if self._first_step is not None:
            self._taper.end_graph(graph.index, self._bindings())
            for name, tensor in self._watcher.bound_tensors():
                if name.endswith(".grad"):
                    self._await_release(tensor)

    def replaying(self, number: int) -> None:
        graph = self._taped.get(number)
        if graph is None:
            return
        graph.replays += 1
        if self._in_window():
            now = self._bindings()
            self._taper.note_replay(graph.index, self._when(), graph.replays, now, self._stream())

    def launched(self, number: int) -> None:
        graph = self._taped.get(number)
        if graph is None:
            return
        held = self._graphs.references_held()
        gone = [
            storage
            for storage, (address, _) in graph.borrowed.items()
            if not self._storages[storage].is_alive_at(address, held[storage])
        ]
        # The graph's own memory seems borrowed if no op made it, as with TorchScript's fuser.
        pooled = self._graphs.pooled_memory() if gone else []
        for storage in gone:
            address, op = graph.borrowed.pop(storage)
            if not any(address in segment for segment in pooled):
                self._taper.note_freed(storage, op, self._steps.upcoming())

    def _when(self) -> tuple[int, bool]:
        return self._steps.upcoming(), self._steps.current is not None

    def _in_window(self) -> bool:
        return self._first_step is not None and self._steps.upcoming() >= self._first_step

    def _stream(self) -> int:
        return core.current_stream(self._device.index) if self._on_gpu else 0

    def _storage_id(self, tensor: torch.Tensor) -> int | None:
        storage = _torch.storage_id(tensor)
        if storage is not None and storage not in self._storages:
            self._storages[storage] = _torch.WeakStorage(tensor)
        return storage

    def _bindings(self) -> core.Bindings:
        bound = ((name, self._storage_id(tensor)) for name, tensor in self._watcher.bound_tensors())
        return core.Bindings({name: where for name, where in bound if where}, self._watcher.flags())

    def _await_release(self, gradient: torch.Tensor) -> None:
        if storage := self._storage_id(gradient):
            self._finalizers.append(weakref.finalize(gradient, self._note_release, storage))

    def _note_release(self, storage: int) -> None:
        if line := self._lines.here():
            self._taper.note_released(storage, line)

    def _handle_eager(self, call: Call) -> Any:
        if self._graphs.capturing or self._graphs.emulating or not self._in_window():
            return call.run()
        return self._record(call, None)

    def _record(self, call: Call, graph: _Graph | None) -> Any:
        detailed = self._first_step is not None
        is_probe = call.namespace == "gradaudit"
        ours = is_probe and call.name == "observe" and call.args[3] == core.AUDIT_RECORDER
        if call.namespace == "profiler" or (is_probe and not (ours and detailed)):
            return call.run()
        is_view = call.op.is_view and call.name != "lift_fresh"
        if is_view and not detailed:  # Without a diagnosis, only what launches kernels matters.
            return call.run()
        reads = call.reads()[:1] if is_probe else call.reads()
        inputs = self._uses(reads, detailed and not is_view)
        result = call.run()

        results = _tree.tensors(result)
        is_new = [True] if call.name == "lift_fresh" else call.is_new(results)
        listed = isinstance(result, list)
        made: list[Operand] = [("", i if listed else -1, t) for i, t in enumerate(results)]
        written = call.writes()
        op = core.Op(f"{call.namespace}.{call.name}", _torch.overload_name(call.op))
        op.is_view = bool(results) and not any(is_new) and not written
        if not op.is_view:
            made = [operand for operand, new in zip(made, is_new, strict=True) if new]
        op.inputs = inputs
        op.outputs = self._uses(
            made + written, detailed and not op.is_view and not call.is_allocation
        )
        op.settings = [] if is_probe else settings_of(call)
        op.is_random = _torch.draws_random_numbers(call.op)
        op.stream = self._stream()
        place = self._lines.of_current_op()
        op.source, op.origin = place.source, place.origin
        op.in_hook, op.in_backward = place.in_hook, place.in_backward
        if is_probe:
            op.set_probe(call.args[1], call.args[2])
            if call.args[2] == Kind.ACCUMULATED_GRAD:
                self._await_release(call.args[0])
        if graph is None:
            self._taper.note_op(self._taper.add_op(op), self._when())
        else:
            self._add_to_graph(op, graph, [t for *_, t in reads + written], [t for *_, t in made])
        return result

    def _add_to_graph(
        self, op: core.Op, graph: _Graph, used: list[torch.Tensor], made: list[torch.Tensor]
    ) -> None:
        op.graph = graph.index
        if op.is_view:
            self._taper.add_op(op)
            return
        on_device = any(map(self._is_on_device, used + made))
        op.escaped = not (on_device and self._graphs.is_stream_captured())
        index = self._taper.add_op(op)
        if op.escaped:
            return
        self._graph_memory.update(filter(None, map(self._storage_id, made)))
        for tensor in used:
            storage = self._storage_id(tensor)
            if not storage or storage in self._graph_memory or storage in graph.borrowed:
                continue
            memory = tensor.untyped_storage()
            # Host scalars are taken by value, and memory that is not resizable is someone else's.
            if self._is_on_device(tensor) and tensor.numel() > 0 and memory.resizable():
                graph.borrowed[storage] = memory.data_ptr(), index

    def _is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda if self._on_gpu else tensor.is_cpu

    def _uses(self, operands: list[Operand], fingerprint: bool) -> list[core.Use]:
        uses = []
        for name, position, tensor in operands:
            on_host = not self._is_on_device(tensor)
            use = self._taper.use(tensor, name, position, on_host, fingerprint)
            if use is not None:
                self._storage_id(tensor)
                uses.append(use)
        return uses
