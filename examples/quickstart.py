"""A loop with a frozen learning rate: gradaudit run examples/quickstart.py:train"""

import torch

import gradaudit


def train(run: gradaudit.Run) -> None:
    model = torch.nn.Linear(8, 1, device=run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    run.watch(model, optimizer)

    @run.capture
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for x in torch.randn(8, 16, 8, device=run.device):
        with run.step():
            step(x)
            schedule.step()
