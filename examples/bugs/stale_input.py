"""The graph reads a buffer that the loop no longer refreshes.

The evidence is a tensor from outside the graph that no op has written since the last replay, where
eager reads new values.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def rebound_input(run: Run, fixed: bool) -> None:
    """The loop assigns each batch to the name of the static input."""
    model, optimizer = classifier(run)
    static_x = torch.zeros(6, 8, device=run.device)

    @run.capture
    def step(y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(static_x), y))  # reported

    for x, y in batches(run):
        with run.step():
            static_x = static_x.copy_(x) if fixed else x
            step(y)


@bug
def forgotten_labels(run: Run, fixed: bool) -> None:
    """The inputs are passed in, and the labels are taken from the loop's variable."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, labels: torch.Tensor) -> None:
        logits = model(x)
        update(optimizer, cross_entropy(logits, labels if fixed else y))  # reported

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def autocast_weight_cache(run: Run, fixed: bool) -> None:
    """Training fills autocast's cache, so an evaluation that is captured then casts no weights."""
    model, optimizer = classifier(run)

    @run.capture
    @torch.no_grad()
    def evaluate(x: torch.Tensor) -> torch.Tensor:
        return model(x)  # reported

    for x, y in batches(run):
        with run.step():
            with torch.autocast(run.device.type, torch.bfloat16, cache_enabled=not fixed):
                loss = cross_entropy(model(x), y)
                evaluate(-x)
            update(optimizer, loss)
