"""Micro-batches are weighted unevenly.

The evidence is a fit of the whole batch's gradient to the micro-batches' contributions, whose
weights differ from each other.
"""

from torch.nn.functional import cross_entropy

from gallery import against, classifier, micro_batches, whole_batches
from gradaudit import Run


def ragged_whole(run: Run) -> None:
    whole_batches(run, [9, 4, 6], [5, 7, 8])


@against(ragged_whole)
def mean_of_means(run: Run, fixed: bool) -> None:
    """Each micro-batch takes its own mean, over another number of tokens."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run, [9, 4, 6], [5, 7, 8]):
        with run.step():
            optimizer.zero_grad()
            tokens = sum(len(y) for _, y in parts)
            for x, y in parts:
                share = len(y) / tokens if fixed else 1 / len(parts)
                (cross_entropy(model(x), y) * share).backward()
            optimizer.step()
