"""Tensors' values, each put back at the address that it had."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from gradaudit._native import core
from gradaudit._torch import internals, tree
from gradaudit._torch.ops import Call, OpMode


class _Saved(NamedTuple):
    tensor: torch.Tensor
    alias: torch.Tensor  # It keeps the memory and the form that the tensor had.
    span: torch.Tensor  # Those bytes. A write to them changes no version that autograd knows.
    values: torch.Tensor


class Memory:
    def __init__(self, *, on_host: bool) -> None:
        self._on_host = on_host
        self._saved: dict[tuple[Any, ...], _Saved] = {}

    def tensors(self) -> list[torch.Tensor]:
        return [saved.tensor for saved in self._saved.values()]

    def save(self, tensors: Iterable[torch.Tensor]) -> None:
        with internals.unobserved():
            for tensor in tensors:
                self._save(tensor)

    def forget_freed(self) -> None:
        """FSDP frees each layer's whole weights after their use."""
        for key in [key for key, saved in self._saved.items() if not _is_there(saved)]:
            del self._saved[key]

    def restore(self) -> None:
        """Where two overlap, the one that was saved first counts."""
        with internals.unobserved():
            for saved in filter(_is_there, reversed(self._saved.values())):
                if _place_of(saved.tensor) != _place_of(saved.alias):
                    saved.tensor.data = saved.alias
                saved.span.copy_(saved.values)

    def _save(self, tensor: torch.Tensor) -> None:
        if internals.is_distributed(tensor):
            return self._save(internals.local_part(tensor))
        if parts := internals.parts_of(tensor):
            return self.save(part for _, part in parts)
        if tensor.numel() == 0 or not internals.has_values(tensor):
            return None
        if (key := _place_of(tensor)) not in self._saved:
            reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            size = tensor.element_size()
            span = tensor.new_empty(0, dtype=torch.uint8).set_(
                tensor.untyped_storage(), int(tensor.storage_offset()) * size, [reach * size], [1]
            )
            values = span.to("cpu" if self._on_host else span.device, copy=True)
            self._saved[key] = _Saved(tensor, tensor.detach(), span, values)
        return None


class Journal(OpMode):
    """Saves each tensor that was there before it, just before an op first writes to that."""

    skips_views = True

    def __init__(self, memories: list[Memory]) -> None:
        super().__init__()
        self._memories = memories
        self._new: set[int] = set()

    def handle(self, call: Call) -> Any:
        if call.writes:
            old = [t for t in call.written_tensors() if core.storage_id(t) not in self._new]
            if any(tensor.is_sparse for tensor in old):
                raise RuntimeError("it writes to a sparse tensor, which could not be put back")
            for memory in self._memories if old else ():
                memory.save(old)
            return call.run()
        result = call.run()
        made = tree.tensors(result)
        for tensor, is_new in zip(made, call.are_new(made), strict=True):
            if is_new and tensor.layout == torch.strided:
                self._new.add(core.storage_id(tensor))
        if internals.is_collective(call.namespace):
            for memory in self._memories:
                memory.forget_freed()
        return result


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    where = core.storage_id(tensor), tensor.storage_offset()
    return *where, tensor.shape, tensor.stride(), tensor.dtype


def _is_there(saved: _Saved) -> bool:
    return saved.span.untyped_storage().nbytes() >= saved.span.storage_offset() + len(saved.span)
