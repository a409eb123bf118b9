"""The time of an audit of GPT-2 124M with the default sites, against the plain loop."""

import statistics
import time
from contextlib import suppress
from typing import Any

import torch

import gradaudit
from costs.plain import PlainRun
from costs.timing import median_seconds
from gpt import GPT, GPT2_124M, batches
from gradaudit._native import core
from train_gpt import frozen_rate_124m, make_optimizer, make_step, train_124m

SETTLING_STEPS = 5
TIMED_STEPS = 20


class Measured(BaseException):
    """Ends an audit once its probed candidate has been timed."""


def seconds_a_step(run: Any) -> float:
    with run.device:
        model = GPT(GPT2_124M)
    optimizer = make_optimizer(model, 1e-4)
    run.watch(model, optimizer)
    step = run.capture(make_step(model, optimizer))
    count = 1 if run.is_reference else SETTLING_STEPS + TIMED_STEPS
    start = 0.0
    for number, batch in enumerate(list(batches(GPT2_124M, count, run.device))):
        if number == SETTLING_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with run.step():
            step(*batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / TIMED_STEPS


def time_of_steps() -> None:
    """Both have torch's default kernels; deterministic ones would lengthen the plain step."""
    plain, probed = [], []

    def train(run: gradaudit.Run) -> None:
        seconds = seconds_a_step(run)
        if not run.is_reference:
            probed.append(seconds)
            raise Measured

    for _ in range(3):
        plain.append(seconds_a_step(PlainRun(graphed=True)))
        with suppress(Measured):
            gradaudit.audit(train, backend="cuda_graph", deterministic=False)
    without, ours = 1e3 * statistics.median(plain), 1e3 * statistics.median(probed)
    print(
        f"GPT-2 124M step, by the wall clock: {without:.2f} ms, and {ours:.2f} ms with the default "
        f"sites and all between steps: {ours / without:.3f}x"
    )


def run_plainly(*, graphed: bool) -> None:
    train_124m(PlainRun(graphed=graphed))
    torch.cuda.synchronize()


def time_of_audit() -> None:
    eager, graphed, audit = median_seconds(
        lambda: run_plainly(graphed=False),
        lambda: run_plainly(graphed=True),
        lambda: gradaudit.audit(train_124m, backend="cuda_graph").assert_ok(),
        rounds=7,
    )
    print(
        f"GPT-2 124M audit of 8 steps: {audit:.2f} s; {audit / graphed:.2f}x a plain run with its "
        f"graph ({graphed:.2f} s), {audit / eager:.2f}x an eager one ({eager:.2f} s)"
    )


def cost_of_failure() -> None:
    held = []

    def train(run: gradaudit.Run) -> None:
        try:
            frozen_rate_124m(run)
        finally:
            held.append(core.device_bytes())

    def explain() -> None:
        report = gradaudit.audit(train, backend="cuda_graph")
        assert report.findings[0].cause == "frozen_scalar", report

    graphed, audit = median_seconds(lambda: run_plainly(graphed=True), explain, rounds=3)
    print(
        f"GPT-2 124M failing audit: {audit:.2f} s in {len(held) // 3} runs, {audit / graphed:.1f}x "
        f"a plain run; its logs take at most {max(held) / 2**20:.0f} MiB of the device"
    )
