"""The device memory that an audit or a recording takes beyond the plain loop's.

This file is also the script that is recorded.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import gradaudit
from costs.plain import PlainRun
from gpt import GPT, GPT2_124M, Size, batches

BILLION = Size(layers=20, heads=16, width=2048, context=1024, vocabulary=50304, batch=2)
STEPS = 5
MIB = 2**20


def peak_of_run(run: Any, size: Size) -> int:
    """The peak of torch's tensors, plus all that is in use outside its allocator at the end."""
    torch.cuda.reset_peak_memory_stats()
    with run.device:
        model = GPT(size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True)
    run.watch(model, optimizer)

    def step(tokens: torch.Tensor, targets: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()

    captured = run.capture(step)
    for batch in batches(size, STEPS, run.device):
        with run.step():
            captured(*batch)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()


def of_audit(label: str, size: Size) -> None:
    torch.use_deterministic_algorithms(True)  # As in an audit; other kernels need other memory.
    for graphed in (False, True):
        plain = peak_of_run(PlainRun(graphed=graphed), size)
    torch.use_deterministic_algorithms(False)
    peaks = []
    report = gradaudit.audit(lambda run: peaks.append(peak_of_run(run, size)), backend="cuda_graph")
    report.assert_ok()
    print(
        f"{label} audit of {report.coverage['sites']} sites: {(max(peaks) - plain) / MIB:.0f} MiB "
        f"of device memory beyond {plain / MIB:.0f}"
    )


def of_gpt2() -> None:
    of_audit("GPT-2 124M", GPT2_124M)


def peak_of_script(*launcher: str | Path) -> int:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *launcher, __file__]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return int(output.partition(b"peak ")[2].split()[0])


def of_a_billion_parameters() -> None:
    with torch.device("meta"):
        label = f"{sum(p.numel() for p in GPT(BILLION).parameters()) / 1e9:.2f}B-parameter"
    of_audit(label, BILLION)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        extra = peak_of_script("-m", "gradaudit", "record", "-o", trace) - peak_of_script()
        stored = sum(file.stat().st_size for file in trace.rglob("*") if file.is_file())
    print(f"{label} recording: {extra / MIB:.0f} MiB more, {stored / STEPS / 1e6:.1f} MB a step")


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    print("peak", peak_of_run(PlainRun(graphed=False), BILLION))
