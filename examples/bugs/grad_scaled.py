"""All micro-batches are off by one factor.

The evidence is a fit of the whole batch's gradient to the micro-batches' contributions, whose
weights agree with each other and are not 1.
"""

from torch.nn.functional import cross_entropy

from gallery import against, classifier, micro_batches, whole_batches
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
