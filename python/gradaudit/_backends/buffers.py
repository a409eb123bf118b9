"""The static buffers that stand for a graph's arguments."""

from typing import Any

import torch

from gradaudit._errors import NotCapturableError
from gradaudit._torch import tree

FIXED_ARGUMENTS = "a graph has fixed shapes: pad or drop an odd batch, or run it eagerly"


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    return dict(tree.named_tensors(args, "argument") + tree.named_tensors(kwargs, "argument"))


def form_of(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "no tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} on {tensor.device}"


def static_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.nn.Parameter):
        return tensor  # It is static already, and a copy would get its gradient.
    if tensor.layout != torch.strided:
        raise NotCapturableError(
            "a sparse argument cannot be copied into a static buffer", "pass it as a dense tensor"
        )
    # Other strides could select other kernels than eager's. Overlapping ones cannot be refilled.
    with torch.inference_mode(False):
        if _overlaps(tensor):
            buffer = tensor.new_empty(tensor.shape)
        else:
            buffer = tensor.new_empty_strided(tensor.shape, tensor.stride())
    fill(buffer, tensor)
    return buffer.requires_grad_(tensor.requires_grad)


def _overlaps(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def fill(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    with torch.no_grad():
        buffer.copy_(tensor)
