"""Measures what probes cost on a GPU, as ratios within one run: python benchmarks/probes.py"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import gradaudit

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, GPT2_124M, Size, batches
from train_gpt import make_optimizer, make_step

LAUNCH_BOUND = Size(layers=4, heads=4, width=256, context=128, vocabulary=2048, batch=8)
ROUNDS = 30


def median_ms(*actions: Callable[[], object], between: Callable[[], object]) -> list[float]:
    """Times the actions in turns, so that drift in the clocks reaches all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(ROUNDS):
        for action, own in zip(actions, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            action()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end))
            between()
    return [statistics.median(own) for own in times]


def capture(action: Callable[[], object]) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
        action()
    with torch.cuda.graph(graph, stream=stream):
        action()
    return graph


def probe_leaves(model: GPT, probe: gradaudit.Probe) -> None:
    """Every leaf module's value and grad, and every accumulated_grad."""
    for name, module in model.named_modules():
        if not any(module.children()):
            module.register_forward_hook(
                lambda _module, _args, output, name=name: probe.grad(probe(output, name), name)
            )
    for name, parameter in model.named_parameters():
        probe.accumulated_grad(parameter, name)


def replay_cost(label: str, size: Size) -> None:
    device = torch.device("cuda")
    with device:
        model = GPT(size)
    step = make_step(model, make_optimizer(model, 1e-4))
    batch = next(batches(size, 1, device))
    plain = capture(lambda: step(*batch))
    with gradaudit.Probe(keep="fingerprint") as probe:
        probe_leaves(model, probe)
        probed = capture(lambda: step(*batch))
        probed.replay()
        seen = probe.read()
        without, with_probes = median_ms(plain.replay, probed.replay, between=probe.read)
    gigabytes = sum(one.shape.numel() * one.dtype.itemsize for one in seen) / 1e9
    print(
        f"{label}: {without:.2f} ms, and {with_probes:.2f} ms with {len(seen)} probes over "
        f"{gigabytes:.2f} GB: {with_probes / without:.3f}x"
    )


def bandwidth(label: str, tensor: torch.Tensor) -> None:
    repeats = 10
    source, target = tensor.contiguous(), torch.empty(tensor.shape, dtype=tensor.dtype).cuda()
    with gradaudit.Probe(keep="fingerprint") as probe:
        copies = capture(lambda: [target.copy_(source) for _ in range(repeats)])
        probes = capture(lambda: [probe(tensor, label) for _ in range(repeats)])
        copy_ms, probe_ms = median_ms(copies.replay, probes.replay, between=probe.read)
    rate = repeats * tensor.nbytes / 1e9  # Over milliseconds, it gives TB/s.
    copy_rate, probe_rate = 2 * rate / copy_ms, rate / probe_ms
    print(
        f"{label}: {1e3 * probe_ms / repeats:.1f} us, {probe_rate:.2f} TB/s, "
        f"{probe_rate / copy_rate:.0%} of a copy's {copy_rate:.2f}"
    )


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, medians of {ROUNDS}")
    replay_cost("GPT-2 124M replay", GPT2_124M)
    replay_cost("launch-bound GPT replay", LAUNCH_BOUND)
    for dtype in (torch.bfloat16, torch.float32):
        tensor = torch.randn(8192, 2**15 // dtype.itemsize, dtype=dtype, device="cuda")
        bandwidth(f"256 MiB of {dtype}", tensor)
        bandwidth(f"256 MiB of {dtype}, transposed", tensor.t())
    bandwidth("768 floats", torch.randn(768, device="cuda"))


if __name__ == "__main__":
    main()
