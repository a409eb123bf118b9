"""`gradaudit.load_trace`."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradaudit._errors import TraceError
from gradaudit._native import core


@dataclass(frozen=True)
class Record:
    """The fingerprint of one tensor."""

    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # Its name, if the installed torch lacks it.
    graph: int  # From 1; 0 in eager.
    replay: int
    hash: int  # Equal for equal values.
    norm: float
    largest: float
    nans: int
    infinities: int
    sketch: NDArray[np.float64] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Step:
    index: int
    records: list[Record] = field(repr=False)  # In the order of execution.


@dataclass(frozen=True)
class Trace:
    """What `gradaudit record` stored of one rank."""

    format: int
    provenance: dict[str, Any]
    rank: int
    ranks: int
    complete: bool  # False if the recording was killed, or is still going.
    error: str | None  # What the script raised.
    lost: int  # The most records that one step lost to a full log.
    noise_runs: int
    start: list[Record] = field(repr=False)  # The state before the first step.
    steps: list[Step]


def load_trace(path: str | os.PathLike[str], *, rank: int = 0) -> Trace:
    """Reads all finished steps of a trace. It needs no GPU.

    Raises:
        TraceError: if it is missing, truncated, corrupt, or from a later release.
    """
    recording = core.Recording.open(path)
    if rank not in range(recording.ranks):
        raise TraceError(f"{path}: it has the ranks 0 to {recording.ranks - 1}, and no {rank!r}")
    run, config = recording.read(rank, 0), recording.config
    failure = run.facts.failure
    return Trace(
        format=recording.format,
        provenance={
            **json.loads(recording.provenance),
            "seed": config.seed,
            "config": json.loads(config.json()),
        },
        rank=rank,
        ranks=recording.ranks,
        complete=not run.is_cut_off,
        error=failure.message if failure else None,
        lost=run.lost,
        noise_runs=recording.noise_runs(rank),
        start=[_record(record) for record in run.start],
        steps=[Step(step.index, [_record(r) for r in step.records]) for step in run.steps],
    )


def _record(record: core.Record) -> Record:
    found = record.fingerprint
    return Record(
        record.name,
        record.kind,
        tuple(record.shape),
        getattr(torch, record.dtype, record.dtype),
        record.graph,
        record.replay,
        found.hash,
        found.norm,
        found.largest,
        found.nans,
        found.infinities,
        np.array(found.sketch()),
    )
