"""Loads the extension, once it is known to fit the installed torch."""

import torch

from gradaudit._build import TORCH_VERSION

# The extension uses torch's C++ internals, so any other build could crash rather than raise.
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"gradaudit was built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
        "installed. Build it again, in its checkout, with: "
        "pip install --no-build-isolation --no-deps --force-reinstall ."
    )

from gradaudit import _core as core

__all__ = ["core"]
