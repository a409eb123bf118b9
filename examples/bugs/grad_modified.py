"""`.grad` was changed between micro-batches.

The evidence is a `.grad` that is not what it was before plus the contribution. Scaling or clipping
after the last micro-batch is no fault.
"""

from torch import nn
from torch.nn.functional import cross_entropy

from gallery import accumulation_bug, classifier, micro_batches
from gradaudit import Run


@accumulation_bug
def clipping_each_micro_batch(run: Run, fixed: bool) -> None:
    """Clipping follows every backward, so early micro-batches are shrunk again and again."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for index, (x, y) in enumerate(parts):
                (cross_entropy(model(x), y) / len(parts)).backward()
                if index == len(parts) - 1 or not fixed:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # reported
            optimizer.step()


@accumulation_bug
def unscaling_each_micro_batch(run: Run, fixed: bool) -> None:
    """A loss scale is undone after every backward, also for what was unscaled before."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for index, (x, y) in enumerate(parts):
                (cross_entropy(model(x), y) * 8 / len(parts)).backward()
                if index == len(parts) - 1 or not fixed:
                    for parameter in model.parameters():
                        parameter.grad /= 8  # reported
            optimizer.step()
