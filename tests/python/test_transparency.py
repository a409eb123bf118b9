"""Probes do not change the program, and leave nothing behind."""

import copy
import gc
import inspect
import io
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from loops import assert_bitwise, batches, loop, mlp, sgd


class Awkward(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2))
        self.same = nn.Identity()
        self.last = nn.Linear(8, 8)
        self.last.weight = self.first[0].weight
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(self.same(x))
        middle = checkpoint(self.middle, x, use_reentrant=self.reentrant)
        return self.last(x + middle + self.same(x)).mul_(2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rows", [(5,), (1, 5)], ids=["matrix", "batched"])
def test_a_probed_eager_run_equals_an_unprobed_one(reentrant, rows, device):
    def train(watch, step):
        torch.manual_seed(3)
        model = Awkward(reentrant).to(device)
        optimizer = sgd(model.parameters())
        watch(model, optimizer)
        results = []
        for i, (x, _) in enumerate(batches(device, 3)):
            with step():
                torch.manual_seed(i)
                optimizer.zero_grad()
                x = x.view(*rows, 8).requires_grad_()
                loss = model(x).square().mean()
                if not reentrant:  # The reentrant kind has no double backward.
                    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                    loss = loss + slope.square().sum()
                loss.backward()
                optimizer.step()
                results += [loss, x.grad, *(p.grad for p in model.parameters())]
        return results + list(model.parameters())

    runs = []
    one, other = (lambda run: runs.append(train(run.watch, run.step)) for _ in range(2))
    report = gradaudit.audit(one, reference=other, backend="eager", device=device)
    assert_bitwise(report)
    assert report.coverage["sites"] > 40
    plain = train(lambda *_: None, torch.enable_grad)
    assert all(torch.equal(a, b) for a, b in zip(runs[0], plain, strict=True))


def test_the_inference_fast_path_of_a_transformer_layer_stays_on():
    calls = []

    def train(run):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        run.watch(layer)
        with run.step(), torch.no_grad(), torch.profiler.profile() as profile:
            layer(torch.randn(2, 3, 8))
        calls.append({event.name for event in profile.events()})

    assert_bitwise(gradaudit.audit(train, reference=partial(train), backend="eager", device="cpu"))
    assert "aten::_transformer_encoder_layer_fwd" in calls[0]


def test_copies_are_not_watched_and_compute_with_their_own_weights():
    def setup(parts):
        saved = io.BytesIO()
        torch.save(parts.model, saved)
        saved.seek(0)
        parts.copies = [copy.deepcopy(parts.model), torch.load(saved, weights_only=False)]
        for twin in parts.copies:
            nn.init.zeros_(twin.fc2.weight)
        assert list(inspect.signature(parts.model.forward).parameters) == ["input"]

    def use_copies(parts):
        for twin in parts.copies:
            x = torch.full((1, 8), float(parts.run.is_reference))
            assert torch.equal(twin(x)[0], twin.fc2.bias)

    assert_bitwise(gradaudit.audit(loop(setup=setup, before_step=use_copies), device="cpu"))


def test_a_forward_that_the_instance_has_of_its_own_is_used_and_put_back():
    models = []

    def patched_mlp():
        model = mlp()
        model.act.forward = torch.zeros_like
        models.append(model)
        return model

    def loss(parts, x, _):
        return parts.model(x).sum() + parts.model.fc1(x).sum()

    assert_bitwise(gradaudit.audit(loop(model=patched_mlp, loss=loss), device="cpu"))
    assert all(model.act.forward is torch.zeros_like for model in models)
    assert not models[0].fc2.weight.grad.any()


def process_state():
    return (
        torch.get_rng_state().tolist(),
        torch.cuda.get_rng_state().tolist() if torch.cuda.is_available() else None,
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.is_grad_enabled(),
        [dict(vars(owner)) for owner in (torch.cuda.CUDAGraph, torch.Tensor)],
        torch.cuda.is_current_stream_capturing,
        torch.get_rng_state,
        dict(torch.optim.Optimizer.profile_hook_step.__globals__["_global_optimizer_pre_hooks"]),
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind(error, device):
    kept = []

    def loss(parts, x, _):
        kept.append(parts)
        if error and parts.index == 2 and not parts.run.is_reference:
            raise error
        return parts.model(x).sum()

    gradaudit.audit(loop(), device=device)  # PyTorch patches some things itself on first use.
    before = process_state()
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            gradaudit.audit(loop(loss=loss), device=device)
    else:
        verdict = gradaudit.audit(loop(loss=loss), device=device).verdict
        assert verdict == ("fail" if error else "pass")
    assert process_state() == before
    for parts in kept:
        assert all(set(vars(m)) == set(vars(f)) for m, f in zip(parts.model, mlp(), strict=True))
        assert not parts.optimizer._optimizer_step_pre_hooks
        assert not parts.optimizer._optimizer_step_post_hooks
    assert_bitwise(gradaudit.audit(loop(), device=device))


def test_the_users_model_is_freed():
    models = []
    gradaudit.audit(loop(setup=lambda parts: models.append(weakref.ref(parts.model))), device="cpu")
    gc.collect()
    assert [model() for model in models] == [None] * 3
