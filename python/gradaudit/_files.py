"""Writes files whole or not at all."""

import os
from pathlib import Path


def write_text(target: Path, text: str) -> None:
    """A write that fails leaves an old file as it was."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
