"""Measures the CPU fingerprint and the checker: python benchmarks/cpu.py"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

import gradaudit
from gradaudit._execution import execute
from gradaudit._native import core
from gradaudit._setup import prepare

ROUNDS = 15
SITES = 5000


def median_seconds(*actions: Callable[[], object]) -> list[float]:
    """Times the actions in turns, so that drift in the clocks reaches all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(ROUNDS):
        for action, own in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def fingerprint_cost(label: str, tensor: torch.Tensor) -> None:
    with gradaudit.Probe(keep="fingerprint", when="always") as probe:
        summing, probing = median_seconds(tensor.sum, lambda: probe(tensor, label))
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
        trace = execute(setup, plan, lambda _purpose, _step: None)
        running += time.perf_counter() - start
        return trace

    with ExitStack() as stack:
        setup = prepare(None, {"train": train, "backend": "eager", "device": "cpu"}, stack)
        start = time.perf_counter()
        gradaudit.Report(core.audit(setup.config, run)).assert_ok()
        return time.perf_counter() - start - running


def main() -> None:
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    processor = names[0].partition(": ")[2] if names else "an unnamed CPU"
    print(
        f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()}", end=""
    )
    print(f" threads, torch {torch.__version__}")
    for dtype in (torch.float32, torch.bfloat16):
        tensor = torch.randn(8192, 2**15 // dtype.itemsize, dtype=dtype)
        fingerprint_cost(f"256 MiB of {dtype}", tensor)
        fingerprint_cost(f"256 MiB of {dtype}, transposed", tensor.t())
    for label, error in (("equal bit for bit", 0.0), ("within rounding", 1e-7)):
        short, long = (
            statistics.median(checking_seconds(steps, error) for _ in range(3))
            for steps in (10, 100)
        )
        print(
            f"checking {SITES} sites, {label}: {long:.2f} s for 100 steps, {long / short:.1f}x 10"
        )


if __name__ == "__main__":
    main()
