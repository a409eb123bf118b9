"""Most of a parameter's update is rounded away by its dtype.

The evidence is the same update in float32: in no compared step would half of it survive the
rounding to the parameter's type.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, gradients_bug
from gradaudit import Run


@gradients_bug
def fine_tuning_in_bf16(run: Run, fixed: bool) -> None:
    """A step of 1e-5 is far below the spacing of bf16 weights near 0.1, which is 5e-4."""
    model = nn.Linear(8, 4, device=run.device, dtype=torch.float32 if fixed else torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    run.watch(model, optimizer)
    for x, y in batches(run, 3):
        with run.step():
            optimizer.zero_grad()
            with torch.autocast(run.device.type, torch.bfloat16):
                loss = cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()  # reported
