"""The private names behind PyTorch's process-wide settings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from gradaudit._torch.patching import patched

_set_determinism = torch._C._set_deterministic_algorithms


class Determinism(NamedTuple):
    is_on: bool
    only_warns: bool


def determinism() -> Determinism:
    return Determinism(
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def set_determinism(setting: Determinism) -> None:
    """Unlike `torch.use_deterministic_algorithms`, it leaves Inductor's setting alone."""
    _set_determinism(setting.is_on, warn_only=setting.only_warns)


def noting_determinism(note: Callable[[Determinism], None]) -> AbstractContextManager[None]:
    """Tells `note` what anything but `set_determinism` sets."""

    def setting(mode: bool, *, warn_only: bool = False) -> None:
        _set_determinism(mode, warn_only=warn_only)
        note(Determinism(mode, warn_only))

    return patched(torch._C, "_set_deterministic_algorithms", setting)


@contextmanager
def queued_seeds_restored() -> Iterator[None]:
    """Until CUDA starts, its latest seed waits in a queue."""
    queue: Any = torch.cuda._lazy_seed_tracker
    before = dict(vars(queue))
    try:
        yield
    finally:
        vars(queue).update(before)
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
            for seed, _ in filter(None, queue.get_calls()):
                seed()


def around_lazy_initialisation(
    context: Callable[[], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """For the lazy modules that are made meanwhile."""
    initialise = LazyModuleMixin._infer_parameters

    def initialising(*args: Any, **kwargs: Any) -> Any:
        with context():
            return initialise(*args, **kwargs)

    return patched(LazyModuleMixin, "_infer_parameters", initialising)


def wait_for_gpus() -> None:
    """For each device that this process uses."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch._C._cuda_hasPrimaryContext(index):
            with syncs_allowed():
                torch.cuda.synchronize(index)


@contextmanager
def syncs_allowed() -> Iterator[None]:
    """`torch.cuda.set_sync_debug_mode` is meant for the loop's own syncs."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
