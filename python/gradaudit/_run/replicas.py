"""Which ranks should hold the same copy of a parameter."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._torch import internals
from gradaudit._torch.patching import patched


class Replicas:
    def __init__(self) -> None:
        self._leaders: Any = WeakIdKeyDictionary()
        self.has_comm_hook = False
        self.may_drift = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The loop may watch the module alone, and never show us its wrapper."""
        construct = DistributedDataParallel.__init__

        def noting(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            construct(wrapper, *args, **kwargs)
            leader = min(dist.get_process_group_ranks(wrapper.process_group))
            for name, parameter in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore:
                    self._leaders[parameter] = leader

        noting.__wrapped__ = construct  # type: ignore[attr-defined]
        register = DistributedDataParallel.register_comm_hook

        def registering(wrapper: Any, state: Any, hook: Any) -> None:
            from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
                PostLocalSGDState,
            )

            register(wrapper, state, hook)
            self.has_comm_hook = True
            if isinstance(state, PostLocalSGDState):  # Its replicas drift apart on purpose.
                self.may_drift = True
                for parameter in wrapper.module.parameters():
                    self._leaders.pop(parameter, None)

        with (
            patched(DistributedDataParallel, "__init__", noting),
            patched(DistributedDataParallel, "register_comm_hook", registering),
        ):
            yield

    def leaders(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        """For each replicated parameter, the lowest rank that has this rank's copy."""
        found = {
            name: _leader_of(leaf) if internals.is_distributed(leaf) else self._leaders.get(leaf)
            for name, leaf in parameters
        }
        return {name: leader for name, leader in found.items() if leader is not None}


def _leader_of(tensor: Any) -> int | None:
    replicated = [placement.is_replicate() for placement in tensor.placements]
    here = tensor.device_mesh.get_coordinate()
    if here is None or not any(replicated):
        return None
    first = tuple(0 if is_copy else i for i, is_copy in zip(here, replicated, strict=True))
    return int(tensor.device_mesh.mesh[first])
