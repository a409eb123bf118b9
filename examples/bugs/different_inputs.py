"""Two loops that each repeat themselves were fed different data.

The evidence is an input without a gradient that differs before any module has returned, while
further runs of each loop give it the same values again.
"""

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from gallery import batches, bug, classifier, ranks_bug, update
from gradaudit import Run


@bug
def warm_up_takes_batches(run: Run, fixed: bool) -> None:
    """The warm-up takes its batches from the iterator that training goes on with."""
    model, optimizer = classifier(run)
    data = iter(batches(run, 9))

    @run.capture
    def backward(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()

    for _ in range(0 if run.is_reference else 3):
        backward(*(batches(run, 1)[0] if fixed else next(data)))
    for _ in range(4):
        with run.step():
            backward(*next(data))
            optimizer.step()


@ranks_bug
def same_data_on_all_ranks(run: Run, fixed: bool) -> None:
    """No rank's sampler knows its rank, so half of each batch is never read."""
    model, optimizer = classifier(run)
    wrapper = DistributedDataParallel(model)
    for x, y in batches(run, 3):
        rows = slice(run.rank if fixed else 0, None, run.world_size)
        with run.step():
            update(optimizer, cross_entropy(wrapper(x[rows]), y[rows]))
