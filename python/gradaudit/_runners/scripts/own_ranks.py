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
from torch.multiprocessing.spawn import ProcessRaisedException
from torch.multiprocessing.spawn import start_processes as start_really

from gradaudit._errors import OwnRanksError
from gradaudit._torch import internals
from gradaudit._torch.patching import patched

_IS_A_RANK = "gradaudit starts this rank itself"


@contextmanager
def without_own_ranks(*, is_reference: bool) -> Iterator[None]:
    rank, ranks = internals.launched_as()
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    is_spawned, asked = False, 0
    start_group, popen = dist.init_process_group, subprocess.Popen.__init__

    def start_processes(
        fn: Callable[..., object], args: Any = (), nprocs: int = 1, *more: Any, **named: Any
    ) -> Any:
        nonlocal is_spawned, asked
        if nprocs != ranks:  # They may be plain workers, which only running them shows.
            asked = nprocs
            return start_really(
                functools.partial(_as_plain_worker, fn), args, nprocs, *more, **named
            )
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
        try:
            yield
        except ProcessRaisedException as error:
            if _IS_A_RANK in str(error):
                raise OwnRanksError(asked, is_reference) from None
            raise


def _as_plain_worker(fn: Callable[..., object], *args: Any) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(_IS_A_RANK)

    with internals.in_place_of_new_groups(refuse):
        fn(*args)
