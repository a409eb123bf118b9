"""Every private PyTorch name that the package uses, so that a new release is checked here."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from gradaudit._native import core
from gradaudit._patching import patched

__all__ = ["OpOverload", "TorchDispatchMode"]


def op_name(op: OpOverload) -> str:
    """Such as "aten::add_", without the overload."""
    return str(op._schema.name)


def is_mutating(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def storage_id(tensor: torch.Tensor) -> int | None:
    """The same for all views of one storage while it lives; None for a tensor without one."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


@contextmanager
def below_autograd() -> Iterator[None]:
    """Dispatches ops as they are dispatched in a mode: without autograd, versions or autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def without_capturable_check() -> AbstractContextManager[None]:
    """Where a GPU exists, optimizers demand `capturable` in a capture, even of CPU tensors."""
    check = "_accelerator_graph_capture_health_check"
    return patched(torch.optim.Optimizer, check, lambda _self: None)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside what `torch.compile` returns for one; any other module itself."""
    inner: torch.nn.Module | None = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else inner


def uncompiled_path(path: str) -> str:
    """A name from `named_modules` as it would be if no module were compiled."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def run_hook_last(optimizer: torch.optim.Optimizer, hook_id: int) -> None:
    optimizer._optimizer_step_pre_hooks.move_to_end(hook_id)


def abandon_pool(device: int, pool: Any) -> None:
    """Ends the allocators' part in a capture that failed, where PyTorch has not."""
    with suppress(RuntimeError):
        core.end_pinned_allocation_to_pool(pool)
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
