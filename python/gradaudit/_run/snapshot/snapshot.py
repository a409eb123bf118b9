"""All that a step may change, at one moment."""

from collections.abc import Iterable
from typing import Any

import torch

from gradaudit._run.snapshot.memory import Memory
from gradaudit._run.snapshot.objects import Objects, Reach, default_generators
from gradaudit._torch import internals, tree
from gradaudit._torch.settings import syncs_allowed, wait_for_gpus

_SMALL = 1 << 16  # Elements.
_MOST_SMALL = 2000


class Snapshot:
    """What a kernel may write unseen is copied at once: weights that learn, their gradients,
    buffers, optimizers' state, small tensors and `given`. Any other waits for a `Journal`."""

    def __init__(
        self, roots: Iterable[Any], reach: Reach, given: list[torch.Tensor], *, on_host: bool
    ) -> None:
        wait_for_gpus()
        self._objects = objects = Objects([*roots, *default_generators()], reach)
        leaves = [t for t in objects.tensors if t.is_leaf and not torch.nn.parameter.is_lazy(t)]
        self._grads = [(leaf, leaf.grad, leaf.requires_grad) for leaf in leaves]
        at_once = [*given, *(leaf for leaf in leaves if leaf.requires_grad)]
        at_once += [grad for _, grad, _ in self._grads if grad is not None]
        at_once += [part for leaf in leaves for part in tree.tensors(vars(leaf), depth=1)]
        for module in objects.modules:
            at_once += [part for _, part in internals.own_buffers(module) if part is not None]
        for optimizer in objects.optimizers:
            at_once += tree.tensors(optimizer.state)
        at_once += [t for t in leaves if t.numel() <= _SMALL][:_MOST_SMALL]
        self.memory = Memory(on_host=on_host)
        self.memory.bind(objects.tensors)
        with syncs_allowed():
            self.memory.save(at_once)
        wait_for_gpus()

    def restore(self) -> None:
        wait_for_gpus()
        with syncs_allowed():
            self.memory.restore()
        self._objects.restore()
        for leaf, grad, requires_grad in self._grads:
            if leaf.requires_grad != requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.grad is not grad:
                leaf.grad = grad
        torch.clear_autocast_cache()
        wait_for_gpus()
