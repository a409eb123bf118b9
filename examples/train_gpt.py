"""Trains the GPT with AdamW, dropout, tied weights, clipping and a warm-up of the learning rate."""

from collections.abc import Callable
from functools import partial

import torch

import gradaudit
from gpt import GPT, GPT2_124M, SMALL, Size, batches

STEPS = 8
PEAK_RATE = 6e-4

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def make_step(model: GPT, optimizer: torch.optim.Optimizer) -> Step:
    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(tokens, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def make_optimizer(model: GPT, rate: float | torch.Tensor) -> torch.optim.Optimizer:
    on_gpu = model.tokens.weight.is_cuda
    return torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=on_gpu)


def train(run: gradaudit.Run, size: Size = SMALL, rate_in_tensor: bool = True) -> None:
    with run.device:
        model = GPT(size)
        optimizer = make_optimizer(model, torch.tensor(PEAK_RATE) if rate_in_tensor else PEAK_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / STEPS)
    run.watch(model, optimizer)

    step = run.capture(make_step(model, optimizer))
    for tokens, targets in batches(size, STEPS, run.device):
        with run.step():
            step(tokens, targets)
            schedule.step()


# The mistake: a learning rate that is a Python float is frozen into the graph, schedule or not.
frozen_rate = partial(train, rate_in_tensor=False)

train_124m = partial(train, size=GPT2_124M)
frozen_rate_124m = partial(frozen_rate, size=GPT2_124M)
