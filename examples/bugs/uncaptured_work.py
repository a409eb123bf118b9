"""Work that eager does is missing from the replay.

The evidence is an op that ran during the capture on the CPU or on a stream that was not capturing,
an op that eager runs in a hook and the graph lacks, memory that changes in eager without an op, or
watched Python state that has stood still since the capture.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, bug, classifier, gpu_bug, update
from gradaudit import Run


@bug
def hook_after_the_capture(run: Run, fixed: bool) -> None:
    """A pruning hook is added to a step that is already captured."""
    model, optimizer = classifier(run)
    mask = (torch.arange(8, device=run.device) % 2).float()

    def prune(grad: torch.Tensor) -> torch.Tensor:
        return grad * mask  # reported

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))

    graphed = run.capture(step)
    for index, (x, y) in enumerate(batches(run)):
        if index == 4:
            model.fc1.weight.register_hook(prune)
            graphed = run.capture(step) if fixed else graphed
        with run.step():
            graphed(x, y)


@bug
def host_side_hook(run: Run, fixed: bool) -> None:
    """A hook counts samples in Python, for the checkpoint, and replays do not call it."""
    model, optimizer = classifier(run)

    class Progress:
        samples = torch.zeros((), device=run.device) if fixed else 0

        def count(self, _module: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            self.samples += len(inputs[0])

        def state_dict(self) -> dict[str, object]:
            return {"samples": self.samples}

    progress = Progress()
    model.register_forward_pre_hook(progress.count)
    run.watch(progress=progress)

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(x), y))

    for x, y in batches(run):
        with run.step():
            step(x, y)


@gpu_bug
def kernel_on_another_stream(run: Run, fixed: bool) -> None:
    """A slow average of the weights is kept on a stream that never joins the capture."""
    model, optimizer = classifier(run)
    average = torch.zeros_like(model.fc1.weight)
    snapshot = model.fc1.weight.detach().clone()
    run.watch(average=average)
    side = torch.cuda.Stream()

    @run.capture
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        if fixed:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            average.lerp_(snapshot, 0.1)  # reported
        update(optimizer, cross_entropy(model(x), y))
        if fixed:
            torch.cuda.current_stream().wait_stream(side)

    for x, y in batches(run):
        with run.step():
            step(x, y)
