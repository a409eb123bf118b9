"""Finds the line behind the op that is being dispatched."""

import linecache
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._torch import internals, source

Frame = tuple[str, int]

_OUR_FOLDER = str(source.PACKAGE)


class _Stack(NamedTuple):
    caller: shim.Caller
    source: core.Source | None
    codes: list[CodeType]  # Its key holds only while they live.


class Lines:
    def __init__(self) -> None:
        self._known: dict[bytes, _Stack] = {}  # A model's layers repeat a few.

    def caller(self) -> shim.Caller:
        return self._stack().caller

    def source(self) -> core.Source | None:
        return self._stack().source

    def _stack(self) -> _Stack:
        key = shim.stack_key(internals.BACKWARD_START)
        if key not in self._known:
            calls = _calls()
            frames = [(call.f_code.co_filename, call.f_lineno) for call in calls]
            frames = [frame for frame in frames if _is_the_programs(frame[0])]
            own = source.user_line(frames)
            caller = shim.Caller(
                (own.file, own.line, own.code) if own else None,
                next((f"{file}:{line}" for file, line in frames), ""),
                any(map(internals.is_autograd_callback, frames)),
                any(map(_calls_hook, frames[1:])),
            )
            self._known[key] = _Stack(caller, own, [call.f_code for call in calls])
        return self._known[key]


def _calls() -> list[FrameType]:
    """The frames from the caller's caller outwards; in a backward, those that it has called.

    The caller's own frame would hold itself, and with it every tensor on the stack.
    """
    calls = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not internals.BACKWARD_START:
        calls.append(frame)
        frame = frame.f_back
    return calls


def _is_the_programs(file: str) -> bool:
    return not file.startswith(_OUR_FOLDER) and not internals.is_dispatch_plumbing(file)


def _calls_hook(frame: Frame) -> bool:
    return internals.runs_hooks(frame[0]) and "hook(" in linecache.getline(*frame)
