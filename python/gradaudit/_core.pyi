"""The types of the extension that python/bindings defines."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import CapsuleType

AUDIT_RECORDER: int

class Kind:
    INPUT: ClassVar[Kind]
    VALUE: ClassVar[Kind]
    GRAD: ClassVar[Kind]
    PARAM_GRAD: ClassVar[Kind]
    ACCUMULATED_GRAD: ClassVar[Kind]
    FINAL_GRAD: ClassVar[Kind]
    STATE: ClassVar[Kind]
    INPUT_GRAD: ClassVar[Kind]
    SURVIVING_GRAD: ClassVar[Kind]
    value: int
    def __init__(self, value: int, /) -> None: ...

class Role:
    REFERENCE: ClassVar[Role]
    CANDIDATE: ClassVar[Role]
    BARE: ClassVar[Role]

class Determinism:
    AUTO: ClassVar[Determinism]
    ON: ClassVar[Determinism]
    OFF: ClassVar[Determinism]

class Located:
    text: str
    where: str

class LoopTarget(Located):
    is_script: bool
    arguments: list[str]

class Config:
    train: LoopTarget | None
    reference: LoopTarget | None
    accumulates: bool
    backend: Located
    device: Located
    compile: Located | None
    grad_attribute: Located
    seed: int
    warmup: int
    first_step: int
    end_step: int | None
    deterministic: Determinism
    ranks: int | None
    reference_ranks: int | None
    def split_dim(self, name: str, /) -> int | None: ...
    def json(self) -> str: ...
    def read_file(self, path: str | os.PathLike[str], /) -> None: ...
    def read_settings(self, text: str, origin: str, /) -> None: ...

class Stage:
    NONE: ClassVar[Stage]
    DYNAMO: ClassVar[Stage]
    AOT_AUTOGRAD: ClassVar[Stage]
    INDUCTOR: ClassVar[Stage]

class GraphBreak:
    def __init__(self, source: Source | None, reason: str, /) -> None: ...

class Compilation:
    graphs_run: int
    graph_breaks: int
    def __init__(
        self,
        graphs: int,
        graph_breaks: int,
        skipped_cuda_graphs: int,
        graphs_run: int,
        backends: set[str],
        breaks: list[GraphBreak],
        /,
    ) -> None: ...

class Calls:
    compared: int
    replays: int
    other_replays: int
    first_name: str

class Jitter:
    seed: int
    mirrored: bool
    least_eps: float
    first_step: int
    def __init__(self, number: int, audit_seed: int, first_step: int, /) -> None: ...

class Anchoring:
    set: str

class Following:
    trusts_updates: bool
    set: str
    dither: int
    uneven: list[tuple[str, int]]

class Trail:
    PLAIN: ClassVar[Trail]
    OPAQUE: ClassVar[Trail]
    KINKED: ClassVar[Trail]
    FRAGILE: ClassVar[Trail]
    value: int
    def __init__(self, value: int, /) -> None: ...

class Deviation:
    def __init__(self, error: float, scale: float, row: float, column: float, /) -> None: ...

class Outliers:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, indices: list[int], count: int, share: float, rest: float, factor: float | None
    ) -> None: ...

class Measurement:
    error: float
    trail: Trail
    is_far: bool
    eps: float
    coarsest_eps: float
    is_comparable: bool
    is_copy: bool
    is_of_change: bool
    was_replaced: bool
    is_trusted: bool
    candidate: Deviation
    eager: Deviation
    rows: Outliers
    columns: Outliers
    elements: Outliers
    def __init__(self, step: int, name: str, kind: int, occurrence: int, /) -> None: ...

class Placement:
    whole: list[int]
    segments: list[list[tuple[int, int]]]
    shape: list[int]
    def __init__(
        self,
        whole: list[int],
        segments: list[list[tuple[int, int]]],
        term: int = 0,
        terms: int = 1,
        weight: float = 1,
    ) -> None: ...
    @staticmethod
    def of_whole(shape: list[int], /) -> Placement: ...

class Placing:
    takes_whole: bool
    cuts: dict[str, list[Placement]]
    notes_lines: bool
    def parts_of(self, rank: int, /) -> dict[str, Placement]: ...

class RankLines:
    def __init__(
        self,
        outside_autograd: Source | None,
        unused_result: Source | None,
        reduction: Source | None,
        scaling: Source | None,
    ) -> None: ...

class RunPlan:
    placing: Placing | None
    role: Role
    purpose: str
    last_step: int | None
    stage: Stage | None
    jitter: Jitter | None
    capturing_steps: set[int] | None
    without_dropout: bool
    shares_batches: bool
    is_as_written: bool
    note_layers: bool
    tape_captures: bool
    tape_from: int | None
    tape_records: int
    writes: set[str]
    probe_losses: bool
    probe_input_grads: bool
    anchoring: Anchoring | None
    saved_calls: list[str]
    following: Following | None
    loss_factor: float
    inquiry: Inquiry | None
    log_records: int
    def __init__(self, role: Role, /) -> None: ...

class Inquiry:
    is_full: bool
    notes_mutations: bool
    protect: set[str]
    seeks_writer: bool

class Trial:
    claimed: float
    observed: float
    noise: float
    slack: float
    def __init__(
        self, claimed: float, observed: float, noise: float, slack: float, step: float, /
    ) -> None: ...

class Direction:
    RANDOM: ClassVar[Direction]
    STEEPEST: ClassVar[Direction]
    OUTWARD: ClassVar[Direction]
    LAST_LINE: ClassVar[Direction]
    PART: ClassVar[Direction]

class Portion:
    def __init__(self, pattern: str, indices: list[int], count: int, /) -> None: ...

class Derivative:
    position: int | None
    name: str
    form: str
    floor: float
    trials: dict[Direction, list[Trial]]
    part: Portion | None
    unwritten: Portion | None
    strides_error: float
    is_missing: bool

class TriedFunction:
    name: str
    modules: list[str]
    step: int
    source: Source | None
    is_compiled: bool
    must_take_any_strides: bool
    trouble: str
    derivatives: list[Derivative]

class Weighed:
    limit: float
    is_in_doubt: bool
    is_wrong: bool

CONFIRMING_TRIALS: int

def weigh_trials(trials: list[Trial], floor: float, /) -> Weighed: ...
def report_on(config: Config, function: TriedFunction, device: str, /) -> Report: ...

class Mutated:
    SAVED: ClassVar[Mutated]
    KEPT: ClassVar[Mutated]
    INPUT: ClassVar[Mutated]
    GRADIENT: ClassVar[Mutated]
    RECOMPUTED: ClassVar[Mutated]
    RESULT: ClassVar[Mutated]
    BUFFER: ClassVar[Mutated]
    value: int

LEAST_KEPT_SHARE: float

class Answers:
    functions: list[TriedFunction]
    writer: Source | None
    other_optimizers: set[str]
    replacements: dict[str, Source]
    def add_update(self, name: str, step: int, share: float, rate: float, /) -> None: ...
    def add_mutation(
        self,
        what: Mutated,
        key: str,
        step: int,
        site: str,
        function: str,
        source: Source | None,
        error: float,
        /,
    ) -> None: ...

class Source:
    file: str
    line: int
    code: str
    def __init__(self, file: str, line: int, code: str, /) -> None: ...

class Update:
    def __init__(
        self,
        settings: dict[str, str],
        source: Source | None,
        replayed: bool,
        without_gradient: set[str],
        /,
    ) -> None: ...

class Failure:
    message: str
    traceback: str
    def __init__(
        self,
        step: int | None,
        message: str,
        fix: str,
        source: Source | None,
        traceback: str,
        is_of_emulation: bool,
    ) -> None: ...

class Facts:
    lines: RankLines
    backend: str
    device: str
    rank: int
    is_script: bool
    stopped: bool
    open_step: int | None
    has_comm_hook: bool
    samples: dict[str, list[int]]
    has_fixed_batches: bool
    models: dict[str, set[str]]
    changed: set[str]
    used_compile_setting: bool
    replicas: dict[str, int]
    hides_micro_batches: bool
    watched: bool
    names: set[str]
    results: set[str]
    optimized: set[str]
    replays: list[int]
    captures: bool
    watched_late: bool
    limits: list[str]
    replay_steps: set[int]
    asked_if_capturing: bool
    dropouts: list[float]
    dropouts_left_out: list[float]
    draws: bool
    batch_norms: set[str]
    compilation: Compilation
    functions: dict[str, Calls]
    asked_role: bool
    failure: Failure | None
    refusals: list[Failure]
    def add_nodes(
        self, name: str, kind: int, before: bool, nodes: list[str], source: Source | None, /
    ) -> None: ...

class Fingerprint:
    hash: int
    norm: float
    largest: float
    nans: int
    infinities: int
    def sketch(self) -> list[float]: ...

class Record:
    name: str
    kind: str
    kind_number: int
    dtype: str
    shape: list[int]
    graph: int
    replay: int
    order: int
    invocation: int
    fingerprint: Fingerprint
    def capsule(self) -> CapsuleType:
        """For the shim. It holds only while the record lives."""

class Step:
    index: int
    records: list[Record]

class Trace:
    facts: Facts
    start: list[Record]
    steps: list[Step]
    lost: int
    is_cut_off: bool
    def digest(self, config: Config, /) -> bytes: ...
    def set_ranks(self, digests: list[bytes], /) -> None: ...

class Recording:
    format: int
    ranks: int
    config: Config
    provenance: str
    @staticmethod
    def create(path: Path, config: Config, provenance: str, ranks: int, /) -> Recording: ...
    @staticmethod
    def open(path: str | os.PathLike[str], /) -> Recording: ...
    def folder(self, rank: int, noise: int, /) -> Path: ...
    def noise_runs(self, rank: int, /) -> int: ...
    def read(self, rank: int, noise: int, /) -> Trace: ...

class RunWriter:
    def __init__(self, folder: Path, /) -> None: ...
    def finish(self, trace: Trace, /) -> None: ...

class Tracer:
    def __init__(self, config: Config, plan: RunPlan, shelf: str, /) -> None: ...
    def selects(self, name: str, kind: int, /) -> bool: ...
    def place(self, name: str, kind: int, placement: Placement | None, /) -> None: ...
    def begin_step(self, index: int | None, /) -> None: ...
    def end_start(self) -> None: ...
    def end_step(self, update: Update | None, /) -> None: ...
    def catch_up(self) -> None: ...
    def write(self, writer: RunWriter, facts: Facts, /) -> None: ...
    def take_anchors(self, of_start: bool, /) -> list[Record]: ...
    def close(
        self,
        facts: Facts,
        tape: CapsuleType | None,
        measurements: list[Measurement],
        answers: Answers,
        /,
    ) -> Trace: ...

class Report:
    def json(self) -> str: ...
    def text(self) -> str: ...
    def ballot(self) -> str: ...
    def speak_for_all(self, ballots: list[bytes], /) -> None: ...
    def set_subject(self, train: str, reference: str, torch: str, /) -> None: ...
    def headline(self) -> str: ...
    def lines(self) -> list[tuple[str, str]]: ...
    def grid(self) -> tuple[list[tuple[str, str]], list[int | None], NDArray[np.void], int]: ...

class Probe:
    id: int
    def __init__(
        self, keep_values: bool, in_eager: bool, records: int, value_bytes: int, value_replays: int
    ) -> None: ...
    def read(self, stream: tuple[int, int] | None, /) -> tuple[list[Record], int, int]: ...

LOSS: str
NOISE_RUNS: int

class Drift:
    def __init__(
        self,
        name: str,
        then: str,
        now: str,
        is_switch: bool,
        rewound: Callable[[], Trace] | None,
        /,
    ) -> None: ...

def without_probes(plan: RunPlan, /) -> RunPlan: ...
def wants_values(plan: RunPlan, /) -> bool: ...

class KnownRounding: ...

def audit_live(
    config: Config,
    run: Callable[[RunPlan], Trace | None],
    draws_otherwise: Callable[[], bool],
    drifts: Callable[[], list[Drift]],
    moved: Callable[[], set[str]],
    note_leak: Callable[[], None],
    known: KnownRounding,
    /,
) -> Report: ...

class GraphMap:
    def json(self, divergent: tuple[str, str] | None, /) -> str: ...
    def dot(self, divergent: tuple[str, str] | None, /) -> str: ...

def words() -> dict[str, list[str]]: ...
def pack_plan(plan: RunPlan, /) -> bytes: ...
def pack_share(trace: Trace, /) -> bytes: ...
def audit_ranks(config: Config, run: Callable[[RunPlan], list[bytes]], /) -> Report: ...
def pack_trace(trace: Trace, /) -> bytes: ...
def unpack_plan(data: bytes, /) -> RunPlan: ...
def unpack_trace(data: bytes, /) -> Trace: ...
def is_same_run(one: RunPlan, other: RunPlan, /) -> bool: ...
def elect(ballots: list[bytes], /) -> int: ...
def diff(config: Config, reference: Recording, candidate: Recording, /) -> Report: ...
def printable(text: str, /) -> str: ...
def inspect_graph(graph: int, /) -> GraphMap: ...
def graph_being_captured(stream: int, /) -> int: ...
def write_verbose_dump(graph: int, path: str, /) -> None: ...
def name_of_call(op: str, line: Source, /) -> str: ...
def audit(
    config: Config,
    run: Callable[[RunPlan], Trace],
    expect: Callable[[RunPlan], None],
    has_other_reference: bool,
    is_script: bool,
    anchor_bytes: int,
) -> Report: ...
def set_running_tape(tape: int, replay: int, /) -> None: ...
def cuda_version() -> int: ...
def device_bytes() -> int: ...
def free_retired() -> None: ...
