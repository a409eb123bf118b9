"""Times actions in turns, so that drift in the clocks reaches all alike."""

import statistics
import time
from collections.abc import Callable

import torch

Action = Callable[[], object]


def median_seconds(*actions: Action, rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, own in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def median_gpu_ms(*actions: Action, between: Action, rounds: int = 30) -> list[float]:
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, own in zip(actions, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            action()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end))
            between()
    return [statistics.median(own) for own in times]


def capture(action: Action) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
        action()
    with torch.cuda.graph(graph, stream=stream):
        action()
    return graph
