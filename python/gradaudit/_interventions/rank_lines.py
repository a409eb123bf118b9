"""Notes the lines of a rank that reduce or scale gradients, and collectives that miss their aim."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._torch import internals, source
from gradaudit._torch.ops import Call, HandingMode
from gradaudit._torch.updates import UpdateListener

_COPIES = ("clone", "_to_copy")
_SCALINGS = ("mul_", "div_", "_foreach_mul_", "_foreach_div_")


class _Lines(StepListener, UpdateListener):
    """Those of the latest step."""

    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self.step_begins(0)

    def step_begins(self, step: int) -> None:
        self._is_updating = False
        self._copies: WeakSet[torch.UntypedStorage] = WeakSet()
        # By storage. Each keeps its tensor, so that no other takes that number.
        self._unread: dict[int, tuple[torch.Tensor, core.Source | None]] = {}
        self._before_backward: core.Source | None = None
        self._outside_autograd: core.Source | None = None
        self._reduction: core.Source | None = None
        self._scaling: core.Source | None = None

    def step_ends(self) -> None:
        self._run.facts.lines = core.RankLines(
            outside_autograd=self._outside_autograd,
            unused_result=next((line for _, line in self._unread.values()), None),
            reduction=self._reduction,
            scaling=self._scaling,
        )

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self._is_updating = True

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self._is_updating = is_nested

    def handle(self, call: Call) -> Any:
        if call.namespace == "gradaudit":
            return call.run()
        tensors = [tensor for tensor in call.tensors() if internals.has_values(tensor)]
        storages = set(map(shim.storage_id, tensors))
        if internals.is_in_backward():
            self._outside_autograd = self._outside_autograd or self._before_backward
        if call.namespace == "c10d":
            self._note_collective(call, tensors, storages)
        elif len(storages) > 1 or not call.writes:  # A division in its own place is no use of it.
            self._unread = {key: kept for key, kept in self._unread.items() if key not in storages}
        if call.name in _SCALINGS and self._are_of_gradients(storages):
            self._scaling = source.calling_line()
        result = call.run()
        if call.name in _COPIES and internals.has_values(result):
            self._copies.add(result.untyped_storage())
        return result

    def _note_collective(self, call: Call, tensors: list[torch.Tensor], storages: set[int]) -> None:
        line = source.calling_line()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._before_backward = line
        if self._are_of_gradients(storages):
            self._reduction = line
        elif call.name == "allreduce_" and tensors and all(map(self._is_copy, tensors)):
            self._unread[shim.storage_id(tensors[0])] = tensors[0], line

    def _is_copy(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._copies

    def _are_of_gradients(self, storages: set[int]) -> bool:
        if self._is_updating:
            return False
        watcher = self._run.watcher
        gradients = (watcher.gradients.of(leaf) for _, leaf in watcher.parameters())
        parts = (internals.local_part(grad) for grad in gradients if grad is not None)
        return any(internals.has_values(one) and shim.storage_id(one) in storages for one in parts)


@contextmanager
def noting_rank_lines(run: OpenRun) -> Iterator[None]:
    lines = _Lines(run)
    run.step_listeners.append(lines)
    run.updates.listeners.append(lines)
    with HandingMode(lines.handle, skips_views=True).without_compiler():
        yield
