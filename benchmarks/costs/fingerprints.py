"""One fingerprint on a GPU, against a device-to-device copy."""

import torch

import gradaudit
from costs.timing import capture, median_gpu_ms

REPEATS = 10


def bandwidth(label: str, tensor: torch.Tensor) -> None:
    """Each probe follows a tiny kernel, whose time is taken off. Otherwise all would share one."""
    source = tensor.contiguous()
    target, counter = torch.empty_like(source), torch.zeros(1, device="cuda")
    with gradaudit.Probe(keep="fingerprint") as probe:
        graphs = [
            capture(lambda act=act: [(counter.add_(1), act()) for _ in range(REPEATS)])
            for act in (lambda: None, lambda: target.copy_(source), lambda: probe(tensor, label))
        ]
        times = median_gpu_ms(*(graph.replay for graph in graphs), between=probe.read)
    copy_us, probe_us = (1e3 * (ms - times[0]) / REPEATS for ms in times[1:])
    copy_rate, probe_rate = 2e-6 * tensor.nbytes / copy_us, 1e-6 * tensor.nbytes / probe_us
    print(
        f"{label}: {probe_us:.1f} us, {probe_rate:.2f} TB/s, "
        f"{probe_rate / copy_rate:.0%} of a copy's {copy_rate:.2f}"
    )


def bandwidths() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        tensor = torch.randn(8192, 2**15 // dtype.itemsize, dtype=dtype, device="cuda")
        label = f"256 MiB of {dtype}"
        bandwidth(label, tensor)
        bandwidth(f"{label}, transposed", tensor.t())
        bandwidth(f"{label}, channels-last", tensor.view(-1, 64, 64, 256).permute(0, 3, 1, 2))
        bandwidth(f"{label}, heads swapped", tensor.view(-1, 1024, 16, 64).transpose(1, 2))
    bandwidth("768 floats", torch.randn(768, device="cuda"))
