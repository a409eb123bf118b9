"""Captures functions into CUDA graphs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradaudit._backends.graphed import Graph, GraphBackend


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """For all warm-ups and captures: an autograd node from another stream ends a capture. Runs
    share it, because cuBLAS keeps tens of MiB for each stream that it has seen."""
    return torch.cuda.Stream(device)


class CudaGraphBackend(GraphBackend):
    @property
    def _stream(self) -> torch.cuda.Stream:
        return _side_stream(self.device)

    def warm_up(self, call: Callable[[], Any]) -> Any:
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = call()
        current.wait_stream(self._stream)
        return result

    def record(self, call: Callable[[], Any]) -> tuple[Graph, Any]:
        graph = torch.cuda.CUDAGraph()
        # Another thread may use CUDA meanwhile, as a DataLoader's does to pin memory.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = call()
        graph.replay()
        return graph, result
