"""Where a run stands in its steps, and what its graphs have replayed there."""

from collections import Counter

from gradaudit._errors import ConfigError, StopLoop
from gradaudit._native import core
from gradaudit._torch.graphs import GraphListener


class StepListener:
    def step_begins(self, step: int) -> None:
        """Before anything of the step is read."""

    def start_recorded(self) -> None:
        """Once the state before the first compared step has been read."""

    def step_ends(self) -> None:
        """Before its state is read."""

    def step_recorded(self) -> None:
        """Of a compared step, once its records are in the trace."""


class Steps(GraphListener):
    def __init__(self, config: core.Config, plan: core.RunPlan) -> None:
        self._first = config.first_step
        ends = [config.end_step, None if plan.last_step is None else plan.last_step + 1]
        self._end = min((end for end in ends if end is not None), default=None)
        self._begun = 0
        self.current: int | None = None
        self.abandoned: int | None = None  # The step that an exception left, until the next.
        self.replays: Counter[int] = Counter()  # Of each graph, in compared steps.
        self.with_replays: set[int] = set()
        self.functions: dict[str, core.Calls] = {}  # The captured ones that should make a graph.
        self._called: set[str] = set()

    @property
    def is_compared(self) -> bool:
        return self.current is not None and self.current >= self._first

    def upcoming(self) -> int:
        """The current step, or between steps, the next."""
        return self._begun if self.current is None else self.current

    def unfinished(self) -> int | None:
        """The latest step, if it is one to compare, and has begun and not ended."""
        step = self.abandoned if self.current is None else self.current
        return step if step is not None and step >= self._first else None

    def skip_to_first(self) -> None:
        """For a run that joins a loop there."""
        self._begun = self._first

    def begin(self) -> int:
        if self.current is not None:
            raise ConfigError(f"step {self.current} has not ended, and steps cannot be nested")
        self._stop_at_end()
        self.current, self.abandoned = self._begun, None
        self._begun += 1
        return self.current

    def end(self) -> None:
        self.current = None
        self._stop_at_end()

    def abandon(self) -> None:
        self.abandoned, self.current = self.current, None

    def replaying(self, number: int) -> None:
        self.replays[number] += self.is_compared
        if self.current is not None:
            self.with_replays.add(self.current)

    def function_captured(self, name: str, first_name: str) -> None:
        calls = self.functions[name] = core.Calls()
        calls.first_name = first_name

    def function_called(self, name: str, how: str) -> None:
        if how == "nested":
            if name not in self._called:
                self.functions.pop(name, None)
            return
        self._called.add(name)
        calls = self.functions.setdefault(name, core.Calls())
        calls.compared += self.is_compared
        if how == "by replay":
            calls.replays += self.is_compared
            calls.other_replays += not self.is_compared

    def _stop_at_end(self) -> None:
        if self._end is not None and self._begun >= self._end:
            raise StopLoop
