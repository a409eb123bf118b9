"""Diagnosis beyond the gallery: each mistake at a seeded place and step of several models."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import gradaudit
from gpt import GPT, Size
from loops import adam, loop, where
from models import VOCABULARY, bert, lstm, resnet, token_batches


def gpt():
    size = Size(layers=2, heads=2, width=16, context=16, vocabulary=VOCABULARY, batch=4)
    return GPT(size), lambda model, tokens: model(tokens, tokens.roll(1, 1))


def after_forward(module, change):
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))


# Each of these prepares its mistake in `module`, and returns what happens at the chosen step.


def frozen_scalar(parts, module):
    parts.gain = 1.25
    after_forward(module, lambda out: out * parts.gain)
    return lambda: setattr(parts, "gain", 1.2501)


def frozen_branch(parts, module):
    parts.squash = parts.coin
    after_forward(module, lambda out: out.tanh() if parts.squash else out)
    return lambda: setattr(parts, "squash", not parts.coin)


def stale_input(parts, module):
    parts.gain = parts.first_gain = torch.full((1,), 1.5, device=parts.run.device)
    after_forward(module, lambda out: out * parts.gain)
    return lambda: setattr(parts, "gain", parts.gain + 0.25)


def rebound_tensor(parts, module):
    return lambda: setattr(module.weight, "data", module.weight.data * 0.9)


def freed_tensor(parts, module):
    parts.gain = torch.full((1,), 1.5, device=parts.run.device)
    after_forward(module, lambda out: out * parts.gain)
    return lambda: setattr(parts, "gain", parts.gain.clone())


def uncaptured_work(parts, module):
    if parts.coin:
        return lambda: module.weight.register_hook(lambda grad: grad.sign())
    return lambda: module.register_forward_hook(lambda _module, _args, out: out.clamp(-0.01, 0.01))


def randomness(parts, module):
    after_forward(module, lambda out: F.dropout(out, 0.3))
    return lambda: None if parts.run.is_reference else torch.manual_seed(99)


def overwritten_buffer(parts, module):
    after_forward(module, lambda out: setattr(parts, "result", out.detach() + 0) or out)
    return lambda: setattr(parts, "kept", parts.result)


def not_capturable(parts, module):
    after_forward(module, lambda out: out / max(1, out.abs().max().item()))
    return lambda: None


MISTAKES = [
    frozen_scalar,
    frozen_branch,
    stale_input,
    rebound_tensor,
    freed_tensor,
    uncaptured_work,
    randomness,
    overwritten_buffer,
    not_capturable,
]
LAYERS = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.LayerNorm, torch.nn.BatchNorm2d)


def planted(architecture, mistake, seed):
    def train(run):
        rng = random.Random(f"{architecture.__name__} {mistake.__name__} {seed}")
        model, loss_of = architecture()
        model.to(run.device).train()
        optimizer = adam(model.parameters(), run.device)
        parts = SimpleNamespace(run=run, coin=rng.random() < 0.5, kept=None)
        strike = mistake(parts, rng.choice([m for m in model.modules() if isinstance(m, LAYERS)]))
        when = rng.randrange(3, 6)
        run.watch(model, optimizer)

        @run.capture
        def step(tokens):
            optimizer.zero_grad()
            loss_of(model, tokens).backward()
            optimizer.step()

        for index, tokens in enumerate(token_batches(run.device, when + 1)):
            with run.step():
                if index == when:
                    strike()
                step(tokens)
                if parts.kept is not None:
                    run.probe(parts.kept.square().mean(), "kept")

    return train


@pytest.mark.parametrize(
    "architecture", [gpt, resnet, lstm, pytest.param(bert, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_gets_its_cause(mistake, architecture, device):
    report = gradaudit.audit(planted(architecture, mistake, seed=0), device=device)
    assert [finding.cause for finding in report.findings] == [mistake.__name__], report
    if mistake in (frozen_scalar, frozen_branch, not_capturable):
        lines, first = inspect.getsourcelines(mistake)
        line = first + next(i for i, text in enumerate(lines) if "after_forward" in text)
        assert report.findings[0].source == f"test_planted.py:{line}", report


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_a_replaced_parameter_is_rebound(factor, device):
    def replace(parts):
        if parts.index == 4:
            state = {name: value * factor for name, value in parts.model.state_dict().items()}
            parts.model.load_state_dict(state, assign=True)

    report = gradaudit.audit(loop(before_step=replace), device=device)
    assert [(f.cause, f.step) for f in report.findings] == [("rebound_tensor", 4)], report


def test_a_rate_that_moves_a_tenth_of_a_percent_is_caught_under_bf16(device):
    def train(run):
        model, loss_of = gpt()
        optimizer = adam(model.to(run.device).parameters(), device)
        run.watch(model, optimizer)

        @run.capture
        def step(tokens):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(model, tokens)
            loss.backward()
            optimizer.step()

        for tokens in token_batches(run.device):
            with run.step():
                step(tokens)
                optimizer.param_groups[0]["lr"] *= 0.999

    report = gradaudit.audit(train, device=device)
    assert where(report) == (3, "tokens.weight", "state")
    assert (report.findings[0].cause, report.findings[0].evidence["argument"]) == (
        "frozen_scalar",
        "lr",
    )
