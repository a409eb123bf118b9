"""A graph's result is read before the graph has run.

A capture only records. The evidence is a read of memory that a graph allocated and that no replay
has written yet, or a step that captures its work and never replays it.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import batches, classifier, gpu_bug, update
from gradaudit import Run


@gpu_bug
def result_of_the_capture(run: Run, fixed: bool) -> None:
    """A wrapper captures on its third call, and hands back that call's result, as for the returns
    of a policy gradient."""
    model, optimizer = classifier(run)
    rewards = torch.zeros(6, 8, device=run.device)
    graph = torch.cuda.CUDAGraph()
    for index, (x, y) in enumerate(batches(run)):
        with run.step():
            rewards.copy_(x)
            if run.is_reference or index < 2:
                returns = rewards.sum(1)
            elif index == 2:
                with torch.cuda.graph(graph):
                    returns = rewards.sum(1)
            if not run.is_reference and index >= (2 if fixed else 3):
                graph.replay()
            losses = cross_entropy(model(x), y, reduction="none")
            update(optimizer, (losses * returns).mean())  # reported


@gpu_bug
def step_of_the_capture(run: Run, fixed: bool) -> None:
    """The step that captures the update takes the capture for that update."""
    model, optimizer = classifier(run)
    static_x, static_y = batches(run, 1)[0]
    graph = torch.cuda.CUDAGraph()

    def step() -> None:
        update(optimizer, cross_entropy(model(static_x), static_y))  # reported

    for index, (x, y) in enumerate(batches(run)):
        with run.step():
            static_x.copy_(x)
            static_y.copy_(y)
            if run.is_reference or index < 2:
                step()
            elif index == 2:
                with torch.cuda.graph(graph):
                    step()
            if not run.is_reference and index >= (2 if fixed else 3):
                graph.replay()
