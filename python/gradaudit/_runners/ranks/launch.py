"""The process group of a command that torchrun started."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradaudit._runners.ranks.exchange import between_ranks
from gradaudit._torch.internals import has_other_ranks

# For a loop whose ranks call different collectives. It must outlast one rank's compilation.
_COLLECTIVE_TIMEOUT = timedelta(minutes=10)


@contextmanager
def process_group() -> Iterator[bool]:
    """Says whether this is the rank that prints and writes. Without torchrun it does no more."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() or dist.is_initialized():
        yield True
        return
    start_group()
    with _explaining_termination(dist.get_rank()):
        yield dist.get_rank() == 0
        # torchrun ends all ranks when one exits with a verdict, so rank 0 must be done by then.
        if has_other_ranks():
            with between_ranks() as exchange:
                exchange.gather(b"")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Each rank exits with the verdict.
    if dist.is_initialized():
        dist.destroy_process_group()


def start_group(**meeting: Any) -> None:
    """`meeting` says how the ranks find each other; by default, as the environment does."""
    backend = "gloo"
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        # NCCL refuses two ranks on one GPU.
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus and dist.is_nccl_available():
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT, **meeting)


@contextmanager
def _explaining_termination(rank: int) -> Iterator[None]:
    """A thread does it, because Python's handlers wait while the loop is in a collective."""
    listener, bell = socket.socketpair()
    bell.setblocking(False)

    def listen() -> None:
        while number := listener.recv(1):
            if number[0] == signal.SIGTERM:
                reason = "it was told to stop, as torchrun does when another rank has died"
                print(f"gradaudit: ending rank {rank}, since {reason}", file=sys.stderr, flush=True)
                os._exit(2)

    thread = threading.Thread(target=listen, name="gradaudit-signals", daemon=True)
    thread.start()
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    wakeup = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    # A forked data worker would ring our bell when it is ended.
    os.register_at_fork(after_in_child=_forget_signals)
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, handler)
        bell.shutdown(socket.SHUT_RDWR)
        thread.join()
        bell.close()
        listener.close()


def _forget_signals() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
