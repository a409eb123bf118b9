"""Finds the line that overwrites a tensor, by looking at it after every line of Python."""

import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from gradaudit._native import core
from gradaudit._torch import internals, source
from gradaudit._torch.functions import Custom
from gradaudit._torch.settings import syncs_allowed


class WriterSearch:
    def __init__(self, answers: core.Answers) -> None:
        self._answers = answers
        self._watched: tuple[torch.Tensor, torch.Tensor] | None = None  # With its first values.
        self._is_over = False
        self._functions: set[CodeType] = set()
        self._latest: list[tuple[str, int]] = []  # The frames of the line that is running.
        self._thread, self._own_trace = threading.get_ident(), sys.gettrace()

    def watch(self, tensor: torch.Tensor, custom: Custom | None) -> None:
        """Its latest call counts, until a write is seen."""
        if not self._is_over:
            with internals.unobserved():
                self._watched = tensor.detach(), tensor.detach().clone()
            self.join(custom)
            self._latest = self._frames_from(sys._getframe())

    def join(self, custom: Custom | None) -> None:
        """Traces this thread, since a GPU's backward has its own."""
        self._functions.update(
            part.__code__ for part in (custom.code if custom else ()) if hasattr(part, "__code__")
        )
        if self._watched:
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if not source.is_machinery(frame):
                    frame.f_trace = self._on_event
            sys.settrace(self._on_call)

    def close(self) -> None:
        self._watched, self._is_over = None, True
        if threading.get_ident() == self._thread:
            sys.settrace(self._own_trace)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._is_over:
            sys.settrace(None)
        return None if self._is_over or source.is_machinery(frame) else self._on_event

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if not self._watched:
            return None
        now, first = self._watched
        with internals.unobserved(), syncs_allowed():
            is_same = bool(((now == first) | (now.isnan() & first.isnan())).all())
        if is_same:
            self._latest = self._frames_from(frame.f_back if event == "return" else frame)
            return self._on_event
        self._answers.writer = source.user_line(self._latest)
        self.close()
        return None

    def _frames_from(self, frame: FrameType | None) -> list[tuple[str, int]]:
        """A line of a custom function says more than one of its helpers."""
        stack = list(traceback.walk_stack(frame)) if frame else []
        own = [(one, line) for one, line in stack if one.f_code in self._functions]
        return [(one.f_code.co_filename, line) for one, line in own[:1] or stack]
