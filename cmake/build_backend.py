"""scikit-build-core, told about the torch that gradaudit will be installed beside.

Installers build in an empty environment, but the extension works only with the very torch that it
was compiled against. So this looks outside, and asks for a torch only if there is none.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

_FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"

# NVIDIA's wheels hold nvcc from this release on.
_FIRST_COMPILER_WHEEL = 13


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_further_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_further_requirements()]


def _beside_torch(hook: Callable[..., str]) -> Callable[..., str]:
    def build_with_torch(*args: Any, **kwargs: Any) -> str:
        if torch := _installed_torch():
            os.environ["TORCH_ROOT"] = str(torch)
        if not _has_nvcc() and (nvcc := _nvcc_of_wheel()):
            os.environ["CUDACXX"] = str(nvcc)
        return hook(*args, **kwargs)

    return build_with_torch


build_wheel = _beside_torch(build.build_wheel)
build_editable = _beside_torch(build.build_editable)


def _further_requirements() -> list[str]:
    torch = _installed_torch()
    requirements = [] if torch else ["torch>=2.11"]
    if _has_nvcc() or os.environ.get("GRADAUDIT_CUDA", "").upper() in ("OFF", "0", "NO", "FALSE"):
        return requirements
    if torch is None:  # The resolver picks the release that torch asks for.
        return [*requirements, f"cuda-toolkit[nvcc,cccl,cudart]>={_FIRST_COMPILER_WHEEL}"]
    cuda = re.search(
        r"^cuda\b.*['\"](\d+)\.(\d+)", (torch / "version.py").read_text(), re.MULTILINE
    )
    if cuda and int(cuda[1]) >= _FIRST_COMPILER_WHEEL:
        return [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={cuda[1]}.{cuda[2]}.*"]
    return []


def _installed_torch() -> Path | None:
    if given := os.environ.get("TORCH_ROOT"):
        return Path(given)
    environment = dict(os.environ)
    # pip isolates a build through these two.
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    for python in _pythons():
        command = [python, "-c", _FIND_TORCH]
        found = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
        if found.strip():
            return Path(found.strip()).parent
    return None


def _pythons() -> Iterator[str]:
    """This one, and if it is a build's own, the installer's and that of the active environment."""
    yield sys.executable
    if not re.search(r"build-env-|/builds-v\d", sys.prefix):
        return
    installer = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().partition(b"\0")[0]
    homes = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    for python in [os.fsdecode(installer), *(f"{home}/bin/python" for home in homes if home)]:
        if Path(python).name.startswith("python") and (path := shutil.which(python)):
            yield path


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
