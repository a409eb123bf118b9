"""Hands each plan to the runner of its loop."""

from collections.abc import Callable

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.function import FunctionRunner
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts.process import run_in_process
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import Loops, Setup


class Runners:
    def __init__(self, loops: Loops, servers: Servers) -> None:
        self.loops = loops
        self._servers = servers

    def answer(
        self,
        setup: Setup,
        plan: core.RunPlan,
        on_open: Callable[[OpenRun], None] = lambda _run: None,
        exchange: Exchange | None = None,
    ) -> core.Trace:
        """`on_open` sees a function's run before it starts. A script's is in another process."""
        loop = self.loops.of(plan)
        if isinstance(loop, Script):
            return run_in_process(setup, loop, plan, exchange, self._servers)
        return FunctionRunner(setup, loop, on_open).answer(plan)
