"""Random draws repeat, or are not eager's.

The evidence is a random op with the same inputs and arguments in both runs, and another result.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def generator_restored_around_replays(run: Run, fixed: bool) -> None:
    """A guard that should hide the warm-up's draws is left around every call."""
    model, optimizer = classifier(run, nn.Dropout())
    gpus = [run.device] if run.device.type == "cuda" else []

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))  # reported

    for x, y in batches(run):
        with run.step(), torch.random.fork_rng(gpus, enabled=not (fixed or run.is_reference)):
            step(x, y)


@bug
def checkpoint_without_generator_state(run: Run, fixed: bool) -> None:
    """For the graph's sake, checkpointing keeps no generator state: backward draws anew."""
    model, optimizer = classifier(run, nn.Dropout())
    options = {"use_reentrant": False, "preserve_rng_state": fixed or run.is_reference}

    def forward(x: torch.Tensor) -> torch.Tensor:
        return model(x)  # reported

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(checkpoint(forward, x, **options), y))

    for x, y in batches(run):
        with run.step():
            step(x, y)
