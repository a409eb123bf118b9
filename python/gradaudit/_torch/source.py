"""Finds the user's own lines among frames."""

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from types import FrameType

import torch

from gradaudit._native import core

PACKAGE = Path(__file__).parents[1]


class _Owner(IntEnum):
    USER = 0
    LIBRARY = 1
    MACHINERY = 2  # torch, gradaudit and Python itself.


@functools.cache
def _owner(filename: str) -> _Owner:
    path = Path(filename)
    if any(map(path.is_relative_to, (Path(torch.__file__).parent, PACKAGE))):
        return _Owner.MACHINERY
    if filename.startswith("<eval_with_key>") or "torchinductor_" in filename:  # Compiled code.
        return _Owner.MACHINERY
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _Owner.LIBRARY
    if filename.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib")):
        return _Owner.MACHINERY
    return _Owner.USER


def user_line(frames: Iterable[tuple[str, int]]) -> core.Source | None:
    """The first of `frames` (innermost first) in the user's files, or else in a library's."""
    best = min(frames, key=lambda frame: _owner(frame[0]), default=None)
    if best is None or _owner(best[0]) is _Owner.MACHINERY:
        return None
    return core.Source(shown(best[0]), best[1], encodable(linecache.getline(*best).strip()))


def is_users_file(filename: str) -> bool:
    return _owner(filename) is _Owner.USER


def is_machinery_file(filename: str) -> bool:
    return _owner(filename) is _Owner.MACHINERY


def is_users_frame(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def is_machinery(frame: FrameType) -> bool:
    return is_machinery_file(frame.f_code.co_filename)


def calling_line() -> core.Source | None:
    return user_line((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def depth_of_user() -> int:
    """The caller's `stacklevel` for the first frame that is neither torch's nor ours."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((n for n, frame in enumerate(frames, 1) if not is_machinery(frame)), 1)


def is_users(folder: str) -> bool:
    path = Path(folder).absolute()
    return path.is_dir() and _owner(str(path / "any.py")) is _Owner.USER


def shown(filename: str) -> str:
    """Relative to the working directory, if it lies within that."""
    return _shown(filename, os.getcwd())  # noqa: PTH109


@functools.lru_cache(1024)
def _shown(filename: str, here: str) -> str:
    path = Path(filename)
    return encodable(str(path.relative_to(here) if path.is_relative_to(here) else path))


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on, or all of it if there is none."""
    start = error.__traceback__
    frames = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(start)]
    outside = (i for i, name in enumerate(frames) if _owner(name) is not _Owner.MACHINERY)
    for _ in range(next(outside, 0)):
        start = start.tb_next if start else None
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()


def encodable(text: str) -> str:
    """File names and messages may hold surrogates, which the core's UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
