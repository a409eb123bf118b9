"""Keeps a candidate's tensors, for the runs that go on from them."""

import json
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.steps import StepListener, Steps
from gradaudit._torch import internals
from gradaudit._torch.settings import syncs_allowed, wait_for_gpus

# For each name and kind, the tensors in the order in which they were seen.
Anchors = dict[tuple[str, int], list[torch.Tensor]]

# Of one run. Those of the run without probes join them.
MOST_BYTES = 7 << 30

START = -1  # In place of a step: the state before the first compared one.

_SECONDS_BETWEEN_LOOKS = 0.02
_ALIGNMENT = 64
_STAGING_BYTES = 32 << 20
# Of a GPU. The run that follows anchors needs about twice the candidate's memory.
_FREE_SHARE = 0.6

# A record's name, kind, type and shape, and which of the distinct tensors it has.
_Index = list[tuple[str, int, str, list[int], int]]


class Store:
    """An audit's anchors. They stay on a GPU that has room to spare, and otherwise go to files."""

    def __init__(self, folder: Path, *, is_of_one_process: bool) -> None:
        self._folder = folder
        self._may_hold = is_of_one_process
        self._held: dict[Path, Anchors] = {}
        self._sign: Path | None = None

    def wait_while(self, sign: Path) -> None:
        """No anchor is read while that file exists, as another process may be writing them."""
        self._sign = sign

    def begin(self, name: str) -> None:
        """Only a side's latest set is kept, which bounds them."""
        side = (self._folder / name).parent
        self._held = {path: one for path, one in self._held.items() if side not in path.parents}
        shutil.rmtree(side, ignore_errors=True)

    def put(self, name: str, step: int, records: list[core.Record]) -> None:
        path = self._folder / name / str(step)
        with internals.unobserved(), syncs_allowed():
            index, distinct = _take_distinct(records)
            if self._may_hold and _have_room(distinct):
                self._held[path] = _anchors_of(index, [tensor.clone() for tensor in distinct])
                wait_for_gpus()  # The next probe may write where they came from.
            else:
                _write(path, index, distinct)

    def get(self, name: str, step: int) -> Anchors:
        """Empty if that step has none. A tensor is read from its file when it is used."""
        while self._sign and self._sign.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        path = self._folder / name / str(step)
        if not path.with_suffix(".json").exists():
            return self._held.get(path, {})
        index, spans = json.loads(path.with_suffix(".json").read_text())
        with internals.unobserved():
            size = path.stat().st_size
            whole = torch.from_file(str(path), size=size, dtype=torch.uint8, device="cpu")
            return _anchors_of(index, [whole[start:end] for start, end in spans])

    def close(self) -> None:
        self._held.clear()


class AnchorKeeper(StepListener):
    def __init__(
        self, store: Store, name: str, steps: Steps, take: Callable[[bool], list[core.Record]]
    ) -> None:
        self._store = store
        self._name = name
        self._steps = steps
        self._take = take
        store.begin(name)

    def start_recorded(self) -> None:
        self._keep(START)

    def step_recorded(self) -> None:
        assert self._steps.current is not None
        self._keep(self._steps.current)

    def _keep(self, step: int) -> None:
        if records := self._take(step == START):
            self._store.put(self._name, step, records)


def _take_distinct(records: list[core.Record]) -> tuple[_Index, list[torch.Tensor]]:
    """The tensors are bytes. It empties the list, so that each is freed once it is written."""
    numbers: dict[tuple[Any, ...], int] = {}
    index: _Index = []
    distinct: list[torch.Tensor] = []
    for record in records:
        key = record.fingerprint.hash, record.dtype, math.prod(record.shape)
        if key not in numbers:
            numbers[key] = len(distinct)
            distinct.append(shim.bytes_of(record.capsule()))
        index.append((record.name, record.kind_number, record.dtype, record.shape, numbers[key]))
    records.clear()
    return index, distinct


def _anchors_of(index: _Index, distinct: list[torch.Tensor]) -> Anchors:
    anchors: Anchors = defaultdict(list)
    for name, kind, dtype, shape, number in index:
        anchors[name, kind].append(distinct[number].view(getattr(torch, dtype)).view(shape))
    return dict(anchors)


def _have_room(tensors: list[torch.Tensor]) -> bool:
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    needed = sum(tensor.nbytes for tensor in tensors)
    memories = map(torch.cuda.mem_get_info, gpus)
    return bool(gpus) and all(free - needed > _FREE_SHARE * total for free, total in memories)


def _write(path: Path, index: _Index, distinct: list[torch.Tensor]) -> None:
    """Through one buffer, since new memory costs more than the copy."""
    is_pinned = any(tensor.is_cuda for tensor in distinct)
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
    spans = []
    path.parent.mkdir(parents=True, exist_ok=True)
    distinct.reverse()
    with path.open("wb") as file:
        while distinct:
            start = file.tell()
            for part in distinct.pop().split(_STAGING_BYTES):
                file.write(
                    (staging[: len(part)].copy_(part) if part.is_cuda else part).numpy().data
                )
            spans.append((start, file.tell()))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
    path.with_suffix(".json").write_text(json.dumps([index, spans]))
