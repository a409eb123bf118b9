"""Writes files whole or not at all."""

import os
import shutil
from pathlib import Path


def write_text(target: Path, text: str) -> None:
    """A write that fails leaves an old file as it was. A link stays, and its target is written."""
    if target.exists() and not target.is_file():  # Such as a named pipe.
        target.write_text(text + "\n", encoding="utf-8")
        return
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".gradaudit-{os.getpid()}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
