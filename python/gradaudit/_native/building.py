"""Builds a shim for a torch that the package has none for.

`torch.utils.cpp_extension.load` would need ninja on the PATH, and setuptools.
"""

import fcntl
import os
import shlex
import subprocess
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from gradaudit._build import BUILD_ID
from gradaudit._errors import InstallationError
from gradaudit._native import core

_HOME = Path(core.__file__).parent

# A shim calls the core through C++ headers, so its folder is named for their hash.
SHIMS = _HOME / "_shims" / BUILD_ID
FILE = f"_shim{EXTENSION_SUFFIXES[0]}"

_FLAGS = "-std=c++20 -O2 -DNDEBUG -DAT_PER_OPERATOR_HEADERS -fopenmp -fvisibility=hidden -fPIC -w"
_ERROR_LINES = 30


def cached_shim(torch_folder: Path, version: str, commit: str) -> Path:
    """Of processes that start together, one builds it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    target = cache / "gradaudit" / BUILD_ID / f"{version}-{commit[:12]}" / FILE
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                print(
                    f"gradaudit: building its shim for torch {version} in {target.parent}. "
                    "This happens once, and takes a minute or two.",
                    file=sys.stderr,
                )
                _build(torch_folder, target)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InstallationError(_advice(version, error)) from None
    return target


def _build(torch_folder: Path, target: Path) -> None:
    """As one unit, since torch's headers take most of the time."""
    sources = SHIMS / "source"
    unit = "".join(
        f'#include "{path.relative_to(sources)}"\n' for path in sorted(sources.rglob("*.cpp"))
    )
    headers = [
        sources,
        torch_folder / "include",
        torch_folder / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    draft = target.with_suffix(f".{os.getpid()}")
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_FLAGS.split(),
        *(f"-I{folder}" for folder in headers),
        *("-shared", "-o", str(draft), "-x", "c++", "-"),
        # These are loaded before the shim, so it needs no path to them.
        *(f"-L{_HOME}", "-lgradaudit_core"),
        *(f"-L{torch_folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    subprocess.run(
        command, input=unit, capture_output=True, text=True, errors="replace", check=True
    )
    draft.replace(target)


def _advice(version: str, error: OSError | subprocess.CalledProcessError) -> str:
    said = str(error) if isinstance(error, OSError) else error.stderr
    releases = sorted(path.parent.name for path in SHIMS.glob(f"*/{FILE}"))
    return "\n".join(
        [
            f"gradaudit could not build its shim for torch {version}:",
            *(f"  {line}" for line in said.splitlines()[:_ERROR_LINES]),
            "That needs a C++20 compiler (c++, or the one in CXX), Python's headers, and a cache "
            "that it may write to (~/.cache, or XDG_CACHE_HOME).",
            *(
                [f"Or install a torch that needs no build: {', '.join(releases)}."]
                if releases
                else []
            ),
        ]
    )
