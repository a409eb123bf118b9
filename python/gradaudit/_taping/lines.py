"""Finds the line behind the op that is being dispatched."""

import linecache
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from gradaudit import _source, _torch
from gradaudit._native import core

Frame = tuple[str, int]

_OUR_FOLDER = str(Path(__file__).parents[1])


@dataclass
class Place:
    source: core.Source | None
    origin: str
    in_hook: bool = False
    in_backward: bool = False


class _Stack(NamedTuple):
    """What a stack of frames says of the ops that it calls."""

    source: core.Source | None
    origin: str
    is_autograd_callback: bool
    calls_hook: bool
    codes: list[CodeType]  # Held, so that their ids stay theirs.


class Lines:
    def __init__(self) -> None:
        self._stacks: dict[tuple[int, ...], _Stack] = {}  # A model's layers repeat a few.
        self._of_nodes: dict[int, core.Source | None] = {}  # The forward lines of autograd nodes.
        self._latest: core.Source | None = None

    def here(self) -> core.Source | None:
        return self._stack().source

    def of_current_op(self) -> Place:
        stack = self._stack()
        node = _torch.running_node()
        # Checkpointing runs forwards within the backward.
        is_forward = node is None or stack.is_autograd_callback
        if stack.source is not None and is_forward:
            self._latest = stack.source
            self._of_nodes.setdefault(_torch.newest_node_number(), stack.source)
        if node is not None and stack.source is None:
            name, number = node
            return Place(self._of_nodes.get(number, self._latest), name, in_backward=True)
        return Place(stack.source, stack.origin, not is_forward or stack.calls_hook)

    def _stack(self) -> _Stack:
        calls = _calls()
        key = (*[id(call.f_code) for call in calls], *[call.f_lasti for call in calls])
        if key not in self._stacks:
            frames = [(call.f_code.co_filename, call.f_lineno) for call in calls]
            frames = [frame for frame in frames if _is_the_programs(frame[0])]
            self._stacks[key] = _Stack(
                _source.user_line(frames),
                next((f"{file}:{line}" for file, line in frames), ""),
                any(map(_torch.is_autograd_callback, frames)),
                any(map(_calls_hook, frames[1:])),
                [call.f_code for call in calls],
            )
        return self._stacks[key]


def _calls() -> list[FrameType]:
    """The frames from the caller's caller outwards; in a backward, those that it has called."""
    calls = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _torch.BACKWARD_START:
        calls.append(frame)
        frame = frame.f_back
    return calls


def _is_the_programs(file: str) -> bool:
    return not file.startswith(_OUR_FOLDER) and not _torch.is_dispatch_plumbing(file)


def _calls_hook(frame: Frame) -> bool:
    return _torch.runs_hooks(frame[0]) and "hook(" in linecache.getline(*frame)
