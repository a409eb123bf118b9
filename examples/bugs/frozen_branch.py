"""Eager runs other ops than were captured, and the results differ.

The evidence is an op that only one side runs, another tensor or flag in the same op, or a module's
mode or a parameter's `requires_grad` that has changed since the capture. Other ops that give the
same result are no fault.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def late_penalty(run: Run, fixed: bool) -> None:
    """A penalty joins the loss after some steps."""
    model, optimizer = classifier(run)

    def step(x: torch.Tensor, y: torch.Tensor, penalise: bool) -> None:
        logits = model(x)
        loss = cross_entropy(logits, y)
        if penalise:
            loss = loss + logits.square().mean()  # reported
        update(optimizer, loss)

    early = run.capture(step)
    late = run.capture(step) if fixed else early
    for index, (x, y) in enumerate(batches(run, 8)):
        with run.step():
            (early if index < 4 else late)(x, y, index >= 4)


@bug
def validation_with_dropout(run: Run, fixed: bool) -> None:
    """A forward that was captured in training mode also serves for validation."""
    model, _ = classifier(run, nn.Dropout())

    @torch.no_grad()
    def predict(x: torch.Tensor) -> torch.Tensor:
        return model(x)  # reported

    graphed = run.capture(predict)
    for index, (x, _) in enumerate(batches(run)):
        with run.step():
            model.train(index < 5)
            (predict if fixed and not model.training else graphed)(x)


@bug
def frozen_batch_norm(run: Run, fixed: bool) -> None:
    """BatchNorm's statistics are frozen for the end of training."""
    model, optimizer = classifier(run, nn.BatchNorm1d(16))

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))  # reported

    graphed = run.capture(step)
    for index, (x, y) in enumerate(batches(run)):
        if index == 4:
            model.middle.eval()
            graphed = run.capture(step) if fixed else graphed
        with run.step():
            graphed(x, y)


@bug
def unfrozen_layer(run: Run, fixed: bool) -> None:
    """Fine-tuning starts with the head alone, and unfreezes the rest later."""
    model, optimizer = classifier(run)
    model.fc1.requires_grad_(False)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))  # reported

    graphed = run.capture(step)
    for index, (x, y) in enumerate(batches(run)):
        if index == 4:
            model.fc1.requires_grad_(True)
            graphed = run.capture(step) if fixed else graphed
        with run.step():
            graphed(x, y)


@bug
def update_every_other_step(run: Run, fixed: bool) -> None:
    """A target network follows the model on even steps only."""
    model, optimizer = classifier(run)
    target = model.fc1.weight.detach().clone()
    run.watch(target=target)

    def follow(index: int) -> None:
        if index % 2 == 0:
            target.lerp_(model.fc1.weight.detach(), 0.5)  # reported

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor, index: int) -> None:
        update(optimizer, cross_entropy(model(x), y))
        if not fixed:
            follow(index)

    for index, (x, y) in enumerate(batches(run)):
        with run.step():
            step(x, y, index)
            if fixed:
                follow(index)


@bug
def task_heads(run: Run, fixed: bool) -> None:
    """Two tasks take turns, each with a head of its own."""
    heads = nn.ModuleList(nn.Linear(8, 4, device=run.device) for _ in range(2))
    optimizer = torch.optim.SGD(heads.parameters(), lr=0.1)
    run.watch(optimizer, heads=heads)

    def step(x: torch.Tensor, y: torch.Tensor, task: int) -> None:
        update(optimizer, cross_entropy(heads[task](x), y))  # reported

    graphs = [run.capture(step), run.capture(step)] if fixed else [run.capture(step)] * 2
    for index, (x, y) in enumerate(batches(run, 8)):
        with run.step():
            graphs[index % 2](x, y, index % 2)
