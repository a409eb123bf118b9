"""Ranks that gradaudit starts on this machine, and has do its work."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._runners.ranks.launch import start_group
from gradaudit._runners.scripts.server import terminating_as_on_ctrl_c
from gradaudit._runners.setup import SCRATCH_VARIABLE
from gradaudit._torch.source import user_traceback

_SECONDS_FOR_OTHERS = 2.0  # After one rank's error, which may only follow from another's.
_SECONDS_TO_END = 30.0

Work = Callable[[Any], Any]
# Is called once on each rank, and gives what answers the requests. The stack closes at the end.
Job = Callable[[ExitStack], Work]


class Team(Protocol):
    def ask(self, request: Any) -> list[Any]:
        """Each rank's answer. If one raises, so does this, and the team is of no more use."""


class _Trouble(NamedTuple):
    time: float
    error: Exception


class _StartedTeam:
    def __init__(self, size: int, job: Job, folder: Path) -> None:
        try:
            packed = pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"ranks run in other processes, which cannot be given this loop ({error}). Define "
                "it at the top of a module, or name it as FILE.py:FUNCTION"
            ) from None
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["gradaudit._runners.ranks.preload"])
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self._is_idle = True
        users_method = multiprocessing.get_start_method(allow_none=True)
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, packed, _environment(rank, size), folder
            process = context.Process(target=_serve, args=arguments, name=f"gradaudit-{rank}")
            with theirs:
                process.start()
            self._pipes.append(ours)
            self._processes.append(process)
        multiprocessing.set_start_method(users_method, force=True)  # A start fixes the default.

    def ask(self, request: Any) -> list[Any]:
        self._is_idle = False
        for pipe in self._pipes:
            with suppress(ConnectionError):  # Its last words are still there.
                pipe.send(request)
        answers: dict[int, Any] = {}
        deadline = None
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in answers]:
            ready = wait(waiting, None if deadline is None else deadline - time.monotonic())
            if not ready:
                break
            for rank, pipe in enumerate(self._pipes):
                if pipe in ready:
                    answers[rank] = self._receive(rank)
            if deadline is None and any(isinstance(one, _Trouble) for one in answers.values()):
                deadline = time.monotonic() + _SECONDS_FOR_OTHERS
        if troubles := [one for one in answers.values() if isinstance(one, _Trouble)]:
            raise min(troubles, key=lambda trouble: trouble.time).error
        self._is_idle = True
        return [answers[rank] for rank in range(len(self._pipes))]

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + _SECONDS_TO_END * self._is_idle
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()

    def _receive(self, rank: int) -> Any:
        try:
            return self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            process = self._processes[rank]
            process.join()
            return _Trouble(0, RemoteError(f"rank {rank} has died, with status {process.exitcode}"))


@contextmanager
def started_team(size: int, job: Job) -> Iterator[Team]:
    """They have a default process group. No process outlives the block."""
    with (
        terminating_as_on_ctrl_c(),
        tempfile.TemporaryDirectory(prefix="gradaudit-ranks-") as folder,
        closing(_StartedTeam(size, job, Path(folder))) as team,
    ):
        yield team


def _environment(rank: int, size: int) -> dict[str, str]:
    """As torchrun's, for scripts. Each run of one gets a port of its own."""
    usual = {key: text for key, text in os.environ.items() if not key.startswith("TORCHELASTIC_")}
    threads = max(len(os.sched_getaffinity(0)) // size, 1)
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(threads),
        **usual,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "TORCHELASTIC_RUN_ID": "gradaudit",
    }


def _serve(pipe: Connection, job: bytes, environment: dict[str, str], folder: Path) -> NoReturn:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is for the audit to end its ranks.
    multiprocessing.set_start_method(None, force=True)  # For the loop's own data workers.
    threading.Thread(target=_end_with_audit, daemon=True).start()
    if environment["OMP_NUM_THREADS"].isdigit():
        torch.set_num_threads(max(int(environment["OMP_NUM_THREADS"]), 1))
    os.environ[SCRATCH_VARIABLE] = str(folder)
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    try:
        # A file, since a TCPStore would listen on every network.
        store = dist.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
        start_group(store=store, rank=rank, world_size=size)
        with ExitStack() as stack:
            work = pickle.loads(job)(stack)
            for request in _requests(pipe):
                try:
                    pipe.send(work(request))
                except (Exception, SystemExit) as error:
                    _tell(pipe, error, rank)  # At once: other ranks may wait for this one.
    except (Exception, SystemExit) as error:
        _tell(pipe, error, rank)
    sys.stdout.flush()
    os._exit(0)


def _requests(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError, ConnectionError):
        while True:
            yield pipe.recv()


def _tell(pipe: Connection, error: BaseException, rank: int) -> None:
    text = str(error) if isinstance(error, RemoteError) else user_traceback(error)
    told = error if isinstance(error, ConfigError) else RemoteError(f"on rank {rank}: {text}")
    with suppress(OSError):
        pipe.send(_Trouble(time.monotonic(), told))


def _end_with_audit() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(2)
