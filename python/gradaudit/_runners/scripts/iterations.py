"""Decides which update ends an iteration of a script, and so a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from gradaudit._torch.patching import patched
from gradaudit._torch.updates import parameters_of


class Iterations:
    """An iteration is over when each optimizer has had its turn, or one has had a second."""

    def __init__(self) -> None:
        self._due: WeakSet[Optimizer] = WeakSet()
        self._done: WeakSet[Optimizer] = WeakSet()
        self.has_optimizer = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        construct = Optimizer.__init__

        @wraps(construct)
        def constructing(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._due.add(optimizer)
            self.has_optimizer = True

        with patched(Optimizer, "__init__", constructing):
            yield

    def ends_with(self, optimizer: Optimizer) -> bool:
        """Notes its turn. One that missed a round is not waited for until it has stepped again."""
        self.has_optimizer = True
        if optimizer in self._done:
            self._due &= self._done
            return True
        self._done.add(optimizer)
        self._due.add(optimizer)
        # Of those that share parameters, one wraps the other, or has replaced it.
        updated = {id(p) for done in self._done for p in parameters_of(done)}
        return not any(_is_waiting(other, updated) for other in self._due - self._done)

    def begin(self) -> None:
        self._done.clear()

    @property
    def has_updated(self) -> bool:
        return bool(self._done)


def _is_waiting(optimizer: Optimizer, updated: set[int]) -> bool:
    return any(p.requires_grad and id(p) not in updated for p in parameters_of(optimizer))
