"""Hands each plan to the runner of its loop."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.function import FunctionRunner
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts.overlap import Overlap
from gradaudit._runners.scripts.process import run_in_process
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import Loops, Setup


class Runners:
    def __init__(self, loops: Loops, servers: Servers) -> None:
        self.loops = loops
        self._servers = servers
        self._overlap: Overlap | None = None

    @contextmanager
    def overlapping(self, setup: Setup) -> Iterator[None]:
        """Meanwhile, announced runs may begin early, if all are of scripts."""
        if not all(isinstance(loop, Script) for loop in self.loops):
            yield
            return
        with closing(Overlap(setup, self._servers)) as self._overlap:
            try:
                yield
            finally:
                self._overlap = None

    def expect(self, plan: core.RunPlan) -> None:
        loop = self.loops.of(plan)
        if self._overlap and isinstance(loop, Script):
            self._overlap.expect(loop, plan)

    def answer(
        self,
        setup: Setup,
        plan: core.RunPlan,
        on_open: Callable[[OpenRun], None] = lambda _run: None,
        exchange: Exchange | None = None,
    ) -> core.Trace:
        """`on_open` sees a function's run before it starts. A script's is in another process."""
        loop = self.loops.of(plan)
        if self._overlap and isinstance(loop, Script):
            return self._overlap.answer(loop, plan)
        if isinstance(loop, Script):
            return run_in_process(setup, loop, plan, exchange, self._servers)
        return FunctionRunner(setup, loop, on_open).answer(plan)
