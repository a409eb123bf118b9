"""Has a reference run follow the path that a model takes when captured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradaudit._backends.backend import Backend
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener


@contextmanager
def on_capture_path(run: OpenRun, steps: set[int]) -> Iterator[None]:
    if run.facts.backend != "eager":
        run.backend = _InCalls(run.backend.config, run.device, run.graphs)
    run.step_listeners.append(_InSteps(run, steps))
    try:
        yield
    finally:
        run.graphs.pretending = False


class _InSteps(StepListener):
    """For a loop that captures by itself."""

    def __init__(self, run: OpenRun, steps: set[int]) -> None:
        self._run = run
        self._steps = steps

    def step_begins(self, step: int) -> None:
        self._run.graphs.pretending = step in self._steps and not self._run.has_captured

    def step_ends(self) -> None:
        self._run.graphs.pretending = False


class _InCalls(Backend):
    """Also eager, but code that asks is told of a capture in the calls that a graph replays."""

    def capture(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        calls = 0

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            before = self.graphs.pretending
            self.graphs.pretending = before or calls > self.config.warmup
            try:
                return function(*args, **kwargs)
            finally:
                self.graphs.pretending = before

        return call
