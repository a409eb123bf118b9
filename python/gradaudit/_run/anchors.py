"""Keeps a candidate's tensors in temporary files, for the runs that go on from them."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from gradaudit._native import core
from gradaudit._run.steps import StepListener, Steps

# For each name and kind, the tensors in the order in which they were seen.
Anchors = dict[tuple[str, int], list[torch.Tensor]]

# Of one run. They lie on the device until their step ends, and then pass through memory to disk,
# where those of the run without probes join them.
MOST_BYTES = 7 << 30

_ALIGNMENT = 64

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
                _save(records, self._folder / str(step))


def load_anchors(folder: Path, step: int) -> Anchors:
    """Empty if that step has none. A tensor is read from the file when it is used."""
    file = folder / str(step)
    if not file.with_suffix(".json").exists():
        return {}
    whole = torch.from_file(str(file), size=file.stat().st_size, dtype=torch.uint8, device="cpu")
    anchors: Anchors = defaultdict(list)
    for name, kind, dtype, shape, start, end in json.loads(file.with_suffix(".json").read_text()):
        anchors[name, kind].append(whole[start:end].view(getattr(torch, dtype)).view(shape))
    return dict(anchors)


def _save(records: list[core.Record], path: Path) -> None:
    """It empties the list as it goes, which `torch.save` would hold whole, and copy."""
    places: dict[tuple[object, ...], tuple[int, int]] = {}
    index = []
    records.reverse()
    with path.open("wb") as file:
        while records:
            record = records.pop()
            key = (record.fingerprint.hash, record.dtype, math.prod(record.shape))
            if key not in places:
                start = file.tell()
                record.write_values(file)
                places[key] = start, file.tell()
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            index.append(
                (record.name, record.kind_number, record.dtype, record.shape, *places[key])
            )
    path.with_suffix(".json").write_text(json.dumps(index))
