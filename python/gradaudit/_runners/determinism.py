"""Turns on PyTorch's deterministic algorithms for a run, as far as the config says."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.setup import Setup
from gradaudit._torch import compiler, settings

_NOT_DETERMINISTIC = "does not have a deterministic implementation"
_CHANGE = "deterministic algorithms are on"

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


@contextmanager
def deterministic(setup: Setup, run: OpenRun) -> Iterator[None]:
    with ExitStack() as stack:
        users = settings.determinism()
        stack.callback(settings.set_determinism, users)
        stack.enter_context(compiler.determinism_restored())
        if setup.determinism != "off":
            _turn_on(setup, run, users, stack)
        yield


def _turn_on(setup: Setup, run: OpenRun, users: settings.Determinism, stack: ExitStack) -> None:
    is_strict = setup.determinism == "strict"
    if not users.is_on:
        run.changed.add(_CHANGE)
    if not is_strict:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", f".*{_NOT_DETERMINISTIC}")
    # Filling adds kernels, and would hide reads of memory that nothing has written.
    until_compiled = stack.enter_context(ExitStack())
    filling: Any = torch.utils.deterministic
    until_compiled.callback(
        setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory
    )
    filling.fill_uninitialized_memory = False
    if setup.config.deterministic == core.Determinism.ON:
        torch.use_deterministic_algorithms(True)
        return
    settings.set_determinism(settings.Determinism(True, only_warns=not is_strict))
    if run.is_reference:
        return

    # Inductor makes other code under the setting, so a run that compiles gets the user's own back.
    wishes = [users]

    def note(wish: settings.Determinism) -> None:
        if not compiler.is_tracing_higher_order_op():  # Dynamo only puts back what it found.
            wishes.append(wish)

    def hand_back() -> None:
        if not wishes:
            return
        until_compiled.close()
        wish = wishes[-1]
        wishes.clear()
        settings.set_determinism(wish)
        run.changed.discard(_CHANGE)
        if not wish.is_on and is_strict and setup.device.type == "cuda":
            _keep_attention_kernel(run, stack)

    until_compiled.enter_context(settings.noting_determinism(note))
    stack.enter_context(compiler.before_compiles(hand_back))


def _keep_attention_kernel(run: OpenRun, stack: ExitStack) -> None:
    """The strict reference cannot use cuDNN's attention, which draws other dropout masks."""
    backend: Any = torch.backends.cuda
    if backend.cudnn_sdp_enabled() and backend.flash_sdp_enabled():
        backend.enable_cudnn_sdp(False)
        stack.callback(backend.enable_cudnn_sdp, True)
        run.changed.add("attention has the reference's kernels, and not cuDNN's")
