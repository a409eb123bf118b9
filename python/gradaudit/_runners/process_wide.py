"""The process-wide settings of a run, and their way back."""

import itertools
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from gradaudit._run.open_run import OpenRun
from gradaudit._runners.determinism import deterministic
from gradaudit._runners.setup import Setup
from gradaudit._torch import settings


def seed(value: int) -> None:
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value % 2**32)


@contextmanager
def for_one_run(setup: Setup, run: OpenRun) -> Iterator[None]:
    with ExitStack() as stack:
        # A script may yet choose its GPUs, which it cannot once CUDA has started.
        if setup.device.type == "cuda" and (
            not run.facts.is_script or ":" in setup.config.device.text
        ):
            stack.enter_context(torch.cuda.device(setup.device))
            # A failed capture leaves its stream current.
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream(setup.device))
        _restore_generators(stack)
        stack.enter_context(deterministic(setup, run))
        # What one run changes must not reach the next.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(os.chdir, Path.cwd())
        seed(setup.config.seed)
        yield


@contextmanager
def lazy_modules_apart(run: OpenRun, audit_seed: int) -> Iterator[None]:
    """Dynamo initialises a lazy module as it traces, and then rewinds the generators. So that the
    draws after it are the same with and without that, no initialisation takes any of them."""
    numbers = itertools.count(1)

    @contextmanager
    def apart() -> Iterator[None]:
        run.changed.add("lazy modules are initialised from seeds of their own")
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            value = (audit_seed + next(numbers)) % 2**64
            for generator in [
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ]:
                generator.manual_seed(value)
            yield

    with settings.around_lazy_initialisation(apart):
        yield


def _restore_generators(stack: ExitStack) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:
        stack.enter_context(settings.queued_seeds_restored())
