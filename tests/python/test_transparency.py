"""Probes do not change the program, and leave nothing behind."""

import copy
import gc
import inspect
import io
import os
import pickle
import random
import subprocess
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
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


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.temperature = 1.0

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) / self.temperature


@pytest.mark.parametrize(
    "make_twin",
    [
        copy.copy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: module._replicate_for_data_parallel(),
        pytest.param(
            lambda module: torch.jit.script(module),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
    ],
    ids=["copy", "pickle", "replica", "script"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_twin_of_a_watched_module_computes_with_its_own_attributes(make_twin):
    def setup(parts):
        twin = make_twin(parts.model)
        assert type(twin) is not Tempered or "forward" not in vars(twin)
        twin.weight, twin.bias, twin.temperature = parts.model.weight, parts.model.bias, 4.0
        x = torch.ones(8)
        assert torch.equal(4 * twin(x), parts.model(x))

    report = gradaudit.audit(loop(Tempered, setup=setup), device="cpu")
    assert_bitwise(report)
    assert report.coverage["one_sided"] == []


@pytest.mark.parametrize(
    "convert",
    [lambda model: model.load_state_dict(model.state_dict()), lambda model: model.double().float()],
)
def test_watched_parameters_may_be_swapped_and_keep_their_probes(convert, device, monkeypatch):
    tensors = gradaudit.audit(loop(), device=device).coverage["tensors"]
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    train = loop(before_step=lambda parts: parts.index == 0 and convert(parts.model))
    report = gradaudit.audit(train, device=device)
    assert_bitwise(report)
    assert report.coverage["tensors"] == tensors


def test_an_optimizer_that_only_wraps_another_may_be_watched():
    class Wrapper(torch.optim.Optimizer):
        """As Accelerate's, it never calls the constructor of its base."""

        def __init__(self, parameters):
            inner = sgd(parameters)
            self.state, self.param_groups = inner.state, inner.param_groups
            self.step, self.zero_grad = inner.step, inner.zero_grad

    report = gradaudit.audit(loop(optimizer=Wrapper), device="cpu")
    assert_bitwise(report)
    assert report.coverage["sites"] == gradaudit.audit(loop(), device="cpu").coverage["sites"]


@pytest.mark.cuda
def test_a_capture_under_the_sync_debug_mode():
    def train(run):
        model, data = mlp().cuda(), torch.randn(5, 3, 8).cuda()
        run.watch(model)
        step = run.capture(lambda x: model(x).square().mean().backward())
        torch.cuda.set_sync_debug_mode("error")
        try:
            for x in data:
                with run.step():
                    step(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert_bitwise(gradaudit.audit(train))


@pytest.mark.cuda
def test_a_capture_while_another_thread_pins_memory():
    def loss(parts, x, _):
        size = 1 << 20  # All are kept, so none comes from the cache.
        thread = threading.Thread(
            target=lambda: pinned.append(torch.empty(size, dtype=torch.uint8).pin_memory())
        )
        thread.start()
        thread.join()
        return parts.model(x).square().mean()

    pinned = []
    assert_bitwise(gradaudit.audit(loop(loss=loss)))
    assert len(pinned) == 6 + 3 + 3


@pytest.mark.cuda
def test_a_capture_with_the_allocator_of_cuda_itself():
    code = """if True:
        import gradaudit, loops, freed_tensor
        loops.assert_bitwise(gradaudit.audit(loops.loop()))
        for loop in vars(freed_tensor).values():
            if isinstance(loop, freed_tensor.bug) and not loop.needs_gpu:
                assert gradaudit.audit(loop).findings[0].cause == "freed_tensor"
    """
    environment = {
        **os.environ,
        "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run(
        [sys.executable, "-c", code], check=False, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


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
