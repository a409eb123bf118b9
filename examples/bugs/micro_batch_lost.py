"""A micro-batch's contribution is absent from the gradient.

The evidence is a `.grad` that equals the latest contribution alone, micro-batches that have
fewer rows than the whole batch, or outputs that no backward reaches.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import accumulation_bug, against, bug, classifier, micro_batches, whole_batches
from gradaudit import Run


@accumulation_bug
def zero_grad_inside_the_window(run: Run, fixed: bool) -> None:
    """`zero_grad` stayed at the top of the loop over micro-batches."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            for index, (x, y) in enumerate(parts):
                if index == 0 or not fixed:
                    optimizer.zero_grad()  # reported
                (cross_entropy(model(x), y) / len(parts)).backward()
            optimizer.step()


@accumulation_bug
def one_parameter_overwritten(run: Run, fixed: bool) -> None:
    """One gradient is cleared to log each micro-batch's norm, while the rest add up."""
    model, optimizer = classifier(run)
    weight = model.fc1.weight
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for x, y in parts:
                if weight.grad is not None and not fixed:
                    weight.grad.zero_()  # reported
                (cross_entropy(model(x), y) / len(parts)).backward()
            optimizer.step()


@against(whole_batches)
def backward_after_the_loop(run: Run, fixed: bool) -> None:
    """The backward stands after the loop over micro-batches, and gets the last loss alone."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            losses = [cross_entropy(model(x), y) / len(parts) for x, y in parts]
            (torch.stack(losses).sum() if fixed else losses[-1]).backward()
            optimizer.step()


@bug
def captured_with_empty_gradients(run: Run, fixed: bool) -> None:
    """The backward is captured while `.grad` is None, so the graph assigns where it should add."""
    model, optimizer = classifier(run)

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        cross_entropy(model(x), y).backward()

    for index, parts in enumerate(micro_batches(run, *[[6, 6]] * 3)):
        with run.step():
            optimizer.zero_grad(set_to_none=index <= 1 and not fixed)
            for x, y in parts:
                backward(x, y)
            optimizer.step()
