"""Tensors' values, each put back at the address that it had."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradaudit._native.shims import shim
from gradaudit._torch import internals, tree
from gradaudit._torch.ops import Call, OpMode


class Memory:
    def __init__(self, *, on_host: bool) -> None:
        self._on_host = on_host
        # Each tensor with an alias, which keeps the memory and the form that it had.
        self._bound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Bytes, with their copies. A write to those changes no version that autograd knows.
        self._spans: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self.saved: list[torch.Tensor] = []

    def bind(self, tensors: Iterable[torch.Tensor]) -> None:
        """Notes only where each lies."""
        with _plainly():
            for tensor in tensors:
                for part in _parts_of(tensor):
                    if id(part) not in self._bound:
                        self._bound[id(part)] = part, part.detach()

    def save(self, tensors: Iterable[torch.Tensor]) -> None:
        with _plainly():
            parts = [part for tensor in tensors for part in _parts_of(tensor)]
            self.bind(parts)
            for part in parts:
                if (
                    internals.has_values(part)
                    and part.numel()
                    and _place_of(part) not in self._spans
                ):
                    span = _span_of(part)
                    values = span.to("cpu" if self._on_host else span.device, copy=True)
                    self._spans[_place_of(part)] = span, values
                    self.saved.append(part)

    def forget_freed(self) -> None:
        """FSDP frees each layer's whole weights after their use."""
        self._spans = {key: one for key, one in self._spans.items() if _is_there(one[0])}

    def restore(self) -> None:
        """Where two overlap, the one that was saved first counts."""
        with _plainly():
            for tensor, alias in self._bound.values():
                if _place_of(tensor) != _place_of(alias):
                    tensor.data = alias
            for span, values in reversed(self._spans.values()):
                if _is_there(span):
                    span.copy_(values)


class Journal(OpMode):
    """Saves each tensor that was there before it, just before an op first writes to that."""

    skips_views = True

    def __init__(self, memories: list[Memory]) -> None:
        super().__init__()
        self._memories = memories
        self._new: set[int] = set()

    def handle(self, call: Call) -> Any:
        if call.writes:
            old = [t for t in call.written_tensors() if shim.storage_id(t) not in self._new]
            if any(tensor.is_sparse for tensor in old):
                raise RuntimeError("it writes to a sparse tensor, which could not be put back")
            for memory in self._memories if old else ():
                memory.save(old)
            return call.run()
        result = call.run()
        made = tree.tensors(result)
        for tensor, is_new in zip(made, call.are_new(made), strict=True):
            if is_new and tensor.layout == torch.strided:
                self._new.add(shim.storage_id(tensor))
        if internals.is_collective(call.namespace):
            for memory in self._memories:
                memory.forget_freed()
        return result


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    where = shim.storage_id(tensor), tensor.storage_offset()
    return *where, tensor.shape, tensor.stride(), tensor.dtype


@contextmanager
def _plainly() -> Iterator[None]:
    with internals.unobserved(), torch.inference_mode(mode=False), torch.no_grad():
        yield


def _parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors that hold its values."""
    local = internals.local_part(tensor)
    if inner := internals.parts_of(local):
        return [part for _, one in inner for part in _parts_of(one)]
    is_strided = local.layout == torch.strided and not local.is_nested
    return [local] if is_strided and not torch.nn.parameter.is_lazy(local) else []


def _span_of(tensor: torch.Tensor) -> torch.Tensor:
    reach = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = tensor.element_size()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(), int(tensor.storage_offset()) * size, [reach * size], [1]
    )


def _is_there(span: torch.Tensor) -> bool:
    return span.untyped_storage().nbytes() >= span.storage_offset() + len(span)
