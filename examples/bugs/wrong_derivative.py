"""A backward is not its forward's derivative.

The evidence is a forward that, for small steps of an input, moves otherwise than the backward says.
`evidence.argument` is that input's position.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gallery import Layer, fit, gradients_bug
from gradaudit import Run


@gradients_bug
def missing_term(run: Run, fixed: bool) -> None:
    """A norm's backward forgets that its scale depends on the input too."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            scale = x.square().mean(-1, keepdim=True).rsqrt()
            ctx.save_for_backward(x * scale, scale)
            return x * scale

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:  # reported
            y, scale = ctx.saved_tensors
            along = (grad * y).mean(-1, keepdim=True) if fixed else 0
            return scale * (grad - y * along)

    fit(run, Layer(Norm.apply))


@gradients_bug
def weight_applied_twice(run: Run, fixed: bool) -> None:
    """The backward is right while the weight is still all ones, as it is when training starts."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # reported
            x, weight = ctx.saved_tensors
            return grad * (weight if fixed else weight * weight), (grad * x).sum(0)

    fit(run, Layer(Scale.apply, nn.Parameter(torch.ones(16))))


@gradients_bug
def last_block_left_out(run: Run, fixed: bool) -> None:
    """The bias's gradient is summed in blocks of 4 rows, and the batch has 6."""

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
            return x + bias

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # reported
            blocks = (len(grad) + 3) // 4 if fixed else len(grad) // 4
            return grad, grad[: 4 * blocks].sum(0)

    fit(run, Layer(Shift.apply, nn.Parameter(torch.zeros(16))))
