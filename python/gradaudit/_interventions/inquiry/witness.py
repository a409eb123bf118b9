"""Tells whether a tensor has kept its values between two moments. It reads the memory itself, so it
sees writes that autograd does not, and it waits for no device until it is asked."""

import itertools
import threading
from typing import Generic, TypeVar

import torch

from gradaudit._derivatives.function import is_plain
from gradaudit._native import core
from gradaudit._torch import internals
from gradaudit._torch.settings import syncs_allowed, wait_for_gpus

_CAPACITY = 1 << 13
_VALUE = core.Kind.VALUE.value

_Label = TypeVar("_Label")


class Sight:
    """Of one tensor at one moment."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.fingerprint: core.Fingerprint | None = None


class Witness(Generic[_Label]):
    def __init__(self) -> None:
        self._probe = core.Probe(
            keep_values=False, in_eager=True, records=_CAPACITY, value_bytes=0, value_replays=1
        )
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._unread: list[Sight] = []
        self._pairs: list[tuple[Sight, Sight, _Label]] = []

    def see(self, tensor: torch.Tensor) -> Sight | None:
        is_lazy = tensor.is_conj() or tensor.is_neg() or internals.is_symbolic_zero(tensor)
        if not is_plain(tensor) or is_lazy or tensor.numel() == 0:
            return None
        with self._lock, internals.unobserved():
            if len(self._unread) == _CAPACITY:
                self._read()
            core.observe(tensor, str(len(self._unread)), _VALUE, self._probe.id, None)
            self._unread.append(sight := Sight(next(self._numbers)))
        return sight

    def see_again(self, first: Sight | None, tensor: torch.Tensor, label: _Label) -> None:
        if first and (second := self.see(tensor)):
            self._pairs.append((first, second, label))

    def take_changed(self) -> list[tuple[_Label, core.Fingerprint, core.Fingerprint]]:
        """In the order in which they were first seen."""
        with self._lock:
            self._read()
        pairs, self._pairs = sorted(self._pairs, key=lambda pair: pair[0].number), []
        return [
            (label, first.fingerprint, second.fingerprint)
            for first, second, label in pairs
            if first.fingerprint
            and second.fingerprint
            and first.fingerprint.hash != second.fingerprint.hash
        ]

    def _read(self) -> None:
        wait_for_gpus()
        with syncs_allowed():
            records, _, _ = self._probe.read(None)
        for record in records:
            self._unread[int(record.name)].fingerprint = record.fingerprint
        self._unread = []
