"""The runner of one step of a live run. It seeds nothing, resets no compiler, and runs the user's
own step once, with no patch in force."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradaudit._errors import ConfigError
from gradaudit._interventions.noise import jittered
from gradaudit._native import core
from gradaudit._run.anchors import Store
from gradaudit._run.open_run import OpenRun
from gradaudit._run.snapshot.memory import Journal
from gradaudit._run.snapshot.objects import Reach, default_generators, state_of
from gradaudit._run.snapshot.snapshot import Snapshot
from gradaudit._runners.failures import describe_failure
from gradaudit._torch import compiler, internals, tree


@dataclass
class LiveCall:
    fast: Callable[..., Any]
    reference: Callable[..., Any]
    watch: list[tuple[str, Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reach: Reach = field(default_factory=Reach)
    has_run: bool = False
    has_leaked: bool = False  # Whether the reference changed something that was not put back.
    result: Any = None
    error: BaseException | None = None

    def run(self) -> Any:
        """The user's own step."""
        self.has_run = True
        try:
            self.result = self.fast(*self.args, **self.kwargs)
        except BaseException as error:
            self.error = error
            raise
        return self.result


class LiveRunner:
    def __init__(self, config: core.Config, call: LiveCall, *, on_host: bool) -> None:
        self._config = config
        self._call = call
        self._on_host = on_host
        self._given = tree.tensors((call.args, call.kwargs, call.watch))
        self._before = self._snapshot([])
        self._after: Snapshot | None = None  # What the live step has left, once it is needed.
        self._is_at_home = True  # Whether the state is the one that training goes on from.
        self._draws = [_draws()]  # At the start, after the reference, and after the live step.

    def can_answer(self, plan: core.RunPlan) -> bool:
        if plan.role == core.Role.REFERENCE:
            return plan.jitter is not None or plan.is_as_written
        wants_more = core.wants_values(plan) and plan.last_step is None
        is_candidate = plan.role == core.Role.CANDIDATE and plan.is_as_written
        return is_candidate and (wants_more or not self._call.has_run)

    def answer(self, plan: core.RunPlan) -> core.Trace:
        if plan.role == core.Role.REFERENCE:
            return self.reference(plan)
        if self._call.has_run:
            self.go_to_start()
            return self._trace(plan, self._go_home)
        self._go_home()
        trace = self._trace(plan, self._call.run)
        self._draws.append(_draws())
        return trace

    def reference(
        self, plan: core.RunPlan, around: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> core.Trace:
        call = self._call
        self.go_to_start()
        self._is_at_home = False
        journal = Journal([one.memory for one in (self._before, self._after) if one])

        @contextmanager
        def eagerly(run: OpenRun) -> Iterator[None]:
            with ExitStack() as stack:
                stack.enter_context(internals.dispatch_keys_restored())
                stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
                for context in (compiler.set_aside(), _sparing_older_graphs(), around(), journal):
                    stack.enter_context(context)
                if plan.jitter is not None:
                    stack.enter_context(run.updates.watching())
                    stack.enter_context(jittered(run, plan.jitter))
                yield

        trace = self._trace(plan, lambda: call.reference(*call.args, **call.kwargs), eagerly)
        if len(self._draws) == 1:
            self._draws.append(_draws())
        return trace

    def draws_otherwise(self) -> bool:
        """A step that draws nothing where the other does is simply wrong."""
        return any(len(set(states)) == 3 for states in zip(*self._draws, strict=False))

    def addresses(self) -> dict[str, int]:
        self._go_home()
        with closing(self._open(core.RunPlan(core.Role.BARE))) as run:
            run.watch(self._call.watch, with_unnamed=True)
            return {name: address_of(tensor) for name, tensor in run.watcher.bound_tensors()}

    def close(self) -> None:
        """Leaves the state as the live step has, or if that has not run, as it was."""
        self._go_home()

    def go_to_start(self) -> None:
        if self._call.has_run and self._after is None:
            self._after = self._snapshot(self._before.memory.saved)
        if self._call.has_run or not self._is_at_home:
            self._is_at_home = False
            self._before.restore()

    def _go_home(self) -> Any:
        if not self._is_at_home:
            try:
                (self._after or self._before).restore()
            except Exception:
                self._call.has_leaked = True
                raise
            self._is_at_home = True
        return self._call.result

    def _snapshot(self, more: list[torch.Tensor]) -> Snapshot:
        call = self._call
        roots = [call.watch, call.reference, call.args, call.kwargs]
        given = [*self._given, *more, *tree.tensors(call.result)]
        return Snapshot(roots, call.reach, given, on_host=self._on_host)

    def _open(self, plan: core.RunPlan) -> OpenRun:
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        anchors = Store(Path(), is_of_one_process=True)  # It keeps none.
        run = OpenRun(self._config, core.without_probes(plan), device, "eager", Path(), anchors)
        run.facts.rank = internals.own_rank()
        run.steps.skip_to_first()
        return run

    def _trace(
        self,
        plan: core.RunPlan,
        step: Callable[[], Any],
        around: Callable[[OpenRun], AbstractContextManager[None]] = lambda _: nullcontext(),
    ) -> core.Trace:
        run = self._open(plan)
        try:
            run.watch(self._call.watch)
            run.begin_step()
            with around(run):
                result = step()
            run.observe_result(result, "result")
            run.end_step()
        except Exception as error:
            if plan.jitter is None or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                raise
            run.facts.failure = describe_failure(error, run.steps.current, None)
        finally:
            trace = run.close()
            if torch.cuda.is_initialized():
                core.free_retired()
        return trace


def address_of(tensor: torch.Tensor) -> int:
    local = internals.local_part(tensor)
    return local.data_ptr() if internals.has_values(local) else 0


def _sparing_older_graphs() -> AbstractContextManager[None]:
    first = internals.next_node_number()

    def check(roots: list[torch.Tensor]) -> None:
        nodes = () if internals.is_in_backward() else internals.nodes_behind(roots)
        if any(internals.number_of(node) < first for node in nodes):
            raise ConfigError("its backward would use up an autograd graph from before the call")

    return internals.before_backwards(check)


def _draws() -> list[bytes]:
    return list(map(state_of, default_generators()))
