"""Correct loops on stock models raise no alarm."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
import train_gpt
from loops import adam, assert_bitwise, batches, mlp, where
from models import STOCK, token_batches


@pytest.mark.parametrize("name", STOCK)
def test_stock_models(name, device):
    def train(run):
        model, loss_of = STOCK[name]()
        model.to(run.device).train()
        optimizer = adam(model.parameters(), run.device)
        run.watch(model, optimizer)

        @run.capture
        def step(tokens):
            optimizer.zero_grad()
            loss = loss_of(model, tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        for tokens in token_batches(run.device):
            with run.step():
                step(tokens)

    report = gradaudit.audit(train, device=device)
    report.assert_ok()
    assert report.bitwise or "other ops while it is captured" in report.notes[0].message
    assert report.coverage["sites"] > 50
    gradaudit.audit(train, device=device, check="gradients").assert_ok()


def test_a_gan_with_two_optimizers_and_an_ema_copy(device):
    def train(run):
        generator = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
        generator, critic = generator.to(run.device), mlp().to(run.device)
        for_generator, for_critic = (adam(m.parameters(), device) for m in (generator, critic))
        run.watch(for_generator, for_critic, generator=generator, critic=critic)
        ema = copy.deepcopy(generator).requires_grad_(False)
        run.watch(ema=ema)

        def fakes():
            return generator(torch.randn(5, 3, device=run.device))

        @run.capture
        def train_critic(real):
            for_critic.zero_grad()
            (F.softplus(critic(fakes().detach())) + F.softplus(-critic(real))).mean().backward()
            for_critic.step()

        @run.capture
        def train_generator():
            for_generator.zero_grad()
            F.softplus(-critic(fakes())).mean().backward()
            for_generator.step()
            for average, current in zip(ema.parameters(), generator.parameters(), strict=True):
                average.lerp_(current.detach(), 0.1)

        for real, _ in batches(run.device):
            with run.step():
                train_critic(real)
                train_generator()

    report = gradaudit.audit(train, device=device)
    assert_bitwise(report)
    assert report.coverage["replays"] == 8
    gradaudit.audit(train, device=device, check="gradients").assert_ok()


@pytest.mark.parametrize("whole", [True, False], ids=["whole step", "backward only"])
def test_fp16_with_a_scaler_that_skips_some_updates(whole, device):
    scales = []

    def train(run):
        model = mlp().to(run.device)
        optimizer = (
            adam(model.parameters(), device) if whole else torch.optim.Adam(model.parameters())
        )
        scaler = torch.amp.GradScaler(device, init_scale=2.0**22, growth_interval=2)
        run.watch(model, optimizer, scaler)

        def backward(x, y):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()

        def update():
            scaler.step(optimizer)
            scaler.update()

        step = run.capture((lambda x, y: (backward(x, y), update())) if whole else backward)
        for x, y in batches(run.device, 12):
            with run.step():
                step(x, y)
                if not whole:
                    update()
                scales.append(scaler.get_scale())

    assert_bitwise(gradaudit.audit(train, device=device))
    changes = {later / earlier for earlier, later in itertools.pairwise(scales[2:12])}
    assert changes == {0.5, 1, 2}
    gradaudit.audit(train, device=device, check="gradients").assert_ok()


def test_the_example_gpt(device):
    assert_bitwise(gradaudit.audit(train_gpt.train, device=device))
    gradaudit.audit(train_gpt.train, device=device, check="gradients").assert_ok()
    faulty = gradaudit.audit(train_gpt.frozen_rate, device=device)
    assert where(faulty) == (3, "tokens.weight", "state")
