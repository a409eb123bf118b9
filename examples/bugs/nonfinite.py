"""A NaN or an infinity: where the reference has none, or under `check: gradients`, in an update.

That check follows it back through the step's ops, to the first that made one from finite numbers.
It passes over the infinities of masks, and over updates that a GradScaler skips.
"""

import torch
from torch import Tensor

from gallery import Layer, fit, gradients_bug
from gradaudit import Run


@gradients_bug
def root_behind_a_where(run: Run, fixed: bool) -> None:
    """The forward hides the roots of negative numbers, and the backward multiplies them by 0."""

    def root(x: Tensor) -> Tensor:
        roots = (x.clamp_min(1e-3) if fixed else x).sqrt()  # reported
        return torch.where(x > 0, roots, 0)

    fit(run, Layer(root))


@gradients_bug
def row_with_everything_masked(run: Run, fixed: bool) -> None:
    """A softmax gets a row that is all minus infinity."""

    def attend(scores: Tensor) -> Tensor:
        is_padding = torch.arange(len(scores), device=run.device)[:, None] == 5
        masked = scores.masked_fill(is_padding, -1e9 if fixed else -torch.inf)
        return masked.softmax(-1)  # reported

    fit(run, Layer(attend))
