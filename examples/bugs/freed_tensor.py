"""The graph uses memory that was freed.

The evidence is a storage that a captured op uses, and that is gone at a replay. That fails an audit
even while nothing has reused the memory. Where eager reads new values there, the sharper causes
`stale_input` and `rebound_tensor` are named instead.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, update
from gradaudit import Run


@bug
def rebuilt_class_weights(run: Run, fixed: bool) -> None:
    """A constant input is built again for each epoch, which frees the captured one."""
    model, optimizer = classifier(run)
    weights = None

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        logits = model(x)
        update(optimizer, cross_entropy(logits, y, weights))  # reported

    for _epoch in range(2):
        if weights is None or not fixed:
            weights = torch.linspace(1, 2, 4, device=run.device)
        for x, y in batches(run, 4):
            with run.step():
                step(x, y)


@bug
def emptied_cache(run: Run, fixed: bool) -> None:
    """A table lives in a cache, which the loop empties to save memory."""
    model, optimizer = classifier(run)
    cache = {}

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        if "table" not in cache:
            cache["table"] = torch.arange(8.0, device=run.device).cos()
        x = x + cache["table"]  # reported
        update(optimizer, cross_entropy(model(x), y))

    for index, (x, y) in enumerate(batches(run)):
        if index == 4 and not fixed:
            cache.clear()
        with run.step():
            step(x, y)
