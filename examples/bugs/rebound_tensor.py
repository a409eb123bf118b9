"""A parameter, `.grad`, buffer or attribute now lives elsewhere than the graph thinks.

The evidence is a watched name that points at another storage than at the capture, or a value that
each call makes anew for the next.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def clipped_weights(run: Run, fixed: bool) -> None:
    """Weights are clipped between steps, by assignment."""
    model, optimizer = classifier(run)
    weight = model.fc1.weight

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))

    for x, y in batches(run):
        with run.step():
            step(x, y)
            if fixed:
                weight.data.clamp_(-0.2, 0.2)
            else:
                weight.data = weight.data.clamp(-0.2, 0.2)  # reported


@bug
def recurrent_state(run: Run, fixed: bool) -> None:
    """A recurrent cell carries its state from one step into the next."""
    cell = nn.GRUCell(8, 4, device=run.device)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    run.watch(cell, optimizer)
    state = torch.zeros(6, 4, device=run.device)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        nonlocal state
        output = cell(x, state)  # reported
        update(optimizer, cross_entropy(output, y))
        state = state.copy_(output.detach()) if fixed else output.detach()

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def gradients_set_to_none(run: Run, fixed: bool) -> None:
    """Only the backward is captured, and `zero_grad` drops the tensors that it writes."""
    model, optimizer = classifier(run)

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        cross_entropy(model(x), y).backward()

    for x, y in batches(run):
        with run.step():
            optimizer.zero_grad(set_to_none=not fixed)  # reported
            backward(x, y)
            optimizer.step()


@bug
def running_statistic(run: Run, fixed: bool) -> None:
    """A buffer's moving average is assigned, not updated."""
    model, optimizer = classifier(run)
    model.register_buffer("center", torch.zeros(4, device=run.device))

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        logits = model(x)
        update(optimizer, cross_entropy(logits - model.center, y))
        moved = model.center.lerp(logits.detach().mean(0), 0.1)  # reported
        model.center = model.center.copy_(moved) if fixed else moved

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def updated_argument(run: Run, fixed: bool) -> None:
    """The step adds to a tensor that it is given, of which a graph has only a copy."""
    model, optimizer = classifier(run)
    total = torch.zeros((), device=run.device)
    run.watch(total=total)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor, given: torch.Tensor) -> None:
        loss = cross_entropy(model(x), y)
        update(optimizer, loss)
        (total if fixed else given).add_(loss.detach())  # reported

    for x, y in batches(run):
        with run.step():
            step(x, y, total)
