"""A shard holds another part of the tensor than its place says.

The ranks together then have another model than the one that was loaded.
"""

from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, ranks_bug, summed, update, watched_sgd
from gradaudit import Run


@ranks_bug
def first_part_everywhere(run: Run, fixed: bool) -> None:
    """The offset into the second weight is left out, so every rank takes its first columns."""
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
    size = 16 // run.world_size
    start = run.rank * size
    model[0].weight = nn.Parameter(model[0].weight.narrow(0, start, size).clone())
    model[2].weight = nn.Parameter(model[2].weight.narrow(1, start if fixed else 0, size).clone())
    optimizer = watched_sgd(run, model.to(run.device))
    for x, y in batches(run, 3):
        with run.step():
            update(optimizer, cross_entropy(summed(model(x)), y))
