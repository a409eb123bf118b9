"""Runs a loop that was written for gradaudit without it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradaudit._backends.cuda_graph import _side_stream

WARMUP = 2


class PlainRun:
    """Stands in for a `gradaudit.Run`. It captures like the backend cuda_graph, or not at all."""

    def __init__(self, *, graphed: bool) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.is_reference = not graphed

    def watch(self, *_things: Any) -> None:
        pass

    def step(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.is_reference:
            return function
        stream = _side_stream(self.device)  # cuBLAS would keep more memory for another.
        graph, buffers, calls = torch.cuda.CUDAGraph(), [], 0

        def call(*args: torch.Tensor) -> None:
            nonlocal calls
            calls += 1
            if calls <= WARMUP:
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    function(*args)
                torch.cuda.current_stream().wait_stream(stream)
                return
            if not buffers:
                buffers.extend(arg.clone() for arg in args)
                with torch.cuda.graph(graph, stream=stream):
                    function(*buffers)
            for buffer, arg in zip(buffers, args, strict=True):
                buffer.copy_(arg)
            graph.replay()

        return call
