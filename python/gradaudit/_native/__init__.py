"""Loads the extension, once it is known to fit the installed torch."""

import torch

from gradaudit._build import TORCH_VERSION
from gradaudit._native.installation import rebuild_command

# The extension uses torch's C++ internals, so any other build could crash rather than raise.
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"gradaudit was built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed. Build it again with: {rebuild_command()}"
    )

from gradaudit import _core as core

__all__ = ["core"]
