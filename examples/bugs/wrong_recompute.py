"""Checkpointing recomputed other values than the forward had, or changed a buffer a second time.

The evidence is the fingerprints of both passes. The line is the checkpoint's.
"""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gallery import Layer, fit, gradients_bug
from gradaudit import Run


@gradients_bug
def generator_of_its_own(run: Run, fixed: bool) -> None:
    """Checkpointing rewinds only torch's default generators, so the recompute has another mask."""
    generator = None if fixed else torch.Generator(run.device).manual_seed(0)

    def drop(x: Tensor) -> Tensor:
        return x * torch.empty_like(x).bernoulli_(0.5, generator=generator)

    fit(run, Layer(lambda x: checkpoint(drop, x, use_reentrant=False)))  # reported


@gradients_bug
def batch_norm_moves_twice(run: Run, fixed: bool) -> None:
    """The recompute moves a BatchNorm's running statistics again."""

    def block(x: Tensor, norm: nn.Module) -> Tensor:
        if fixed:
            return checkpoint(torch.tanh, norm(x), use_reentrant=True)
        return checkpoint(lambda h: norm(h).tanh(), x, use_reentrant=True)  # reported

    fit(run, Layer(block, nn.BatchNorm1d(16)))
