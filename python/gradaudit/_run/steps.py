"""Where a run stands in its steps, and what its graphs have replayed there."""

from collections import Counter

from gradaudit._errors import ConfigError, StopLoop
from gradaudit._native import core
from gradaudit._torch.graphs import GraphListener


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

    @property
    def is_compared(self) -> bool:
        return self.current is not None and self.current >= self._first

    def upcoming(self) -> int:
        """The current step, or between steps, the next."""
        return self._begun if self.current is None else self.current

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

    def _stop_at_end(self) -> None:
        if self._end is not None and self._begun >= self._end:
            raise StopLoop
