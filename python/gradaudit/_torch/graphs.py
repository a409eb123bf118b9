"""Sees every graph of a run, whoever makes it, and cleans up after a failed CUDA capture."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from gradaudit._torch import internals, settings
from gradaudit._torch.patching import patched


class GraphListener:
    """Graphs are numbered from 0."""

    def before_capture(self) -> None:
        """Of a CUDA graph. The next two calls come from within the capture."""

    def capture_began(self, number: int) -> None:
        pass

    def capture_ending(self, number: int) -> None:
        pass

    def replaying(self, number: int) -> None:
        pass

    def launched(self, number: int) -> None:
        """For work that a GPU should not wait for. An emulated graph has yet to run."""

    def replayed(self, number: int) -> None:
        """Of a CUDA graph, last of all: it may end the step."""

    def function_captured(self, name: str, first_name: str) -> None:
        """By a backend that makes graphs. `first_name` is empty unless it was captured before."""

    def function_called(self, name: str, how: Literal["eagerly", "by replay", "nested"]) -> None:
        """Of a backend's captured function. A nested call is part of another's graph."""


@dataclass
class _OpenCapture:
    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream
    pool: Any


class Graphs:
    """The replay backend's emulated graphs are reported here too."""

    def __init__(self) -> None:
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._open: _OpenCapture | None = None
        self._pools: set[tuple[int, ...]] = set()
        self.listeners: list[GraphListener] = []
        self.count = 0
        self.capturing = False
        self.emulating = False  # The replay backend is recording or replaying.
        self.pretending = False  # Code that asks is told that it is being captured.
        self.asked_if_capturing = False
        self.end_error: BaseException | None = None  # Of the last capture that could not end.

    @contextmanager
    def emulated_capture(self, graph: Any) -> Iterator[None]:
        self.capturing = True
        self._began(graph)
        try:
            yield
        finally:
            self._ending(graph)

    def emulated_replay(self, graph: Any) -> None:
        for listener in self.listeners:
            listener.replaying(self._number(graph))
            listener.launched(self._number(graph))

    @property
    def any_is_alive(self) -> bool:
        return len(self._numbers) > 0

    def is_stream_captured(self) -> bool:
        """Whether work that is enqueued now becomes part of the graph."""
        return self.emulating or internals.is_really_capturing()

    def pooled_memory(self) -> list[range]:
        """The addresses that CUDA graphs keep for what their captures allocated. Only torch's own
        allocator has such pools."""
        has_pools = bool(self._pools) and torch.cuda.get_allocator_backend() == "native"
        return [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in (torch.cuda.memory_snapshot() if has_pools else [])
            if tuple(segment["segment_pool_id"]) in self._pools
        ]

    def references_held(self) -> Counter[int]:
        """How many tensors emulated graphs hold on each storage. A CUDA graph holds none."""
        held: Counter[int] = Counter()
        for graph in self._numbers:
            held.update(getattr(graph, "held", ()))
        return held

    @contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        graph_type = torch.cuda.CUDAGraph
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        def capture_begin(graph: Any, pool: Any = None, *args: Any, **kwargs: Any) -> None:
            for listener in self.listeners:
                listener.before_capture()
            # A failed capture does not tell its pool, which cleaning up needs.
            pool = torch.cuda.graph_pool_handle() if pool is None else pool
            was_capturing, self.capturing = self.capturing, True
            try:
                begin(graph, pool, *args, **kwargs)
            except BaseException:
                self.capturing = was_capturing
                raise
            self._open = _OpenCapture(graph, torch.cuda.current_stream(), getattr(pool, "id", pool))
            self._pools.add(tuple(self._open.pool))
            self._began(graph)

        def capture_end(graph: Any) -> None:
            capture, self._open = self._open, None
            try:
                self._ending(graph)
            finally:
                try:
                    end(graph)
                except Exception as error:
                    self.end_error = error
                    if capture is not None:
                        _recover(capture, begin, end)
                    raise
            # capture_begin zeroed the generator's offset on that stream. On a busy GPU, that could
            # land after a replay on another stream has set it.
            if capture is not None:
                with settings.syncs_allowed():
                    capture.stream.synchronize()

        def counted_replay(graph: Any, *args: Any, **kwargs: Any) -> None:
            number = self._number(graph)
            for listener in self.listeners:
                listener.replaying(number)
            replay(graph, *args, **kwargs)
            for listener in self.listeners:
                listener.launched(number)
            for listener in self.listeners:
                listener.replayed(number)

        def answer(asked_by_torch: bool) -> bool:
            # Optimizers that find a capture demand `capturable`, even of CPU tensors.
            if asked_by_torch and not (self.emulating and device.type == "cuda"):
                return internals.is_really_capturing()
            self.asked_if_capturing |= self.capturing and not asked_by_torch
            return self.pretending or self.emulating or internals.is_really_capturing()

        with ExitStack() as stack:
            stack.enter_context(patched(graph_type, "capture_begin", capture_begin))
            stack.enter_context(patched(graph_type, "capture_end", capture_end))
            stack.enter_context(patched(graph_type, "replay", counted_replay))
            stack.enter_context(internals.answering_if_capturing(answer))
            stack.callback(self._end_open_capture)
            yield

    def _number(self, graph: Any) -> int:
        if graph not in self._numbers:
            self._numbers[graph] = self.count
            self.count += 1
        return self._numbers[graph]

    def _began(self, graph: Any) -> None:
        self._numbers.pop(graph, None)  # One object may capture again after a reset.
        for listener in self.listeners:
            listener.capture_began(self._number(graph))

    def _ending(self, graph: Any) -> None:
        try:
            for listener in reversed(self.listeners):
                listener.capture_ending(self._number(graph))
        finally:
            self.capturing = False

    def _end_open_capture(self) -> None:
        """For a loop that raised between its own capture_begin and capture_end."""
        if self._open is not None:
            with suppress(RuntimeError), torch.cuda.stream(self._open.stream):
                self._open.graph.capture_end()


def _recover(
    capture: _OpenCapture, begin: Callable[[Any], None], end: Callable[[Any], None]
) -> None:
    """PyTorch leaves its allocators and random generator capturing when a capture cannot end."""
    internals.abandon_pool(capture.stream.device.index, capture.pool)
    # Only the end of a capture releases the generator.
    with suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream(capture.stream.device)):
        target = torch.empty(1, device=capture.stream.device)
        graph = torch.cuda.CUDAGraph()
        begin(graph)
        target.zero_()
        end(graph)
