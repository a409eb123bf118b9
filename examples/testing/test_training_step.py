"""Copy this file into your tests, and put your own model and step into `train`."""

import pytest
import torch
from torch import nn


def train(run, micro_batches=1):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    run.watch(model, optimizer)

    @run.capture
    def step(x, y):
        optimizer.zero_grad()
        for inputs, labels in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
            (nn.functional.cross_entropy(model(inputs), labels) / micro_batches).backward()
        optimizer.step()

    for _ in range(5):
        with run.step():
            step(torch.randn(16, 8).to(run.device), torch.randint(4, (16,)).to(run.device))


def test_the_step_is_safe_to_capture(assert_parity):
    """With a CUDA graph where there is a GPU, and an emulated one elsewhere."""
    assert assert_parity(train).bitwise


@pytest.mark.gradaudit(backend="cuda_graph")
def test_the_step_under_a_real_graph(assert_parity):
    """Skipped without a GPU, unless GRADAUDIT_REQUIRE_CUDA=1."""
    assert_parity(train)


@pytest.mark.parametrize("count", [2, 4])
def test_micro_batches_add_up(assert_parity, count):
    assert_parity(lambda run: train(run, count), reference=train, check="accumulation")
