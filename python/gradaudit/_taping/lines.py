"""Finds the line behind the op that is being dispatched."""

import functools
import inspect
import linecache
from dataclasses import dataclass
from pathlib import Path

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


class Lines:
    def __init__(self) -> None:
        self._user_line = functools.cache(_source.user_line)
        self._of_nodes: dict[int, core.Source | None] = {}  # The forward lines of autograd nodes.
        self._latest: core.Source | None = None

    def here(self) -> core.Source | None:
        return self._user_line(_stack())

    def of_current_op(self) -> Place:
        frames = _stack()
        node = _torch.running_node()
        source = self._user_line(frames)
        # Checkpointing runs forwards within the backward.
        is_forward = node is None or any(map(_torch.is_autograd_callback, frames))
        if source is not None and is_forward:
            self._latest = source
            self._of_nodes.setdefault(_torch.newest_node_number(), source)
        if node is not None and source is None:
            name, number = node
            return Place(self._of_nodes.get(number, self._latest), name, in_backward=True)
        origin = next((f"{file}:{line}" for file, line in frames), "")
        return Place(source, origin, not is_forward or any(map(_calls_hook, frames[1:])))


def _stack() -> tuple[Frame, ...]:
    """The program's frames, innermost first; in a backward, only those that it has called."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None and not _torch.starts_backward(frame.f_code):
        file = frame.f_code.co_filename
        if not file.startswith(_OUR_FOLDER) and not _torch.is_dispatch_plumbing(file):
            frames.append((file, frame.f_lineno))
        frame = frame.f_back
    return tuple(frames)


@functools.cache
def _calls_hook(frame: Frame) -> bool:
    return _torch.runs_hooks(frame[0]) and "hook(" in linecache.getline(*frame)
