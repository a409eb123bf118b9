"""A tensor that was still needed was overwritten, where autograd cannot see it.

The evidence is another fingerprint where the tensor is used than where it was saved or passed, and
other gradients in a run that gives it a copy. The line is the writer's. These loops write through
`.data`, which autograd misses just as it misses a Triton kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gallery import Layer, fit, gradients_bug
from gradaudit import Run


@gradients_bug
def forward_in_place(run: Run, fixed: bool) -> None:
    """A kernel works in place, and the tanh before it has saved that very tensor."""

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            memory = x.clone() if fixed else x.data
            memory *= 2  # reported
            return memory

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad * 2

    fit(run, nn.Sequential(nn.Tanh(), Layer(Double.apply)))


@gradients_bug
def backward_in_place(run: Run, fixed: bool) -> None:
    """A backward reuses the incoming gradient's memory, which the residual branch shares."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            memory = grad.clone() if fixed else grad.data
            memory *= ctx.saved_tensors[0].cos()  # reported
            return memory

    fit(run, Layer(lambda x: x + Sine.apply(x)))


@gradients_bug
def shared_workspace(run: Run, fixed: bool) -> None:
    """Two calls keep their masks on `ctx`, and both masks lie in one workspace."""
    workspace = torch.empty(6, 16, device=run.device)

    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.mask = torch.empty_like(x) if fixed else workspace
            ctx.mask.copy_(x > 0)  # reported
            return x * ctx.mask

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad * ctx.mask

    fit(run, nn.Sequential(Layer(Relu.apply), nn.Linear(16, 16), Layer(Relu.apply)))
