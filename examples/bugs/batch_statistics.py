"""A layer such as BatchNorm makes micro-batches differ from the whole batch.

The evidence is a gradient that no weights explain, and a BatchNorm in training mode or a module
that is given the same values in both runs and returns others.
"""

from torch import nn
from torch.nn.functional import cross_entropy

from gallery import against, classifier, micro_batches, whole_batches
from gradaudit import Run


def whole_with_batch_norm(run: Run, fixed: bool = False) -> None:
    whole_batches(run, middle=lambda: nn.BatchNorm1d(16).train(not fixed))


@against(whole_with_batch_norm)
def batch_norm(run: Run, fixed: bool) -> None:
    """BatchNorm normalises each micro-batch by itself, unless it is frozen."""
    model, optimizer = classifier(run, nn.BatchNorm1d(16).train(not fixed))
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for x, y in parts:
                (cross_entropy(model(x), y) / len(parts)).backward()
            optimizer.step()
