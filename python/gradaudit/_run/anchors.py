"""Keeps a candidate's tensors in temporary files, for the runs that go on from them."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from gradaudit._native import core
from gradaudit._run.steps import StepListener, Steps

# For each name and kind, the tensors in the order in which they were seen.
Anchors = dict[tuple[str, int], list[torch.Tensor]]

# Of one run. They lie on the device until their step ends, then in memory, and then on disk, where
# those of the run without probes join them.
MOST_BYTES = 5 << 30

START = -1  # In place of a step: the state before the first compared one.


class AnchorKeeper(StepListener):
    """Only a role's latest set is kept, which bounds the files."""

    def __init__(
        self,
        folder: Path,
        steps: Steps,
        take: Callable[[bool], list[core.Record]],
    ) -> None:
        self._folder = folder
        self._steps = steps
        self._take = take
        shutil.rmtree(self._folder.parent, ignore_errors=True)

    def step_recorded(self) -> None:
        assert self._steps.current is not None
        for step in (START, self._steps.current):
            if records := self._take(step == START):
                self._folder.mkdir(parents=True, exist_ok=True)
                torch.save(_anchors_of(records), self._folder / f"{step}.pt")


def load_anchors(folder: Path, step: int) -> Anchors:
    """Empty if that step has none. A tensor is read from the file when it is used."""
    file = folder / f"{step}.pt"
    anchors: Anchors = torch.load(file, mmap=True, weights_only=True) if file.exists() else {}
    return anchors


def _anchors_of(records: list[core.Record]) -> Anchors:
    """It empties the list as it goes, and holds one tensor for all records with the same values."""
    anchors: Anchors = defaultdict(list)
    known: dict[tuple[object, ...], torch.Tensor] = {}
    records.reverse()
    while records:
        record = records.pop()
        key = (record.fingerprint.hash, record.dtype, *record.shape)
        if key not in known:
            values = record.tensor()
            assert values is not None
            known[key] = values
        anchors[record.name, record.kind_number].append(known[key])
    return dict(anchors)
