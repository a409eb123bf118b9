"""The process-wide settings of a run, and their way back."""

import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from gradaudit._native import core
from gradaudit._runners.setup import Setup

_NOT_DETERMINISTIC = "does not have a deterministic implementation"

_Result = TypeVar("_Result")


def with_determinism(setup: Setup, work: Callable[[Setup], _Result]) -> _Result:
    """Under `auto`, strict comes first, because some kernels are deterministic only then."""
    try:
        return work(setup)
    except RuntimeError as error:
        is_auto = setup.config.deterministic == core.Determinism.AUTO
        if not is_auto or _NOT_DETERMINISTIC not in str(error):
            raise
    return work(dataclasses.replace(setup, determinism="where possible"))


def seed(value: int) -> None:
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value % 2**32)


@contextmanager
def for_one_run(setup: Setup, *, is_script: bool) -> Iterator[None]:
    with ExitStack() as stack:
        # A script may yet choose its GPUs, which it cannot once CUDA has started.
        if setup.device.type == "cuda" and (not is_script or ":" in setup.config.device.text):
            stack.enter_context(torch.cuda.device(setup.device))
            # A failed capture leaves its stream current.
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream(setup.device))
        _restore_generators(stack)
        _set_determinism(stack, setup)
        # What one run changes must not reach the next.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        seed(setup.config.seed)
        yield


def _restore_generators(stack: ExitStack) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _set_determinism(stack: ExitStack, setup: Setup) -> None:
    stack.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if setup.determinism == "off":
        return
    torch.use_deterministic_algorithms(True, warn_only=setup.determinism == "where possible")
    if setup.determinism == "where possible":
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", f".*{_NOT_DETERMINISTIC}")
    # Filling adds kernels, and would hide reads of memory that nothing has written.
    settings: Any = torch.utils.deterministic
    stack.callback(
        setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory
    )
    settings.fill_uninitialized_memory = False
