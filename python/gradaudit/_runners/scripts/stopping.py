"""Stops a script that catches every exception."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gradaudit._errors import StopLoop


class Stopper:
    def __init__(self) -> None:
        self._outermost: FrameType | None = None  # Of the script's callers, while it runs.
        self.has_stopped = False

    @contextmanager
    def around(self, caller: FrameType) -> Iterator[None]:
        self._outermost = caller
        try:
            yield
        finally:
            self._outermost = None
        if self.has_stopped:
            raise StopLoop

    def stop(self) -> StopLoop:
        """An exception to raise. If the script drops it, its next line raises another."""
        self.has_stopped = True
        return _Insistent(self)

    def insist(self) -> None:
        if self._outermost is None:
            return
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not self._outermost:
            frame.f_trace = self._trace
            frame = frame.f_back
        sys.settrace(lambda *_: None)  # A frame's own trace function is called only under one.

    def _trace(self, _frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line" and self._outermost is not None:
            raise self.stop()
        return self._trace


class _Insistent(StopLoop):
    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper

    def __del__(self) -> None:
        self._stopper.insist()
