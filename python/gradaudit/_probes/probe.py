"""Probes that are placed by hand."""

from types import TracebackType
from typing import Any, Literal, TypeVar

import torch

from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._probes.leaves import LeafHooks

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)

# Unless `replays` says otherwise, a captured probe has room for the values of as many replays as
# fit in this many bytes, and for at least this many.
_VALUE_BYTES = 64 << 20
_VALUE_REPLAYS = 16


class Observation:
    """What one probe saw once. `Probe.read` makes these."""

    def __init__(self, record: core.Record) -> None:
        self._record = record
        self.name: str = record.name
        self.kind: str = record.kind
        self.graph: int = record.graph
        self.replay: int = record.replay
        self.invocation: int = record.invocation
        self.order: int = record.order
        self.shape = torch.Size(record.shape)
        self.dtype: torch.dtype = getattr(torch, record.dtype)
        self.hash: int = record.fingerprint.hash
        self.norm: float = record.fingerprint.norm
        self.largest: float = record.fingerprint.largest
        self.nans: int = record.fingerprint.nans
        self.infinities: int = record.fingerprint.infinities

    def tensor(self) -> torch.Tensor:
        """A copy of the values, on the CPU."""
        values = shim.tensor_of(self._record.capsule())
        if values is None:
            raise RuntimeError(
                f"no values were kept for {self.name!r}: the probe needs keep='values', and "
                "room for every replay between two reads"
            )
        return values

    def __repr__(self) -> str:
        return (
            f"Observation({self.name!r}, {self.kind}, replay={self.replay}, order={self.order}, "
            f"shape={tuple(self.shape)}, dtype={self.dtype}, norm={self.norm:.6g})"
        )


class Probe:
    """Records tensors from inside a CUDA graph, on every replay.

    Args:
        keep: "values", or "fingerprint" for only a hash and statistics.
        when: "capture" ignores calls outside a capture, such as a warm-up; "always" does not.
        capacity: how many observations a GPU holds between two reads.
        replays: how many replays' values each captured probe holds between two reads. By default,
            as many as fit in 64 MiB, and at least 16.
    """

    def __init__(
        self,
        keep: Literal["values", "fingerprint"] = "values",
        when: Literal["capture", "always"] = "capture",
        *,
        capacity: int = 12288,
        replays: int | None = None,
    ) -> None:
        if keep not in ("values", "fingerprint"):
            raise ConfigError(f"keep must be 'values' or 'fingerprint'; got {keep!r}")
        if when not in ("capture", "always"):
            raise ConfigError(f"when must be 'capture' or 'always'; got {when!r}")
        for label, count in (
            ("capacity", capacity),
            ("replays", 1 if replays is None else replays),
        ):
            if not isinstance(count, int) or count < 1:
                raise ConfigError(f"{label} must be a positive whole number; got {count!r}")
        recorder = core.Probe(
            keep_values=keep == "values",
            in_eager=when == "always",
            records=capacity,
            value_bytes=0 if replays else _VALUE_BYTES,
            value_replays=replays or _VALUE_REPLAYS,
        )
        self._recorder: core.Probe | None = recorder
        self._leaves = LeafHooks(recorder.id)
        self._unread: list[Observation] = []

    def __call__(self, tensor: _Tensor, name: str) -> _Tensor:
        """Observes the tensor, and returns the very same object."""
        shim.observe(tensor, name, core.Kind.VALUE.value, self._id(tensor, name), None)
        return tensor

    def grad(self, tensor: _Tensor, name: str) -> _Tensor:
        """Observes an activation's gradient, or what each backward contributes to a parameter."""
        recorder = self._id(tensor, name)
        if not self._can_have_grad(tensor, name):
            return tensor
        if tensor.is_leaf:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            kind = core.Kind.PARAM_GRAD if is_parameter else core.Kind.GRAD
            self._leaves.attach(tensor, name, kind)
        else:
            shim.observe_grad(tensor, name, core.Kind.GRAD.value, recorder)
        return tensor

    def accumulated_grad(self, tensor: _Tensor, name: str) -> _Tensor:
        """Observes a leaf's `.grad` each time that a backward has added to it."""
        self._id(tensor, name)
        if not tensor.is_leaf:
            raise ConfigError(f"{name!r} is not a leaf tensor, so it has no .grad; use Probe.grad")
        if self._can_have_grad(tensor, name):
            self._leaves.attach(tensor, name, core.Kind.ACCUMULATED_GRAD)
        return tensor

    def branch(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A view of the tensor; only the gradient that flows through that view is observed."""
        recorder = self._id(tensor, name)
        return shim.branch(tensor, name, recorder) if self._can_have_grad(tensor, name) else tensor

    def read(self, stream: torch.cuda.Stream | None = None) -> list[Observation]:
        """All observations since the last read. Waits only for `stream`, or the current one."""
        where = None if stream is None else (stream.device.index, stream.cuda_stream)
        records, lost, lost_values = self._open().read(where)
        self._unread += map(Observation, records)
        if lost or lost_values:
            raise RuntimeError(
                f"the probe ran out of room: {lost} observations and the values of {lost_values} "
                "more were lost. Read more often, or raise capacity and replays. "
                "The next read returns what was kept."
            )
        seen, self._unread = self._unread, []
        return seen

    def close(self) -> None:
        """Removes the hooks. Graphs that hold these probes may go on replaying."""
        self._leaves.remove()
        self._recorder = None
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            core.free_retired()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open(self) -> core.Probe:
        if self._recorder is None:
            raise ConfigError("this probe is closed")
        return self._recorder

    def _id(self, tensor: Any, name: Any) -> int:
        require_tensor_and_name(tensor, name)
        return self._open().id

    @staticmethod
    def _can_have_grad(tensor: torch.Tensor, name: str) -> bool:
        """The same code may run under no_grad; otherwise such a probe is a mistake."""
        if not tensor.requires_grad and torch.is_grad_enabled():
            raise ConfigError(f"{name!r} does not require a gradient, so none can be probed")
        return tensor.requires_grad


def require_tensor_and_name(tensor: Any, name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"a probe's name must be text that is not empty; got {name!r}")
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"the probe {name!r} needs a tensor; got {type(tensor).__name__}")
