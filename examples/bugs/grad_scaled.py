"""All micro-batches, or all ranks, are off by a factor.

The evidence is a fit of the whole batch's gradient to the micro-batches' contributions, whose
weights agree with each other and are not 1. Over ranks, it is a fit to their shards.
"""

import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from gallery import (
    against,
    batches,
    classifier,
    micro_batches,
    own_part,
    ranks_bug,
    split_classifier,
    summed,
    update,
    watched_sgd,
    whole_batches,
)
from gradaudit import Run


@against(whole_batches)
def no_division(run: Run, fixed: bool) -> None:
    """The losses of the micro-batches are summed, not averaged."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for x, y in parts:
                loss = cross_entropy(model(x), y)
                (loss / len(parts) if fixed else loss).backward()
            optimizer.step()


@against(whole_batches)
def division_twice(run: Run, fixed: bool) -> None:
    """The loss is divided, and so are the gradients at the end."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run):
        with run.step():
            optimizer.zero_grad()
            for x, y in parts:
                loss = cross_entropy(model(x), y)
                (loss if fixed else loss / len(parts)).backward()
            for parameter in model.parameters():
                parameter.grad /= len(parts)
            optimizer.step()


def short_whole(run: Run) -> None:
    whole_batches(run, [6] * 4, [6] * 4, [6] * 2)


@against(short_whole)
def short_last_window(run: Run, fixed: bool) -> None:
    """The epoch ends after two micro-batches, which are still divided by four."""
    model, optimizer = classifier(run)
    for parts in micro_batches(run, [6] * 4, [6] * 4, [6] * 2):
        with run.step():
            optimizer.zero_grad()
            for x, y in parts:
                (cross_entropy(model(x), y) / (len(parts) if fixed else 4)).backward()
            optimizer.step()


@ranks_bug
def sum_over_ranks(run: Run, fixed: bool) -> None:
    """Each rank's loss is a mean, so the ranks' gradients want a mean too."""
    model, optimizer = classifier(run)
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            cross_entropy(model(own_part(run, x)), own_part(run, y)).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)  # reported
                parameter.grad /= run.world_size if fixed else 1
            optimizer.step()


@ranks_bug
def collective_in_the_loss(run: Run, fixed: bool) -> None:
    """Autograd does not see the loss become a sum over ranks, but it does see the division."""
    model, optimizer = classifier(run)
    wrapper = DistributedDataParallel(model)
    for x, y in batches(run, 3):
        with run.step():
            loss = cross_entropy(wrapper(own_part(run, x)), own_part(run, y))
            if not fixed:
                dist.all_reduce(loss)  # reported
                loss = loss / run.world_size
            update(optimizer, loss)


@ranks_bug
def shards_clipped_apart(run: Run, fixed: bool) -> None:
    """Each rank clips its shards by their own norm."""
    model = split_classifier(run)
    optimizer = watched_sgd(run, model)
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            cross_entropy(summed(model(x)), y).backward()
            norm = get_total_norm([parameter.grad for parameter in model.parameters()])
            norm = summed(norm.square()).sqrt() if fixed else norm
            clip_grads_with_norm_(model.parameters(), 0.1, norm)  # reported
            optimizer.step()
