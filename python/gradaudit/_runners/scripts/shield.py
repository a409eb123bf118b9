"""Keeps a run of a script from changing any of the user's files. `shield/` does the work."""

import glob
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradaudit._native import core
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts.script import Script

PROGRAM = Path(core.__file__).with_name("shield")
CANNOT_START = 125  # Its exit status then.

_CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_XET_CACHE",
    "PYTHONPYCACHEPREFIX",
    "TIKTOKEN_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
)
# These libraries need their shared memory to be memory.
_SHARED_MEMORY = ("cuda", "nccl-", "psm_", "pym-", "sem.", "torch_")


def is_wanted() -> bool:
    return os.environ.get("GRADAUDIT_SHIELD") != "off"


def command(script: Script, store: Path, own_folders: Iterable[Path]) -> list[str]:
    """To stand before the run's command. What the run writes into `own_folders` stays."""
    exempt = [*map(_pattern, own_folders), *_caches(script)]
    return [str(PROGRAM), str(os.getpid()), str(store), *exempt, "--"]


def empty_store(scratch: Path, exchange: Exchange | None) -> Path:
    """The folder for runs' changes, without the last run's. Ranks share one, to see each other's
    files. The earlier run has ended on all of them."""
    store = scratch / "changes"
    store.mkdir(exist_ok=True)
    if (store / "files").exists():
        old = (store / "files").rename(tempfile.mkdtemp(dir=scratch))
        shutil.rmtree(old, ignore_errors=True)  # What is left goes with `scratch`.
    if exchange is None:
        return store
    stores = (Path(os.fsdecode(name)) for name in exchange.gather(os.fsencode(store)))
    return next(filter(Path.is_dir, stores))


def _pattern(folder: Path) -> str:
    return glob.escape(str(folder.resolve()))


def _caches(script: Script) -> Iterator[str]:
    home, temporary = Path.home(), Path(tempfile.gettempdir())
    caches = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    folders = [caches / name for name in ("huggingface", "torch", "torch_extensions")]
    folders += [home / ".triton", home / ".nv", temporary / "data-gym-cache"]
    folders += [script.folder / value for name in _CACHE_VARIABLES if (value := os.getenv(name))]
    for folder in map(Path.resolve, folders):
        if not any(part.resolve().is_relative_to(folder) for part in (script.folder, script.path)):
            yield _pattern(folder)
    yield f"{_pattern(temporary)}/torchinductor_*"
    for name in ("stdlib", "purelib", "platlib"):
        yield f"{_pattern(Path(sysconfig.get_path(name)))}/*__pycache__"
    yield from (f"/dev/shm/{start}*" for start in _SHARED_MEMORY)
