"""Keeps a run of a script from changing any of the user's files. `shield/` does the work."""

import glob
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradaudit import _shield
from gradaudit._runners.scripts.script import Script

CANNOT_START = _shield.CANNOT_SHIELD  # The run's exit status then.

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


@dataclass(frozen=True)
class Shield:
    store: Path
    exempt: list[str]

    def enter(self) -> None:
        """Returns in a fork. This process stays behind, and ends as that does."""
        _shield.fork_shielded(os.fsencode(self.store), list(map(os.fsencode, self.exempt)))


def for_run(script: Script, store: Path, own_folders: Iterable[Path]) -> Shield:
    """What the run writes into `own_folders` stays."""
    return Shield(store, [*map(_pattern, own_folders), *_caches(script)])


def empty_store(scratch: Path, gather: Callable[[bytes], list[bytes]] | None = None) -> Path:
    """The folder for runs' changes, without the last run's. Ranks share one, to see each other's
    files. The earlier run has ended on all of them."""
    store = scratch / "changes"
    store.mkdir(exist_ok=True)
    if (store / "files").exists():
        old = (store / "files").rename(tempfile.mkdtemp(dir=scratch))
        shutil.rmtree(old, ignore_errors=True)  # What is left goes with `scratch`.
    if gather is None:
        return store
    stores = (Path(os.fsdecode(name)) for name in gather(os.fsencode(store)))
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
