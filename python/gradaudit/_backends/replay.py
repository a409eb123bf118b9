"""Follows a CUDA graph's rules on any device: records ATen calls, and runs them again."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradaudit._backends import host_syncs
from gradaudit._backends.graphed import Graph, GraphBackend
from gradaudit._errors import NotCapturableError
from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._torch import internals, tree
from gradaudit._torch.graphs import Graphs
from gradaudit._torch.ops import Call, OpMode
from gradaudit._torch.patching import patched

_graph_ids = itertools.count(1)


class ReplayBackend(GraphBackend):
    def record(self, call: Callable[[], Any]) -> tuple[Graph, Any]:
        # Recording has to run the ops, to learn their results' shapes, so it is the first replay.
        graph = _EmulatedGraph(self.graphs)
        with ExitStack() as stack:
            stack.enter_context(graph.running())
            stack.enter_context(_recording_generators(graph, self.device))
            stack.enter_context(graph.recording_resizes())
            syncs = stack.enter_context(host_syncs.refusing(self.device))
            stack.enter_context(_Recording(graph, syncs).without_compiler())
            stack.enter_context(self.graphs.emulated_capture(graph))
            self.graphs.emulated_replay(graph)
            return graph, call()

    def limits(self) -> list[str]:
        limit = "the replay backend sees neither streams nor kernels outside ATen"
        return [limit] if self.graphs.count else []


class _EmulatedGraph:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self._id = next(_graph_ids)
        self._replays = 0
        self._extents: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self.actions: list[Callable[[], object]] = []
        self.held: Counter[int] = Counter()  # How many of its tensors lie in each storage.

    def hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """An alias, which later changes to the tensor's shape or storage do not reach. The tensor
        itself would not do: autograd makes one `.grad` only if nobody else holds it."""
        if storage := shim.storage_id(tensor):
            self.held[storage] += 1
            self._extents[storage] = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
        return tensor.detach()

    @contextmanager
    def recording_resizes(self) -> Iterator[None]:
        """FSDP frees and refills storages within a step. In a CUDA graph, that memory stays."""
        resize = torch.UntypedStorage.resize_
        resized: list[torch.UntypedStorage] = []

        def recorded(storage: torch.UntypedStorage, size: int) -> Any:
            resized.append(storage)
            self.actions.append(lambda: resize(storage, size))
            return resize(storage, size)

        with patched(torch.UntypedStorage, "resize_", recorded):
            yield
        for key, (storage, _) in list(self._extents.items()):
            if any(storage is other for other in resized):
                self._extents[key] = storage, storage.nbytes()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._replays += 1
        self._graphs.emulating = True
        core.set_running_tape(self._id, self._replays)
        try:
            yield
        finally:
            core.set_running_tape(0, 0)
            self._graphs.emulating = False

    def replay(self) -> None:
        self._graphs.emulated_replay(self)
        if any(storage.nbytes() < size for storage, size in self._extents.values()):
            raise NotCapturableError(
                "a storage that the graph uses has been resized, so it cannot be replayed",
                "do not resize or free the storage of a captured tensor",
            )
        with self.running(), internals.below_autograd(), torch.no_grad():
            for action in self.actions:
                action()


@dataclass
class _Action:
    op: object
    run: Callable[[], Any]
    grad_mode: bool  # The oneDNN LSTM writes its workspace only with gradients on.
    outputs: list[torch.Tensor | None]  # None for one without memory of its own.

    def __call__(self) -> None:
        torch.set_grad_enabled(self.grad_mode)
        for buffer, result in zip(self.outputs, tree.tensors(self.run()), strict=True):
            if buffer is not None:
                self._store(buffer, result)

    def _store(self, buffer: torch.Tensor, result: torch.Tensor) -> None:
        if buffer.is_sparse:
            for old, new in zip(*map(internals.sparse_parts, (buffer, result)), strict=True):
                self._store(old, new)
        elif buffer.shape == result.shape:
            buffer.copy_(result)
        else:
            raise NotCapturableError(
                f"{self.op} gave {list(buffer.shape)} at the capture, and {list(result.shape)} now",
                host_syncs.FIXED_SHAPES,
            )


class _Recording(OpMode):
    def __init__(self, graph: _EmulatedGraph, syncs: host_syncs.SyncCheck) -> None:
        super().__init__()
        self._graph = graph
        self._syncs = syncs

    def handle(self, call: Call) -> Any:
        self._syncs.check(call.op, call.args, call.kwargs)
        result = call.run()
        graph, results = self._graph, tree.tensors(result)
        if call.is_allocation or not any(map(self._syncs.is_on_device, call.tensors() + results)):
            return result
        if call.is_constant:  # Later ops may overwrite it.
            buffer, constant = graph.hold(result), result.clone()
            graph.actions.append(lambda: buffer.copy_(constant))
            return result

        is_new = call.are_new(results)
        if any(is_new) or not results or call.writes:
            args, kwargs = tree.map_tensors((call.args, call.kwargs), self._freeze)
            outputs = [
                graph.hold(output) if new and not internals.is_symbolic_zero(output) else None
                for output, new in zip(results, is_new, strict=True)
            ]
            frozen = Call(call.op, call.signature, args, kwargs)
            graph.actions.append(_Action(call.op, frozen.run, torch.is_grad_enabled(), outputs))
        return result

    def _freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        """A kernel takes a host scalar by value."""
        is_host_scalar = tensor.dim() == 0 and not self._syncs.is_on_device(tensor)
        if is_host_scalar and not tensor.is_pinned():
            return tensor.clone()
        alias = self._graph.hold(tensor)
        # flex_attention's backward gives gradients only for the tensors that require one.
        return alias.requires_grad_() if tensor.requires_grad else alias


@contextmanager
def _recording_generators(graph: _EmulatedGraph, device: torch.device) -> Iterator[None]:
    """Checkpointing saves and restores the generator, so that its rerun draws the same dropout."""
    homes: list[Any] = [torch, torch.random] if device.type == "cpu" else [torch.cuda]
    get_state, set_state = homes[0].get_rng_state, homes[0].set_rng_state

    def recorded_get(*args: Any, **kwargs: Any) -> torch.Tensor:
        state: torch.Tensor = get_state(*args, **kwargs)
        graph.actions.append(lambda: state.copy_(get_state(*args, **kwargs)))
        return state

    def recorded_set(*args: Any, **kwargs: Any) -> None:
        set_state(*args, **kwargs)
        graph.actions.append(lambda: set_state(*args, **kwargs))

    with ExitStack() as stack:
        for home in homes:
            stack.enter_context(patched(home, "get_rng_state", recorded_get))
            stack.enter_context(patched(home, "set_rng_state", recorded_set))
        yield
