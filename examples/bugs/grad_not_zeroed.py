"""An earlier step's gradient is still in `.grad`.

The evidence is a `.grad` that is more than its contribution after an update's first micro-batch.
"""

from torch.nn.functional import cross_entropy

from gallery import accumulation_bug, classifier, micro_batches
from gradaudit import Run


@accumulation_bug
def zero_grad_missing(run: Run, fixed: bool) -> None:
    """`zero_grad` was lost when the loop learned to accumulate."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            for x, y in parts:
                (cross_entropy(model(x), y) / len(parts)).backward()
            optimizer.step()
            if fixed:
                optimizer.zero_grad()
