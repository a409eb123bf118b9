"""Tells the core where this rank's state and gradients lie in the whole tensors."""

import torch

from gradaudit._native import core
from gradaudit._run.watching.names import Named
from gradaudit._torch import dtensors, internals


class Placer:
    def __init__(self, tracer: core.Tracer, placing: core.Placing, config: core.Config) -> None:
        self._tracer = tracer
        self._placing = placing
        self._config = config
        self._rank, self._ranks = internals.launched_as()
        self._found = placing.parts_of(self._rank)

    def place(self, name: str, kind: int, tensor: torch.Tensor) -> None:
        """Before the tensor is probed."""
        if torch.nn.parameter.is_lazy(tensor):
            return
        shape = list(internals.local_part(tensor).shape)
        if internals.is_distributed(tensor):
            options = [dtensors.placement_of(tensor)]
        else:
            # An optimizer's state is "weight:exp_avg", perhaps behind the optimizer's keyword.
            owner = name.rpartition(":")[0]
            options = [self._found.get(key) for key in (name, owner, owner.partition(".")[2])]
            options.append(self._by_rule(name, shape))
            options.append(core.Placement.of_whole(shape) if self._placing.takes_whole else None)
        fitting = (one for one in options if one is not None and one.shape == shape)
        self._tracer.place(name, kind, next(fitting, None))

    def cuts_of(self, state: Named) -> Named:
        """The parts of it that the plan asks for."""
        cuts, parts = self._placing.cuts, []
        for name, tensor in state:
            for number, placement in enumerate(cuts.get(name, ())):
                part = internals.local_part(tensor).detach()
                if list(part.shape) != placement.whole:
                    continue
                for dim, segments in enumerate(placement.segments):
                    slices = [part.narrow(dim, *segment) for segment in segments or [(0, 0)]]
                    part = torch.cat(slices, dim) if len(slices) > 1 else slices[0]
                parts.append((f"{name}:part{number}", part))
        return parts

    def _by_rule(self, name: str, shape: list[int]) -> core.Placement | None:
        dim = self._config.split_dim(name)
        if dim is None or dim >= len(shape):
            return None
        whole, segments = list(shape), [[(0, size)] for size in shape]
        whole[dim] *= self._ranks
        segments[dim] = [(self._rank * shape[dim], shape[dim])]
        return core.Placement(whole, segments)
