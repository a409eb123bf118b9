"""Keeps small tensors until many can be measured at once: their cost is that of the calls."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext

import torch

from gradaudit._interventions.following import measuring
from gradaudit._native import core

# Elements.
_MOST_OF_ONE = 1 << 21
_MOST_OF_ALL = 1 << 24

_Batch = list[tuple[core.Measurement, measuring.Sides]]


class Backlog:
    """A measurement reaches `done` only once it is complete, and keeps its place in the order."""

    def __init__(self, done: list[core.Measurement]) -> None:
        self._done = done
        self._made: list[core.Measurement] = []
        self._batches: dict[tuple[torch.cuda.Stream | None, Hashable], _Batch] = defaultdict(list)
        self._elements = 0

    @staticmethod
    def takes(tensor: torch.Tensor) -> bool:
        return tensor.numel() <= _MOST_OF_ONE

    def put_off(self, made: core.Measurement, sides: measuring.Sides) -> None:
        own, residual = sides.own, sides.residual
        if self._elements + own.numel() > _MOST_OF_ALL:
            self.work_off()
        kept = sides._replace(
            own=own.clone(), residual=None if residual is None else residual.clone()
        )
        stream = torch.cuda.current_stream(own.device) if own.is_cuda else None
        self._batches[stream, sides.form].append((made, kept))
        self._elements += own.numel()

    def add(self, made: core.Measurement) -> None:
        self._made.append(made)

    def work_off(self) -> None:
        # The threads of a backward on several devices may add others meanwhile.
        made, batches = self._made, self._batches
        self._made, self._batches, self._elements = [], defaultdict(list), 0
        for (stream, _), batch in batches.items():
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                measuring.measure_alike(batch)
        self._done += made
