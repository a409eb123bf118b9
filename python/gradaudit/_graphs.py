"""Sees every CUDA graph of a run, whoever makes it, and cleans up after a failed capture."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradaudit import _torch
from gradaudit._patching import patched


@dataclass
class _OpenCapture:
    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream
    pool: Any


class Graphs:
    """Counts captures and replays. The replay backend reports its op tapes here too."""

    def __init__(self, before_capture: Callable[[], None]) -> None:
        self._before_capture = before_capture
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._open: _OpenCapture | None = None
        self.capturing = False
        self.counting = False
        self.replays: list[int] = []  # Of each graph, while `counting`.
        self.end_error: BaseException | None = None  # Of the last capture that could not end.

    @contextmanager
    def capture(self, graph: Any) -> Iterator[None]:
        self._begin(graph)
        try:
            yield
        finally:
            self.capturing = False

    def count_replay(self, graph: Any) -> None:
        number = self._number(graph)
        self.replays[number] += self.counting

    @contextmanager
    def watching_cuda(self) -> Iterator[None]:
        graph_type = torch.cuda.CUDAGraph
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        def capture_begin(graph: Any, pool: Any = None, *args: Any, **kwargs: Any) -> None:
            # A failed capture does not tell its pool, which cleaning up needs.
            pool = torch.cuda.graph_pool_handle() if pool is None else pool
            self._begin(graph)
            self._open = _OpenCapture(graph, torch.cuda.current_stream(), getattr(pool, "id", pool))
            try:
                begin(graph, pool, *args, **kwargs)
            except BaseException:
                self._open, self.capturing = None, False
                raise

        def capture_end(graph: Any) -> None:
            capture, self._open, self.capturing = self._open, None, False
            try:
                end(graph)
            except Exception as error:
                self.end_error = error
                if capture is not None:
                    _recover(capture, begin, end)
                raise

        def counted_replay(graph: Any, *args: Any, **kwargs: Any) -> None:
            self.count_replay(graph)
            replay(graph, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(patched(graph_type, "capture_begin", capture_begin))
            stack.enter_context(patched(graph_type, "capture_end", capture_end))
            stack.enter_context(patched(graph_type, "replay", counted_replay))
            stack.callback(self._end_open_capture)
            yield

    def _number(self, graph: Any) -> int:
        if graph not in self._numbers:
            self._numbers[graph] = len(self.replays)
            self.replays.append(0)
        return self._numbers[graph]

    def _begin(self, graph: Any) -> None:
        self._before_capture()
        self._numbers.pop(graph, None)  # One object may capture again after a reset.
        self._number(graph)
        self.capturing = True

    def _end_open_capture(self) -> None:
        """For a loop that raised between its own capture_begin and capture_end."""
        if self._open is not None:
            with suppress(RuntimeError), torch.cuda.stream(self._open.stream):
                self._open.graph.capture_end()


def _recover(
    capture: _OpenCapture, begin: Callable[[Any], None], end: Callable[[Any], None]
) -> None:
    """PyTorch leaves its allocators and random generator capturing when a capture cannot end."""
    _torch.abandon_pool(capture.stream.device.index, capture.pool)
    # Only the end of a capture releases the generator.
    with suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream(capture.stream.device)):
        target = torch.empty(1, device=capture.stream.device)
        graph = torch.cuda.CUDAGraph()
        begin(graph)
        target.zero_()
        end(graph)
