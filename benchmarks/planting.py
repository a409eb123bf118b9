"""Plants a wrong factor in a layer: in all of a tensor, in one row, or in one column."""

from typing import Any, NamedTuple

import torch
from torch import nn

ALL = -1


class Fault(NamedTuple):
    layer: str
    phase: str  # "forward" changes its output, and "backward" its input's gradient.
    factor: float
    row: int = ALL
    column: int = ALL


def matrix_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the rows and columns that a report counts."""
    return (tensor.movedim(1, -1) if tensor.dim() == 4 else tensor).flatten(0, -2)


def _times(tensor: torch.Tensor, factor: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
    last = tensor.movedim(1, -1) if tensor.dim() == 4 else tensor
    rows = torch.arange(last.numel() // last.shape[-1], device=last.device).view(
        *last.shape[:-1], 1
    )
    columns = torch.arange(last.shape[-1], device=last.device)
    hit = ((rows == place[0]) | (place[0] == ALL)) & ((columns == place[1]) | (place[1] == ALL))
    gains = torch.where(hit, factor, 1)
    return (tensor * (gains.movedim(-1, 1) if tensor.dim() == 4 else gains)).to(tensor.dtype)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, factor: torch.Tensor, place: torch.Tensor) -> Any:
        ctx.save_for_backward(factor, place)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _times(gradients[0], *ctx.saved_tensors), None, None


def plant(model: nn.Module, layers: list[str], fault: Fault) -> None:
    """All of `layers` get the same code, so that every fault shares one compiled graph."""
    device = next(model.parameters()).device
    for name in layers:
        layer: Any = model.get_submodule(name)
        is_hit = [name == fault.layer and phase == fault.phase for phase in ("forward", "backward")]
        layer.factors = torch.tensor(
            [fault.factor if hit else 1.0 for hit in is_hit], device=device
        )
        layer.place = torch.tensor([fault.row, fault.column], device=device)
        layer.__class__ = _with_faults(type(layer))


_CLASSES: dict[type, type] = {}


def _with_faults(base: Any) -> type:
    class Planted(base):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            y = super().forward(_Backward.apply(x, self.factors[1], self.place))
            return _times(y, self.factors[0], self.place)

    return _CLASSES.setdefault(base, Planted)
