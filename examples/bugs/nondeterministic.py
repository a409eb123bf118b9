"""The candidate's results depend on timing, and the reference's do not.

The evidence is a tensor that is written rightly on one stream and read with other values on
another, or a candidate that disagrees with its own rerun while the reference repeats itself.
"""

import torch
from torch.nn.functional import cross_entropy

from gallery import batches, classifier, gpu_bug, slow_kernel, update
from gradaudit import Run


@gpu_bug
def missing_stream_wait(run: Run, fixed: bool) -> None:
    """A side stream fills the static input, and the replay does not wait for it."""
    model, optimizer = classifier(run)
    static_x = torch.zeros(6, 8, device=run.device)
    loader = torch.cuda.Stream()

    @run.capture
    def step(y: torch.Tensor) -> None:
        update(optimizer, cross_entropy(model(static_x), y))

    for index, (x, y) in enumerate(batches(run)):
        with run.step():
            loader.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(loader):
                slow_kernel()
                static_x.copy_(x)  # reported
            if fixed or run.is_reference or index <= 2:
                torch.cuda.current_stream().wait_stream(loader)
            step(y)
