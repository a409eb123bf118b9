"""Loads the shim that fits the installed torch, and builds it if the package has none."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gradaudit._errors import InstallationError
from gradaudit._native import building

__all__ = ["shim"]

_NAME = "gradaudit._shim"


def _find() -> Path:
    """A shim uses torch's C++ internals, so beside any other release it could crash."""
    version = str(torch.__version__)
    if tuple(map(int, version.split(".")[:2])) < (2, 11):
        raise InstallationError(f"gradaudit needs torch 2.11 or later, and this is {version}")
    included = building.SHIMS / version.partition("+")[0] / building.FILE
    if included.exists():
        return included
    return building.cached_shim(Path(torch.__file__).parent, version, torch.version.git_version)


if TYPE_CHECKING:
    from gradaudit import _shim as shim
else:
    _spec = spec_from_file_location(_NAME, _find())
    shim = sys.modules[_NAME] = module_from_spec(_spec)
    _spec.loader.exec_module(shim)
