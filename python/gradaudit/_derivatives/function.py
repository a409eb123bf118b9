"""Calls a function again and again, each time on copies of its tensors and with the same draws."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from gradaudit._torch import internals, tree
from gradaudit._torch.ops import Call, HandingMode
from gradaudit._torch.patching import patched

Tensors = list[torch.Tensor]


class UntriableError(Exception):
    """Its text says why, after the function's name."""


class Argument(NamedTuple):
    position: int | None
    name: str  # Where it has no position.


@dataclass
class Function:
    call: Callable[[Tensors], Any]  # Takes all of `tensors`, and may write to them.
    tensors: Tensors
    arguments: dict[int, Argument]  # Those of `tensors` that need a gradient.
    autocast: dict[str, torch.dtype]  # By the type of device.
    # The tensors that have attributes. A backward may add to one's `main_grad`, as Megatron's do.
    owners: dict[int, torch.Tensor] = field(default_factory=dict)
    is_compiled: bool = False  # A dispatch mode would not see its allocations.

    def results(self, changed: dict[int, torch.Tensor]) -> Tensors:
        """Those that have a gradient."""
        return [result.detach() for result in self._run(changed)[1]]

    def gradients(
        self,
        changed: dict[int, torch.Tensor],
        incoming: Callable[[Tensors], Tensors],
        blank: float = math.nan,
    ) -> dict[int, torch.Tensor | None]:
        """`incoming` is given the results."""
        with ExitStack() as stack:
            sums = {
                index: torch.zeros_like(main)
                for index, owner in self.owners.items()
                if isinstance(main := vars(owner).get("main_grad"), torch.Tensor)
            }
            for index, zeros in sums.items():
                stack.enter_context(patched(self.owners[index], "main_grad", zeros))
            stack.enter_context(self.watched(blank))
            leaves, results = self._run(changed)
            given = [copy_of(grad) for grad in incoming([result.detach() for result in results])]
            found = _backward(results, list(leaves.values()), given)
        returned = {
            index: grad.to_dense() if grad is not None else None
            for index, grad in zip(leaves, found, strict=True)
        }
        return returned | {i: grad for i, grad in sums.items() if i in leaves and grad.any()}

    def watched(self, blank: float = math.nan) -> AbstractContextManager[Any]:
        """Within it, a collective raises, and new memory holds `blank` until it is written."""

        def handle(call: Call) -> Any:
            if internals.is_collective(call.namespace):
                raise UntriableError("it talks to other ranks")
            result = call.run()
            if call.is_allocation and result.is_floating_point() and result.element_size() > 1:
                result.fill_(blank)
            return result

        return nullcontext() if self.is_compiled else HandingMode(handle, skips_views=True)

    def _run(self, changed: dict[int, torch.Tensor]) -> tuple[dict[int, torch.Tensor], Tensors]:
        values = [changed.get(index, tensor) for index, tensor in enumerate(self.tensors)]
        leaves = {index: values[index].detach().requires_grad_() for index in self.arguments}
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            # No leaves, since a function may work in place.
            copies = [
                copy_of(leaves.get(index, value), like=self.tensors[index])
                for index, value in enumerate(values)
            ]
            for index, owner in self.owners.items():
                vars(copies[index]).update(vars(owner))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            _seed(self.tensors)
            results = [result for result in tree.tensors(self.call(copies)) if result.requires_grad]
            if not all(map(is_plain, results)):
                raise UntriableError("it returns a tensor that is sparse, nested or a subclass")
            real = [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results]
        return leaves, real


def _backward(
    results: Tensors, leaves: Tensors, incoming: Tensors
) -> tuple[torch.Tensor | None, ...]:
    try:
        return torch.autograd.grad(results, leaves, incoming, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" in str(error):
            raise UntriableError("it uses reentrant checkpointing") from None
        raise


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_own = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_own and is_dense and (tensor.numel() == 0 or internals.has_values(tensor))


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether some of its elements may share their memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def copy_of(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """With the same strides, or those of `like`. An expanded one stays so unless it has a
    gradient."""
    like = tensor if like is None else like
    if not is_expanded(like):
        return like.new_empty_strided(like.shape, like.stride()).copy_(tensor)
    if tensor.requires_grad or 0 not in like.stride():
        return tensor.clone(memory_format=torch.contiguous_format)
    part = tensor[tuple(slice(None if stride else 1) for stride in like.stride())]
    return part.clone().expand(like.shape)


def autocast_now() -> dict[str, torch.dtype]:
    return {
        device: torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    }


@contextmanager
def generators_restored() -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _seed(tensors: Tensors) -> None:
    torch.default_generator.manual_seed(0)
    for index in {tensor.device.index for tensor in tensors if tensor.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(0)
    random.seed(0)
    np.random.seed(0)
