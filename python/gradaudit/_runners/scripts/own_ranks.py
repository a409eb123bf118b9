"""Stands in where a script would start ranks itself, outside the audit.

Such a script is run once for each rank, as under torchrun. Lightning then starts none, and
`mp.spawn` only calls its function for this rank.
"""

import functools
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from gradaudit._errors import OwnRanksError
from gradaudit._torch import internals
from gradaudit._torch.patching import patched


@contextmanager
def without_own_ranks(*, is_reference: bool) -> Iterator[None]:
    rank, ranks = internals.launched_as()
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    is_spawned = False
    start_group, popen = dist.init_process_group, subprocess.Popen.__init__

    def start_processes(
        fn: Callable[..., object], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> Any:
        nonlocal is_spawned
        if nprocs != ranks:
            raise OwnRanksError(nprocs, is_reference)
        is_spawned = ranks > 1
        fn(rank, *args)
        return SimpleNamespace(join=lambda *_, **__: True, pids=lambda: [os.getpid()])

    @functools.wraps(start_group)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_group).bind(*args, **kwargs).arguments
        if is_spawned:  # Each copy of the script may have picked another port or file.
            given |= {"init_method": "tcp://{}:{}".format(*address), "store": None}
            given |= {"rank": rank, "world_size": ranks}
        return start_group(**given)

    @functools.wraps(popen)
    def open_process(self: Any, *args: Any, **kwargs: Any) -> None:
        environment = kwargs.get("env") or {}
        if ranks == 1 and environment.get("LOCAL_RANK", "0") != "0" and "WORLD_SIZE" in environment:
            raise OwnRanksError(int(environment["WORLD_SIZE"]), is_reference)
        popen(self, *args, **kwargs)

    with ExitStack() as stack:
        for home in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            stack.enter_context(patched(home, "start_processes", start_processes))
        stack.enter_context(patched(dist, "init_process_group", init_process_group))
        stack.enter_context(patched(subprocess.Popen, "__init__", open_process))
        yield
