"""scikit-build-core, which also asks for NVIDIA's compiler where the machine has none."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

# The oldest that NVIDIA has wheels of, since a newer one needs a newer driver.
_COMPILER = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_further_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_further_requirements()]


def _with_nvcc(hook: Callable[..., str]) -> Callable[..., str]:
    def build_with_nvcc(*args: Any, **kwargs: Any) -> str:
        if not _has_nvcc() and (nvcc := _nvcc_of_wheel()):
            os.environ["CUDACXX"] = str(nvcc)
        return hook(*args, **kwargs)

    return build_with_nvcc


build_wheel = _with_nvcc(build.build_wheel)
build_editable = _with_nvcc(build.build_editable)


def _further_requirements() -> list[str]:
    is_for_cpu = os.environ.get("GRADAUDIT_CUDA", "").upper() in ("OFF", "0", "NO", "FALSE")
    return [] if is_for_cpu or _has_nvcc() else [_COMPILER]


def _has_nvcc() -> bool:
    """Where Cuda.cmake looks, and new enough for C++20."""
    if os.environ.get("CUDACXX"):
        return True
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [
        *(f"{home}/bin" for home in homes if home),
        *os.get_exec_path(),
        "/usr/local/cuda/bin",
    ]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    said = (
        subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    )
    release = re.search(r"release (\d+)\.(\d+)", said)
    return release is not None and (int(release[1]), int(release[2])) >= (12, 4)


def _nvcc_of_wheel() -> Path | None:
    return next(
        (path for entry in sys.path for path in Path(entry).glob("nvidia/cu*/bin/nvcc")), None
    )
