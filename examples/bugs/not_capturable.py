"""Capture or replay is impossible.

The evidence is the exception that ended the candidate run, where the reference had none. The next
audit in the same process works as usual.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def logged_loss(run: Run, fixed: bool) -> None:
    """The step reads its loss for a log."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | float:
        loss = cross_entropy(model(x), y)
        update(optimizer, loss)
        return loss.detach() if fixed else loss.item()  # reported

    for x, y in batches(run):
        with run.step():
            float(step(x, y))


@bug
def selected_rows(run: Run, fixed: bool) -> None:
    """Padding is dropped with a boolean mask, so a shape depends on the data."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        losses = cross_entropy(model(x), y, reduction="none")
        kept = torch.where(y > 0, losses, 0) if fixed else losses[y > 0]  # reported
        update(optimizer, kept.sum())

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def short_last_batch(run: Run, fixed: bool) -> None:
    """The last batch of an epoch is smaller."""
    model, optimizer = classifier(run)

    def step(x: torch.Tensor) -> None:
        update(optimizer, model(x).square().mean())

    graphed = run.capture(step)
    for x in torch.randn(32, 8, device=run.device).split(6):
        with run.step():
            (step if fixed and len(x) < 6 else graphed)(x)  # reported
