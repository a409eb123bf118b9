"""A host number is fixed in the graph, and changes in eager.

The evidence is an op that has the same inputs in both runs and another number among its arguments.
If it changes any bit, it fails an audit under `tolerance: auto`, however small its effect so far.
"""

import random

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, gpu_bug, update
from gradaudit import Run


@bug
def scheduled_rate(run: Run, fixed: bool) -> None:
    """A scheduler changes a learning rate that is a Python float."""
    model = nn.Linear(8, 4, device=run.device)
    rate = torch.tensor(0.1, device=run.device) if fixed else 0.1
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    run.watch(model, optimizer)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()  # reported

    for x, y in batches(run):
        with run.step():
            step(x, y)
            schedule.step()


@bug
def scheduled_weight_decay(run: Run, fixed: bool) -> None:
    """Weight decay rises over training. It cannot be a tensor, so the update stays eager."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        if not fixed:
            optimizer.step()  # reported

    for index, (x, y) in enumerate(batches(run)):
        with run.step():
            optimizer.param_groups[0]["weight_decay"] = 0.04 + 0.01 * index
            step(x, y)
            if fixed:
                optimizer.step()


@bug
def loss_scale(run: Run, fixed: bool) -> None:
    """A home-made loss scale grows, and is undone outside the graph."""
    model, optimizer = classifier(run)
    scale = torch.tensor(64.0, device=run.device) if fixed else 64.0

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        scaled = cross_entropy(model(x), y) * scale  # reported
        scaled.backward()

    for x, y in batches(run):
        with run.step():
            backward(x, y)
            for parameter in model.parameters():
                parameter.grad /= scale
            optimizer.step()
            scale *= 2


@bug
def step_counter(run: Run, fixed: bool) -> None:
    """A running average of the weights counts its steps in Python."""
    model, optimizer = classifier(run)
    average = torch.zeros_like(model.fc1.weight)
    count = torch.zeros((), device=run.device) if fixed else 0
    run.watch(average=average)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        nonlocal count
        update(optimizer, cross_entropy(model(x), y))
        count += 1
        average.lerp_(model.fc1.weight.detach(), 1 / count)  # reported

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def host_random_number(run: Run, fixed: bool) -> None:
    """Mixup draws its share with Python's generator."""
    model, optimizer = classifier(run)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        share = torch.rand((), device=run.device) if fixed else random.random()
        mixed = x.lerp(x.flip(0), share)  # reported
        update(optimizer, cross_entropy(model(mixed), y))

    for x, y in batches(run):
        with run.step():
            step(x, y)


@bug
def batch_index(run: Run, fixed: bool) -> None:
    """The data lies on the device, and the step picks its batch with a Python int."""
    model, optimizer = classifier(run)
    data = torch.randn(6, 5, 8, device=run.device)

    @run.capture
    def step(index: int | torch.Tensor) -> None:
        x = data[index]  # reported
        update(optimizer, model(x).square().mean())

    for index in range(6):
        with run.step():
            step(torch.tensor([index], device=run.device) if fixed else index)


@bug
def queue_position(run: Run, fixed: bool) -> None:
    """A queue of recent outputs, as in contrastive learning, is written at a Python int."""
    model, optimizer = classifier(run)
    queue = torch.zeros(8, 6, 4, device=run.device)

    @run.capture
    def step(x: torch.Tensor, position: int | torch.Tensor) -> None:
        features = model(x)
        update(optimizer, (features - queue.mean(0)).square().mean())
        queue[position] = features.detach()  # reported

    for position, (x, _) in enumerate(batches(run)):
        with run.step():
            step(x, torch.tensor([position], device=run.device) if fixed else position)


@gpu_bug
def scalar_tensor_on_the_cpu(run: Run, fixed: bool) -> None:
    """A temperature is a tensor, but on the CPU, and kernels take such a scalar by value."""
    model, optimizer = classifier(run)
    temperature = torch.tensor(2.0, device=run.device if fixed else "cpu")

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        logits = model(x) / temperature  # reported
        update(optimizer, cross_entropy(logits, y))

    for x, y in batches(run):
        with run.step():
            step(x, y)
            temperature.mul_(0.9)
