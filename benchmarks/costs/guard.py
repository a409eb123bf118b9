"""What the guard adds to a live run of GPT-2 124M, and to a call that it does not check."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import gradaudit
from costs.plain import PlainRun
from costs.timing import median_seconds
from gpt import GPT, GPT2_124M, batches
from train_gpt import make_optimizer, make_step

EVERY = 1000
CALLS = 100_000


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def of_checks() -> None:
    """With torch's default kernels, whose atomics make a check measure rounding too."""
    run = PlainRun(graphed=True)
    with run.device:
        model = GPT(GPT2_124M)
    optimizer = make_optimizer(model, 1e-4)
    eager = make_step(model, optimizer)

    def reference(*batch: torch.Tensor) -> None:
        eager(*batch)

    step = gradaudit.guard(run.capture(eager), reference=reference, watch=[model, optimizer])
    data = batches(GPT2_124M, 60, run.device)

    def timed() -> float:
        return seconds(partial(step, *next(data)))

    plain = statistics.median(timed() for _ in range(40))
    checks = []
    for _ in range(10):
        step.check_next()
        checks.append(timed())
    for report in step.reports:
        report.assert_ok()
    more = statistics.mean(checks) - plain
    print(
        f"GPT-2 124M guarded: a step {1e3 * plain:.1f} ms, a check {1e3 * more:.0f} ms more; at "
        f"every={EVERY}, {1 + more / (EVERY * plain):.4f}x; sensitivity {report.sensitivity:.1e}; "
        f"each: {[round(1e3 * one) for one in checks]}"
    )


def of_other_calls() -> None:
    def nothing(_batch: int) -> None:
        pass

    step = gradaudit.guard(nothing, reference=nothing, watch=torch.ones(1), every=10**9)
    plain, guarded = median_seconds(
        lambda: list(map(nothing, range(CALLS))), lambda: list(map(step, range(CALLS))), rounds=5
    )
    print(f"a guarded call that is not checked: {1e6 * (guarded - plain) / CALLS:.2f} us more")
