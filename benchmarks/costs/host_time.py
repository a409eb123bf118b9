"""Where the host's time goes in an audit of GPT-2 124M, and in the plain loop."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

import gradaudit
from costs.audits import run_plainly
from gpt import GPT
from gradaudit._native import core
from gradaudit._run.watching.watcher import Watcher
from gradaudit._runners.local import LocalRunner
from gradaudit._torch.internals import is_really_capturing
from train_gpt import train_124m

ROUNDS = 5
RUNS = ("plain eager", "reference", "plain graph", "probed", "bare")

# Time counts for the innermost of these calls.
PARTS = {
    "forward and backward": [(GPT, "forward"), (torch.Tensor, "backward")],
    "waiting for the GPU": [(torch.cuda, "synchronize")],
    "probing state": [(Watcher, "observe_state")],
    "reading the log": [
        (core.Tracer, name) for name in ("begin_step", "end_step", "catch_up", "close")
    ],
}
REST = "the rest of the run"
CAPTURED = "the same, while capturing"
COMPARING = "outside the runs"


class Clock:
    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._open = [("", COMPARING)]
        self._since = time.perf_counter()

    @contextmanager
    def counting(self, part: str, run: str | None = None) -> Iterator[None]:
        self._settle()
        self._open.append((run or self._open[-1][0], part))
        try:
            yield
        finally:
            self._settle()
            self._open.pop()

    def timing(self, owner: Any, name: str, part: str, runs: Iterator[str] | None = None) -> Any:
        """A patch. With `runs`, each call is the next of them."""
        function = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            label = CAPTURED if is_really_capturing() else part
            with self.counting(label, runs and next(runs)):
                return function(*args, **kwargs)

        return patch.object(owner, name, timed)

    def _settle(self) -> None:
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now


def one_round() -> defaultdict[tuple[str, str], float]:
    clock = Clock()
    with ExitStack() as stack:
        for part, calls in PARTS.items():
            for owner, name in calls:
                stack.enter_context(clock.timing(owner, name, part))
        audited = iter(["reference", "probed", "bare"])
        stack.enter_context(clock.timing(LocalRunner, "answer", REST, audited))
        gradaudit.audit(train_124m, backend="cuda_graph").assert_ok()
        for run in ("plain eager", "plain graph"):
            with clock.counting(REST, run):
                run_plainly(graphed=run == "plain graph")
    return clock.seconds


def of_audit() -> None:
    rounds = [one_round() for _ in range(ROUNDS)]

    def median_ms(run: str, part: str) -> float:
        return 1e3 * statistics.median(seconds[run, part] for seconds in rounds)

    first, *others = PARTS
    print(f"{'host time in ms':<26}", *(f"{run:>12}" for run in RUNS))
    for part in (first, CAPTURED, *others, REST):
        print(f"{part:<26}", *(f"{median_ms(run, part):>12.0f}" for run in RUNS))
    print(f"{COMPARING}: {median_ms('', COMPARING):.0f} ms")
