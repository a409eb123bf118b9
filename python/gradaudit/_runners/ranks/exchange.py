"""Passes bytes between ranks, and never waits for one that is gone.

It uses the process group's store and no collective: a collective would pair up with whichever one
a stuck loop waits in, and could wait for ever.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from gradaudit._errors import RemoteError
from gradaudit._torch import internals

_CHUNK_BYTES = 4 << 20  # A TCPStore takes 8 MiB at most.
_BEAT_SECONDS = 1.0
_SILENT_BEATS = 60

# How long a rank may go on after another's loop has failed, at least. It may be about to fail too.
_GRACE_SECONDS = 10.0

_exchanges = itertools.count()


class Exchange:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = store
        # A store's client serves one thread at a time, and the loop may wait in it for long.
        self._of_watchdog = store.clone()
        self._round = 0
        self._written: list[list[str]] = []  # This rank's keys, for each recent round.
        self._run_began: float | None = None
        self._closed = threading.Event()

    def gather(self, data: bytes, *, is_for_all: bool = True) -> list[bytes]:
        """Every rank's data, or else only on rank 0. All ranks call it equally often."""
        starts = range(0, len(data), _CHUNK_BYTES)
        keys = [self._key(self.rank, part) for part in (*range(len(starts)), "parts")]
        chunks = [*(data[start : start + _CHUNK_BYTES] for start in starts), b"%d" % len(starts)]
        for key, chunk in zip(keys, chunks, strict=True):
            self._store.set(key, chunk)
        pause = 0.001
        while not self._store.check([self._key(rank, "parts") for rank in range(self.size)]):
            if reason := _read(self._store, "ended"):
                raise RemoteError(reason)
            time.sleep(pause := min(2 * pause, 0.05))
        is_wanted = is_for_all or self.rank == 0
        gathered = [self._fetch(rank) for rank in range(self.size) if is_wanted]
        # All have reached this round, so all have read the one before.
        for key in self._written.pop() if self._written else []:
            self._store.delete_key(key)
        self._written.append(keys)
        self._round += 1
        return gathered

    @contextmanager
    def running_loop(self) -> Iterator[None]:
        self._run_began = time.monotonic()
        try:
            yield
        finally:
            self._run_began = None

    def tell_trouble(self, reason: str) -> None:
        """This rank's loop has stopped early, so others may wait for it in a collective."""
        self._store.set(f"trouble/{self._round}", f"rank {self.rank} stopped: {reason}")

    @contextmanager
    def open(self) -> Iterator[None]:
        watchdog = threading.Thread(target=self._watch, name="gradaudit-watchdog", daemon=True)
        watchdog.start()
        try:
            yield
            # The store may live in rank 0's process.
            self._store.add("left", 1)
            while self.rank == 0 and self._store.add("left", 0) < self.size:
                if _read(self._store, "ended"):
                    break
                time.sleep(0.01)
        except BaseException as error:
            _end(self._store, f"rank {self.rank} stopped: {type(error).__name__}: {error}")
            raise
        finally:
            self._closed.set()
            watchdog.join()

    def _key(self, rank: int, part: int | str) -> str:
        return f"{self._round}/{rank}/{part}"

    def _fetch(self, rank: int) -> bytes:
        parts = range(int(self._store.get(self._key(rank, "parts"))))
        return b"".join(self._store.get(self._key(rank, part)) for part in parts)

    def _watch(self) -> None:
        """Each rank listens for the next one's heartbeat."""
        store = self._of_watchdog
        neighbour = (self.rank + 1) % self.size
        beats, silent = 0, 0
        stuck_since: float | None = None
        while not self._closed.wait(_BEAT_SECONDS):
            try:
                store.add(f"beats/{self.rank}", 1)
                heard = store.add(f"beats/{neighbour}", 0)
                beats, silent = heard, silent + 1 if heard == beats else 0
                if silent > _SILENT_BEATS:
                    _end(store, f"rank {neighbour} has died, or never joined this audit")
                reason = _read(store, "ended") or _read(store, f"trouble/{self._round}")
            except RuntimeError:
                reason = "the process that held the ranks' store has died"
            began, now = self._run_began, time.monotonic()
            if not reason or began is None:
                stuck_since = None
            elif stuck_since is None:
                stuck_since = now
            elif now - stuck_since > max(_GRACE_SECONDS, min(stuck_since - began, 300)):
                # Nothing can interrupt a thread that waits in a collective.
                _end(store, reason)
                print(f"gradaudit: ending rank {self.rank}, since {reason}", file=sys.stderr)
                sys.stderr.flush()
                os._exit(2)


def _read(store: Any, key: str) -> str:
    return store.get(key).decode(errors="replace") if store.check([key]) else ""


def _end(store: Any, reason: str) -> None:
    """The first reason stands."""
    with suppress(RuntimeError):
        store.compare_set("ended", "", reason.encode(errors="replace"))


@contextmanager
def between_ranks() -> Iterator[Exchange]:
    store = internals.default_store(f"gradaudit/{next(_exchanges)}")
    exchange = Exchange(store, dist.get_rank(), dist.get_world_size())
    with exchange.open():
        yield exchange
