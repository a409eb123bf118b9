"""Refuses what would make a CUDA capture wait for the GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradaudit._errors import NotCapturableError
from gradaudit._torch import internals, tree
from gradaudit._torch.patching import patched

FIXED_SHAPES = "keep shapes fixed: mask with torch.where instead of selecting elements"
ON_DEVICE = (
    "return the tensor and read it after the call, or use torch.where for a branch; an optimizer "
    "needs capturable=True on a GPU, and fused=True on a CPU"
)


def _throw(error: NotCapturableError) -> None:
    raise error


class SyncCheck:
    def __init__(self, device: torch.device, refuse: Callable[[NotCapturableError], None]) -> None:
        self._device = device
        self._refuse = refuse
        self.lenient = False

    def check(self, op: internals.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.lenient or not any(map(self.is_on_device, tree.tensors(args))):
            return
        if not isinstance(op, internals.OpOverload):
            self._check_control_flow(op.name(), args)
            return
        name = internals.op_name(op)
        if torch.Tag.data_dependent_output in op.tags or name == "aten::is_nonzero":
            self.note_read(".item() or a branch on a tensor" if "scalar" in name else str(op))
        elif name == "aten::_to_copy" and kwargs.get("device") and not kwargs.get("non_blocking"):
            if kwargs["device"].type != self._device.type:
                self.note_read("a copy to the CPU")
        elif _has_dynamic_shape(op, name, args, kwargs):
            message = f"the shape of {op} depends on a tensor's values, which takes a host sync"
            self._refuse(NotCapturableError(message, FIXED_SHAPES))

    def note_read(self, how: str) -> None:
        message = f"{how} is a host sync, which a graph cannot hold"
        self._refuse(NotCapturableError(message, ON_DEVICE))

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Of one that reads its step count on the host unless it is capturable."""
        name, groups = type(optimizer).__name__, optimizer.param_groups
        if self._device.type == "cuda" and not all(group["capturable"] for group in groups):
            raise NotCapturableError(
                f"{name} has capturable=False, so a graph cannot hold its update", ON_DEVICE
            )
        if self._device.type == "cpu" and not all(group.get("fused") for group in groups):
            raise NotCapturableError(
                f"on a CPU, {name} reads its step count with .item(), which no replay can repeat",
                "give it fused=True, or audit on a GPU with capturable=True",
                is_of_emulation=True,
            )

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._device.type

    def _check_control_flow(self, name: str, args: tuple[Any, ...]) -> None:
        """It reads its condition on the host. A loop's comes from all that the loop carries."""
        deciding = {"cond": args[:1], "while_loop": args}.get(name, ())
        if any(map(self.is_on_device, tree.tensors(deciding))):
            self.note_read(f"torch.{name}")


def _has_dynamic_shape(
    op: internals.OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    if name in ("aten::index", "aten::index_put", "aten::index_put_"):
        masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
        # Assigning one number through one mask is a masked_fill.
        is_fill = name != "aten::index" and len(masks) == 1 and args[2].numel() == 1
        return bool(masks) and not is_fill
    if name == "aten::one_hot":
        return len(args) < 2 or args[1] < 0
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


@contextmanager
def refusing(
    device: torch.device, refuse: Callable[[NotCapturableError], None] = _throw
) -> Iterator[SyncCheck]:
    """The caller passes each op to the check. Reads that reach no op are caught here."""
    syncs = SyncCheck(device, refuse)

    def refused(name: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)

        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if syncs.is_on_device(tensor):
                syncs.note_read("printing a tensor" if name == "__repr__" else f".{name}()")
            return original(tensor, *args, **kwargs)

        return method

    one_hot = torch.nn.functional.one_hot

    def unchecked_one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        # Only its CPU version reads the indices, to check their range.
        syncs.lenient = num_classes >= 0
        try:
            return one_hot(tensor, num_classes)
        finally:
            syncs.lenient = False

    with ExitStack() as stack:
        stack.enter_context(internals.before_health_checks(syncs.check_optimizer))
        for name in ("tolist", "numpy", "__repr__"):
            stack.enter_context(patched(torch.Tensor, name, refused(name)))
        stack.enter_context(patched(torch.nn.functional, "one_hot", unchecked_one_hot))
        yield syncs
