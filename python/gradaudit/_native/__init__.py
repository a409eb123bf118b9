"""The core, which needs no torch. `shims` has the part that does."""

from gradaudit import _core as core

__all__ = ["core"]
