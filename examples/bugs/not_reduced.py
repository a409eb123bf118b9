"""A gradient is one rank's part, where it should be the sum or the mean of all.

The parameter is the same on several ranks, and each has seen other tokens or other heads. Its
copies then drift apart, and none of them learns what one process would.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import (
    Layer,
    batches,
    classifier,
    own_part,
    ranks_bug,
    split_classifier,
    summed,
    watched_sgd,
)
from gradaudit import Run


@ranks_bug
def norm_on_a_split_sequence(run: Run, fixed: bool) -> None:
    """Under sequence parallelism, a norm sees only its rank's tokens."""
    model = nn.ModuleDict({"norm": nn.RMSNorm(8), "rest": split_classifier(run)}).to(run.device)
    optimizer = watched_sgd(run, model)
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            own = model.norm(own_part(run, x))
            parts = [torch.empty_like(own) for _ in range(run.world_size)]
            dist.all_gather(parts, own.detach())
            tokens = torch.cat(parts).requires_grad_()
            cross_entropy(summed(model.rest(tokens)), y).backward()
            dist.all_reduce(tokens.grad)
            own.backward(own_part(run, tokens.grad))
            if fixed:
                dist.all_reduce(model.norm.weight.grad)
            optimizer.step()


@ranks_bug
def norm_of_split_heads(run: Run, fixed: bool) -> None:
    """All heads share one norm, and each rank has only some of the heads."""
    norm = nn.RMSNorm(4)
    of_heads = Layer(lambda x, norm: norm(x.unflatten(1, (-1, 4))).flatten(1), norm)
    model = split_classifier(run, of_heads)
    optimizer = watched_sgd(run, model)
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            cross_entropy(summed(model(x)), y).backward()
            if fixed:
                dist.all_reduce(norm.weight.grad)
            optimizer.step()


@ranks_bug
def reduced_copy(run: Run, fixed: bool) -> None:
    """One weight lies transposed in memory, so `.contiguous()` copies its gradient."""
    model, optimizer = classifier(run)
    model.fc2.weight.data = model.fc2.weight.data.t().contiguous().t()
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            (cross_entropy(model(own_part(run, x)), own_part(run, y)) / run.world_size).backward()
            for parameter in model.parameters():
                dense = parameter.grad.contiguous()
                dist.all_reduce(dense)  # reported
                if fixed:
                    parameter.grad.copy_(dense)
            optimizer.step()
