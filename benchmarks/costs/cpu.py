"""The CPU fingerprint, and the checker."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import gradaudit
from costs.timing import median_seconds
from gradaudit._native import core
from gradaudit._runners.choice import Runners
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import prepare

SITES = 5000


def describe() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if "model name" in line]
    capability = torch.backends.cpu.get_cpu_capability()
    name = names[0] if names else "an unnamed CPU"
    return f"{name}, {capability}, {torch.get_num_threads()} threads"


def fingerprint_cost(label: str, tensor: torch.Tensor) -> None:
    with gradaudit.Probe(keep="fingerprint", when="always") as probe:
        summing, probing = median_seconds(tensor.sum, lambda: probe(tensor, label), rounds=15)
    print(
        f"{label}: {1e3 * probing:.1f} ms, {probing / summing:.2f}x torch.sum's {1e3 * summing:.1f}"
    )


def checking_seconds(steps: int, error: float) -> float:
    """An audit's time outside its runs. With an error, no tensor is equal bit for bit."""

    def train(run: gradaudit.Run) -> None:
        for _ in range(steps):
            with run.step():
                values = torch.randn(SITES, 256) * (1 if run.is_reference else 1 + error)
                for number, value in enumerate(values):
                    run.probe(value, f"model.decoder.layers.{number}.self_attn.q_proj")

    running = 0.0

    def run(plan: core.RunPlan) -> core.Trace:
        nonlocal running
        start = time.perf_counter()
        trace = Runners(loops, Servers(stack)).answer(setup, plan)
        running += time.perf_counter() - start
        return trace

    with ExitStack() as stack:
        setup, loops = prepare(None, {"train": train, "backend": "eager", "device": "cpu"}, stack)
        start = time.perf_counter()
        gradaudit.Report(core.audit(setup.config, run, lambda _: None, False, False, 0)).assert_ok()
        return time.perf_counter() - start - running


def fingerprints() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        tensor = torch.randn(8192, 2**15 // dtype.itemsize, dtype=dtype)
        fingerprint_cost(f"256 MiB of {dtype}", tensor)
        fingerprint_cost(f"256 MiB of {dtype}, transposed", tensor.t())


def checker() -> None:
    for label, error in (("equal bit for bit", 0.0), ("within rounding", 1e-7)):
        short, long = (
            statistics.median(checking_seconds(steps, error) for _ in range(3))
            for steps in (10, 100)
        )
        print(
            f"checking {SITES} sites, {label}: {long:.2f} s for 100 steps, {long / short:.1f}x 10"
        )
