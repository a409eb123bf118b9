"""Whether there is memory for several runs of a script at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from gradaudit._torch.patching import patched

_GROUPS = Path("/sys/fs/cgroup")


def free_on_host() -> int:
    """In bytes, within the limits of this process's control groups."""
    free = [1024 * _entry(Path("/proc/meminfo"), "MemAvailable:")]
    own = _GROUPS / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # It has no limit.
            limit = int((group / "memory.max").read_text())
            used = sum(_entry(group / "memory.stat", kind) for kind in ("anon", "shmem"))
            free.append(limit - used)
    return min(free)


def be_killed_first() -> None:
    """By the kernel, should the host run out of memory."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def noting_need() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether other processes on the GPU may have changed what this one did: a
    script may size its batches by the free memory, and cuDNN takes other kernels without it."""
    ask = torch.cuda.mem_get_info
    has_asked = False

    def asking(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_asked
        has_asked = True
        return ask(*args, **kwargs)

    def needs_all() -> bool:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        return has_asked or any(torch.cuda.memory_stats(i).get("num_ooms") for i in devices)

    with patched(torch.cuda, "mem_get_info", asking):
        yield needs_all


def _entry(table: Path, key: str) -> int:
    words = table.read_text().split()
    return int(words[words.index(key) + 1])
