"""State differs before the first step.

The evidence is a parameter, buffer, watched tensor or optimizer state that differs when the first
compared step begins. Optimizer state that is absent on one side and zero on the other is no fault.
"""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def warm_up_that_trains(run: Run, fixed: bool) -> None:
    """The step is warmed up and captured on dummy data, optimizer and all."""
    model, optimizer = classifier(run)
    saved = copy.deepcopy(model.state_dict())

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))

    if not run.is_reference:
        for x, y in batches(run, 3):
            step(torch.randn_like(x), y)
        if fixed:
            model.load_state_dict(saved)
    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def warm_up_with_batch_norm(run: Run, fixed: bool) -> None:
    """The warm-up leaves the weights alone, but BatchNorm counts its batches."""
    model, optimizer = classifier(run, nn.BatchNorm1d(16))

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()

    if not run.is_reference:
        for x, y in batches(run, 3):
            backward(x, y)
        if fixed:
            model.middle.reset_running_stats()
    for x, y in batches(run):
        with run.step():
            backward(x, y)
            optimizer.step()
