"""What `run.capture` does. Each test holds the replay backend and CUDA graphs to the same rule."""

import inspect
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradaudit
from loops import assert_bitwise, batches, loop, mlp, where

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Batch:
    pair: Pair
    extras: dict


def test_python_runs_only_for_warm_ups_and_the_capture(device):
    calls = []

    def loss(parts, x, _):
        if not parts.run.is_reference:
            calls.append(parts.index)
        return parts.model(x).sum()

    assert_bitwise(gradaudit.audit(loop(loss=loss), device=device, warmup=3))
    assert calls == [0, 1, 2, 3] * 2


def test_containers_are_traversed_and_results_are_static_buffers(device):
    addresses = []

    def train(run):
        model = mlp().to(run.device)
        run.watch(model)

        @run.capture
        @torch.no_grad()
        def infer(batch, *, scale):
            return {"out": [model(batch.pair.x + batch.extras["shift"]) * scale], "y": batch.pair.y}

        addresses.append([])
        for x, y in batches(run.device):
            with run.step():
                wide = x.repeat(1, 2)[:, ::2]
                result = infer(
                    Batch(Pair(wide, y), {"shift": x[:1].expand(5, 8)}), scale=y[:, None]
                )
                assert torch.equal(result["y"], y)
                addresses[-1].append(result["out"][0].data_ptr())

    assert_bitwise(gradaudit.audit(train, device=device))
    assert len(set(addresses[1][2:])) == 1


def test_other_arguments_are_frozen(device):
    def train(run):
        scale = run.capture(lambda x, factor: run.probe(x * factor, "scaled"))
        for index, (x, _) in enumerate(batches(run.device)):
            with run.step():
                scale(x, index)

    assert where(gradaudit.audit(train, device=device)) == (3, "scaled", "value")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_captured_module_stands_in_for_the_module(mode, device):
    def train(run):
        model = nn.Sequential(mlp(), nn.Dropout(), nn.Flatten(0)).to(run.device)
        keys = list(model.state_dict())
        run.watch(model)
        model[0] = run.capture(model[0])
        model.eval()
        assert list(model.state_dict()) == keys
        assert not model[0].fc1.training
        for x, _ in batches(run.device):
            with run.step(), mode():
                model(x.t().contiguous().t())

    report = gradaudit.audit(train, device=device)
    assert_bitwise(report)
    assert report.coverage["replays"] == 4


def test_a_capture_before_the_first_step(device):
    def train(run):
        model = mlp().to(run.device)
        run.watch(model)

        @run.capture
        def backward(x):
            model.zero_grad()
            F.dropout(model(x)).sum().backward()

        for _ in range(0 if run.is_reference else 4):
            backward(torch.zeros(5, 8, device=run.device))
        for x, _ in batches(run.device):
            with run.step():
                backward(x)

    report = gradaudit.audit(train, device=device)
    assert_bitwise(report)
    assert report.coverage["replays"] == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, device):
    def loss(parts, x, _):
        def tail(hidden):
            return parts.model.fc2(F.dropout(hidden))

        return checkpoint(tail, parts.model.fc1(x), use_reentrant=reentrant).square().mean()

    assert_bitwise(gradaudit.audit(loop(loss=loss), device=device))


def test_ops_that_only_look_like_syncs(device):
    def loss(parts, x, y):
        logits = parts.model(x)
        logits[logits > 9] = 0
        return (logits * F.one_hot(y, 4))[y].sum()

    assert_bitwise(gradaudit.audit(loop(loss=loss), device=device, deterministic=False))


def slope_of_absolute(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)[0]


SYMBOLIC_ZEROS = {
    "sgn": lambda model, x: model(x).sgn() * model(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    "double backward": slope_of_absolute,
}


@pytest.mark.parametrize("name", SYMBOLIC_ZEROS)
def test_derivatives_that_are_zeros_without_memory(name, device):
    train = loop(loss=lambda parts, x, _: SYMBOLIC_ZEROS[name](parts.model, x).square().mean())
    assert_bitwise(gradaudit.audit(train, device=device))


def cut_out(x, index):
    x = x.clone()
    x[:, index : index + 2] = 0
    return x


def cut_out_among_other_writes(x, index):
    x = cut_out(x, index)
    x[0] += 1
    return x


def cut_out_of_a_part(x, index):
    return cut_out(x, index)[:, 3:7].repeat(1, 2)


@pytest.mark.parametrize("change", [cut_out, cut_out_among_other_writes, cut_out_of_a_part])
def test_a_write_at_a_frozen_index_is_named(change, device):
    train = loop(loss=lambda parts, x, _: parts.model(change(x, parts.index)).square().mean())
    [finding] = gradaudit.audit(train, device=device).findings
    assert (finding.cause, finding.step) == ("frozen_scalar", 3)
    assert finding.evidence["source"]["code"] == "x[:, index : index + 2] = 0"


@pytest.mark.parametrize("size", [8, 800])
def test_a_tensor_of_host_numbers_is_frozen(size):
    def loss(parts, x, _):
        noise = torch.from_numpy(np.random.rand(size // 8, 8)).float()
        return parts.model(x + noise.mean(0)).square().mean()

    [finding] = gradaudit.audit(loop(loss=loss), device="cpu").findings
    assert (finding.cause, finding.step) == ("frozen_scalar", 3)
    assert "from_numpy" in finding.evidence["source"]["code"]


SYNCS = {
    "item": lambda out: out * out.sum().item(),
    "branch": lambda out: out if out.sum() > 0 else -out,
    "mask": lambda out: out[out > 0],
    "tolist": lambda out: out * len(out.tolist()),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_host_sync_is_not_capturable_and_the_next_audit_works(name, device):
    sync = SYNCS[name]
    report = gradaudit.audit(loop(loss=lambda p, x, _: sync(p.model(x)).sum()), device=device)
    (finding,) = report.findings
    assert (finding.cause, finding.step) == ("not_capturable", 2)
    assert finding.source == f"test_capture.py:{inspect.getsourcelines(sync)[1]}"
    dropout = loop(loss=lambda parts, x, _: F.dropout(parts.model(x)).sum())
    assert_bitwise(gradaudit.audit(dropout, device=device))


def test_a_changed_shape_is_not_capturable(device):
    def train(run):
        double = run.capture(lambda x: run.probe(x * 2, "double"))
        for rows in (4, 4, 4, 4, 1):
            with run.step():
                double(torch.ones(rows, device=run.device))

    (finding,) = gradaudit.audit(train, device=device).findings
    assert (finding.cause, finding.step) == ("not_capturable", 4)
    assert "argument[0] was float32 [4]" in finding.message


def test_a_backward_outside_the_graph_is_not_capturable(device):
    def train(run):
        model = mlp().to(run.device)
        run.watch(model)
        forward = run.capture(model)
        for x, _ in batches(run.device):
            with run.step():
                forward(x).sum().backward()

    (finding,) = gradaudit.audit(train, device=device).findings
    assert (finding.cause, finding.step) == ("not_capturable", 2)
    assert "backward outside the graph" in finding.message


@pytest.mark.cuda
def test_the_replay_backend_on_a_gpu():
    assert_bitwise(gradaudit.audit(loop(), device="cuda", backend="replay"))
