"""Notes the samples that a script takes from DataLoaders, and gives it those of another run."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradaudit._run.open_run import OpenRun
from gradaudit._torch import internals, settings, tree

_MOST_BYTES = 4 << 30  # Of batches on disk. After that, each run has its own.

Columns = list[torch.Tensor]  # A batch's tensors, each with a row for each sample.


class _Pass:
    """One pass of a loader over its data. `folder` has the reference's batches, a file each."""

    def __init__(self, layout: str, folder: Path) -> None:
        self.layout = layout
        self.folder = folder
        self.samples: list[int] = []
        self._files = 0
        self._rest: Columns = []

    def save(self, columns: Columns) -> None:
        if self._files == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
        torch.save(columns, self.folder / str(self._files))
        self._files += 1

    def take(self, count: int) -> Columns | None:
        while not self._rest or len(self._rest[0]) < count:
            if not (file := self.folder / str(self._files)).exists():
                return None
            self._files += 1
            more: Columns = torch.load(file, weights_only=True)
            pairs = zip(self._rest, more, strict=True)
            self._rest = list(map(torch.cat, pairs)) if self._rest else more
        taken = [column[:count] for column in self._rest]
        self._rest = [column[count:] for column in self._rest]
        return taken


class Batches:
    """Runs know a pass by its loader, its first step and its layout. Of several such passes only
    the last counts, since a script may first take a batch for its shape."""

    def __init__(self, run: OpenRun, scratch: Path, *, is_shared: bool) -> None:
        self._run = run
        self._folder = scratch / "batches"
        self._saves = is_shared and run.is_reference and not self._folder.exists()
        self._is_fed = is_shared and not self._saves
        self._room = _MOST_BYTES
        self._process = os.getpid()  # Data workers inherit our hooks.
        self._datasets: dict[int, int] = {}  # The number of each, by its id.
        self._open: WeakKeyDictionary[object, _Pass | None] = WeakKeyDictionary()
        self._passes: dict[str, _Pass] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._saves:
            self._folder.mkdir()
        try:
            with internals.on_batches(self._on_batch):
                yield
        finally:
            self._run.facts.samples = {key: one.samples for key, one in self._passes.items()}

    def _on_batch(self, iterator: object, dataset: object, batch: Any) -> Any:
        # An evaluation may be long, and trains nothing.
        if os.getpid() != self._process or not torch.is_grad_enabled():
            return batch
        with internals.unobserved(), settings.syncs_allowed():
            own = _columns_of(batch)
            if not own or (current := self._pass_of(iterator, dataset, own)) is None:
                return batch
            is_fixed = not all(leaf is None or _is_plain(leaf) for leaf in tree.leaves(batch))
            self._run.facts.has_fixed_batches |= is_fixed
            if self._saves:
                self._room -= sum(column.nbytes for column in own)
                if self._room >= 0:
                    current.save(own)
            samples = _checksums(own)
            fed = current.take(len(samples)) if self._is_fed else None
            if fed and not is_fixed and (other := _checksums(fed)) != samples:
                self._run.changed.add("DataLoaders give the reference's samples, not their own")
                batch, samples = _filled(batch, fed), other
            current.samples += samples
            return batch

    def _pass_of(self, iterator: object, dataset: object, columns: Columns) -> _Pass | None:
        """None once its layout has changed, as it does if each batch is padded to its longest."""
        layout = str([(column.dtype, *column.shape[1:]) for column in columns])
        if iterator not in self._open:
            number = self._datasets.setdefault(id(dataset), len(self._datasets))
            key = f"{number} {self._run.steps.upcoming()} {layout}"
            folder = self._folder / hashlib.sha256(key.encode()).hexdigest()
            self._open[iterator] = self._passes[key] = _Pass(layout, folder)
        if (current := self._open[iterator]) and current.layout != layout:
            self._open[iterator] = None
        return self._open[iterator]


def _is_plain(leaf: object) -> bool:
    return (
        type(leaf) is torch.Tensor
        and leaf.layout == torch.strided
        and not (leaf.is_nested or leaf.is_quantized or leaf.is_meta or leaf.requires_grad)
    )


def _columns_of(batch: Any) -> Columns:
    """Tensors that differ in their length make one sample together."""
    plain = filter(_is_plain, tree.tensors(batch))
    columns = [one.to("cpu", copy=True, memory_format=torch.contiguous_format) for one in plain]
    lengths = {len(column) if column.dim() else 0 for column in columns}
    return columns if len(lengths) == 1 and 0 not in lengths else [one[None] for one in columns]


def _checksums(columns: Columns) -> list[int]:
    sums = [0] * len(columns[0])
    for column in filter(torch.numel, columns):
        rows = column.flatten().view(torch.uint8).numpy().reshape(len(sums), -1)
        sums = [zlib.crc32(row.data, before) for row, before in zip(rows, sums, strict=True)]
    return sums


def _filled(batch: Any, columns: Columns) -> Any:
    rest = iter(columns)
    return tree.map_tensors(batch, lambda own: own.clone().copy_(next(rest).view(own.shape)))
