"""The object that the user's loop is a function of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch

from gradaudit._errors import ConfigError
from gradaudit._probes.probe import require_tensor_and_name
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import internals

_Function = TypeVar("_Function")
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


class Run:
    """One run of a training loop. `gradaudit.audit` makes these."""

    def __init__(self, run: OpenRun) -> None:
        self._run = run

    @property
    def device(self) -> torch.device:
        """The device under audit."""
        return self._run.device

    @property
    def is_reference(self) -> bool:
        """True in the eager runs. Loops that capture by themselves branch on it."""
        if not torch.compiler.is_dynamo_compiling():  # The eager run will ask too.
            self._run.asked_role = True
        return self._run.is_reference

    @property
    def rank(self) -> int:
        """This process's rank in this run; 0 without ranks."""
        return internals.own_rank()

    @property
    def world_size(self) -> int:
        """The number of ranks in this run, which may be another in the reference."""
        return torch.distributed.get_world_size() if internals.has_other_ranks() else 1

    def watch(self, /, *objects: Any, **named: Any) -> None:
        """Attaches probes to modules, optimizers, tensors and anything with a `state_dict()`.

        Call it before any capture. A keyword becomes the prefix of its sites' names.
        """
        self._run.watch([*(("", thing) for thing in objects), *named.items()])

    def capture(self, fn: _Function) -> _Function:
        """The function or module under the backend; in a reference run it stays eager."""
        if not callable(fn):
            raise ConfigError(f"run.capture needs a function or module; got {type(fn).__name__}")
        return cast(_Function, self._run.capture(fn))

    def probe(self, tensor: _Tensor, name: str) -> _Tensor:
        """Probes one more tensor and its gradient, and returns the same tensor."""
        require_tensor_and_name(tensor, name)
        self._run.sites.probe(tensor, name)
        return tensor

    @contextmanager
    def step(self) -> Iterator[None]:
        """Marks one iteration. What probes see outside a step is discarded."""
        self.begin_step()
        try:
            yield
        except BaseException:
            self._run.steps.abandon()
            raise
        self.end_step()

    def begin_step(self) -> None:
        """Enters `step()`, for loops that only have callbacks."""
        self._run.begin_step()

    def end_step(self) -> None:
        """Leaves `step()`."""
        self._run.end_step()
