"""Follows a CUDA graph's rules on any device: records ATen calls, and runs them again."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradaudit import _torch, _tree
from gradaudit._backends import host_syncs
from gradaudit._backends.graphed import Graph, GraphBackend
from gradaudit._errors import NotCapturableError
from gradaudit._graphs import Graphs
from gradaudit._native import core
from gradaudit._patching import patched

_tape_ids = itertools.count(1)

# These launch no kernel.
_ALLOCATIONS = {
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
}


class ReplayBackend(GraphBackend):
    def record(self, call: Callable[[], Any]) -> tuple[Graph, Any]:
        # Recording has to run the ops, to learn their results' shapes, so it is the first replay.
        tape = _Tape(self.graphs)
        with ExitStack() as stack:
            stack.enter_context(self.graphs.capture(tape))
            stack.enter_context(tape.running())
            stack.enter_context(_seeming_to_capture(self.device))
            stack.enter_context(_recording_generators(tape, self.device))
            syncs = stack.enter_context(host_syncs.refusing(self.device))
            stack.enter_context(_Recording(tape, self.device, syncs))
            return tape, call()

    def limits(self) -> list[str]:
        return ["the replay backend sees neither streams nor kernels outside ATen"]


class _Tape:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self._id = next(_tape_ids)
        self._replays = 0
        self.actions: list[Callable[[], object]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        self._replays += 1
        self._graphs.count_replay(self)
        core.set_running_tape(self._id, self._replays)
        try:
            yield
        finally:
            core.set_running_tape(0, 0)

    def replay(self) -> None:
        with self.running(), _torch.below_autograd(), torch.no_grad():
            for action in self.actions:
                action()


@dataclass
class _Call:
    """An op with its arguments as they were: later changes to the user's tensors' shapes, storages
    or versions do not reach it."""

    op: _torch.OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_mode: bool  # The oneDNN LSTM writes its workspace only with gradients on.
    outputs: list[torch.Tensor | None]  # None for one that lies in an argument's memory.

    def __call__(self) -> None:
        torch.set_grad_enabled(self.grad_mode)
        results = _tree.tensors(self.op(*self.args, **self.kwargs))
        for buffer, result in zip(self.outputs, results, strict=True):
            if buffer is not None:
                self._store(buffer, result)

    def _store(self, buffer: torch.Tensor, result: torch.Tensor) -> None:
        if buffer.is_sparse:
            for old, new in zip(*map(_torch.sparse_parts, (buffer, result)), strict=True):
                self._store(old, new)
        elif buffer.shape == result.shape:
            buffer.copy_(result)
        else:
            raise NotCapturableError(
                f"{self.op} gave {list(buffer.shape)} at the capture, and {list(result.shape)} now",
                host_syncs.FIXED_SHAPES,
            )


class _Recording(_torch.TorchDispatchMode):
    def __init__(self, tape: _Tape, device: torch.device, syncs: host_syncs.Guard) -> None:
        super().__init__()
        self._actions = tape.actions
        self._device = device
        self._syncs = syncs

    def __torch_dispatch__(
        self,
        func: _torch.OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self._syncs.check(func, args, kwargs)
        result = func(*args, **kwargs)
        inputs, outputs = _tree.tensors((args, kwargs)), _tree.tensors(result)
        name = _torch.op_name(func)
        if not any(map(self._is_on_device, inputs + outputs)) or name in _ALLOCATIONS:
            return result
        if name == "aten::lift_fresh":  # torch.tensor(...): later ops may overwrite it.
            buffer, constant = result.detach(), result.clone()
            self._actions.append(lambda: buffer.copy_(constant))
            return result

        given = {_torch.storage_id(tensor) for tensor in inputs} - {None}
        fresh = [None if _torch.storage_id(out) in given else out.detach() for out in outputs]
        only_views = outputs and all(out is None for out in fresh) and not _torch.is_mutating(func)
        if not only_views and torch.Tag.inplace_view not in func.tags:
            args, kwargs = _tree.map_tensors((args, kwargs), self._freeze)
            self._actions.append(_Call(func, args, kwargs, torch.is_grad_enabled(), fresh))
        return result

    def _is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._device.type

    def _freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        """A kernel takes a host scalar by value. Holding a tensor itself, rather than an alias,
        would keep autograd from using it as `.grad`."""
        is_host_scalar = tensor.dim() == 0 and not self._is_on_device(tensor)
        return tensor.clone() if is_host_scalar and not tensor.is_pinned() else tensor.detach()


@contextmanager
def _seeming_to_capture(device: torch.device) -> Iterator[None]:
    """Libraries such as transformers avoid host syncs when they find a capture."""
    with ExitStack() as stack:
        for module in (torch.cuda, torch.cuda.graphs):
            stack.enter_context(patched(module, "is_current_stream_capturing", lambda: True))
        if device.type == "cpu":
            stack.enter_context(_torch.without_capturable_check())
        yield


@contextmanager
def _recording_generators(tape: _Tape, device: torch.device) -> Iterator[None]:
    """Checkpointing saves and restores the generator, so that its rerun draws the same dropout."""
    homes: list[Any] = [torch, torch.random] if device.type == "cpu" else [torch.cuda]
    get_state, set_state = homes[0].get_rng_state, homes[0].set_rng_state

    def recorded_get(*args: Any, **kwargs: Any) -> torch.Tensor:
        state: torch.Tensor = get_state(*args, **kwargs)
        tape.actions.append(lambda: state.copy_(get_state(*args, **kwargs)))
        return state

    def recorded_set(*args: Any, **kwargs: Any) -> None:
        set_state(*args, **kwargs)
        tape.actions.append(lambda: set_state(*args, **kwargs))

    with ExitStack() as stack:
        for home in homes:
            stack.enter_context(patched(home, "get_rng_state", recorded_get))
            stack.enter_context(patched(home, "set_rng_state", recorded_set))
        yield
