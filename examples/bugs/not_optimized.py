"""An optimizer holds a parameter that the model has replaced, so the one in use never moves.

The evidence is a parameter that gets gradients and is in no optimizer, beside one that is in an
optimizer and has left the model. Either alone is only a note.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gallery import batches, gradients_bug, update
from gradaudit import Run


@gradients_bug
def new_head_for_fine_tuning(run: Run, fixed: bool) -> None:
    """The head is replaced after the optimizer was made."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1000)).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[2] = nn.Linear(16, 4, device=run.device)  # reported
    if fixed:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)
    for x, y in batches(run, 3):
        with run.step():
            update(optimizer, cross_entropy(model(x), y))
