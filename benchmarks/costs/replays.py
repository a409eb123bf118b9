"""A replay with every leaf module's value and grad, and every accumulated_grad, probed."""

from collections.abc import Callable
from typing import Any

import torch

import gradaudit
from costs.timing import Action, capture, median_gpu_ms
from gpt import GPT, GPT2_124M, Size, batches
from train_gpt import make_optimizer, make_step

LAUNCH_BOUND = Size(layers=4, heads=4, width=256, context=128, vocabulary=2048, batch=8)

Observe = Callable[[torch.Tensor, str], object]


def new_step(size: Size) -> tuple[GPT, Action]:
    device = torch.device("cuda")
    with device:
        model = GPT(size)
    step, batch = make_step(model, make_optimizer(model, 1e-4)), next(batches(size, 1, device))
    return model, lambda: step(*batch)


def probe_leaves(model: GPT, value: Observe, grad: Observe, accumulated_grad: Observe) -> None:
    for name, module in model.named_modules():

        def observe(_module: Any, _args: Any, output: torch.Tensor, name: str = name) -> None:
            value(output, name)
            grad(output, name)

        if not any(module.children()):
            module.register_forward_hook(observe)
    for name, parameter in model.named_parameters():
        accumulated_grad(parameter, name)


def with_probes() -> None:
    for label, size in (("GPT-2 124M", GPT2_124M), ("launch-bound GPT", LAUNCH_BOUND)):
        model, step = new_step(size)
        plain = capture(step)
        with gradaudit.Probe(keep="fingerprint") as probe:
            probe_leaves(model, probe, probe.grad, probe.accumulated_grad)
            probed = capture(step)
            probed.replay()
            seen = probe.read()
            without, ours = median_gpu_ms(plain.replay, probed.replay, between=probe.read)
        gigabytes = sum(one.shape.numel() * one.dtype.itemsize for one in seen) / 1e9
        print(
            f"{label} replay: {without:.2f} ms, and {ours:.2f} ms with {len(seen)} probes over "
            f"{gigabytes:.2f} GB: {ours / without:.3f}x"
        )


def against_peer() -> None:
    try:
        from torch_cudagraph_debug.tensor_debug import RecordAction, TensorProbe
    except ImportError as error:
        print(f"torch-cudagraph-debug: not measured, because it cannot be imported: {error}")
        return
    model, step = new_step(GPT2_124M)
    plain = capture(step)
    peer = TensorProbe("peer", [RecordAction()], non_contiguous="copy")
    other_model, other_step = new_step(GPT2_124M)
    probe_leaves(
        other_model,
        lambda tensor, name: peer(tensor, name=name),
        lambda tensor, name: peer.watch_grad(tensor, name=f"{name}.grad"),
        lambda leaf, name: leaf.register_post_accumulate_grad_hook(
            lambda leaf: (peer(leaf.grad, name=name), None)[1]
        ),
    )
    copying = capture(other_step)
    with gradaudit.Probe(keep="fingerprint") as probe:
        probe_leaves(model, probe, probe.grad, probe.accumulated_grad)
        probed = capture(step)
        without, ours, theirs = median_gpu_ms(
            plain.replay, probed.replay, copying.replay, between=probe.read, rounds=15
        )
    del copying
    peer.close()
    print(
        f"torch-cudagraph-debug, on the same tensors: adds {theirs - without:.1f} ms to "
        f"{without:.2f}, where gradaudit adds {ours - without:.2f}: "
        f"{(theirs - without) / (ours - without):.1f}x as much"
    )
