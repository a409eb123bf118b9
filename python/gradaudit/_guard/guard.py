"""`gradaudit.guard`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from gradaudit._audit.subject import name_of_function
from gradaudit._errors import ConfigError, RemoteError
from gradaudit._guard.history import History
from gradaudit._guard.policy import Folder, OnFailure, Policy, warn
from gradaudit._native import core
from gradaudit._report.report import Report
from gradaudit._run.snapshot.objects import Reach
from gradaudit._runners.live import LiveCall, LiveRunner
from gradaudit._runners.ranks.exchange import Exchange, between_ranks
from gradaudit._runners.ranks.lockstep import audit_together
from gradaudit._runners.setup import read_config
from gradaudit._torch import internals, source

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_EARLY_CALLS = 8  # A graph is captured before them, or in one.
_SHORT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


def guard(
    fast_step: Callable[_Arguments, _Result],
    *,
    reference: Callable[_Arguments, object],
    watch: Any,
    every: int = 1000,
    on_failure: OnFailure = "warn",
    tensorboard: Folder | None = None,
    **settings: Any,
) -> "Guard[_Arguments, _Result]":
    """Returns `fast_step`, with a second opinion from `reference` at each multiple of `every`.

    Args:
        fast_step: replays a graph or runs compiled code.
        reference: does the same work eagerly, on the same objects.
        watch: what `Run.watch` takes, in a list, or in a dict that gives prefixes.
        every: how many calls lie between checks.
        on_failure: "warn", "raise", or a function of the `Report`.
        tensorboard: a folder for the events of every check.
        settings: `tolerance`, `probes`, `allow`, `detect` and `config`.

    Raises:
        ConfigError: for a bad setting.
    """
    for name, step in (("fast_step", fast_step), ("reference", reference)):
        if not callable(step):
            raise ConfigError(f"guard needs a function as {name}; got {type(step).__name__}")
    policy = Policy(every, on_failure, tensorboard, settings)
    return Guard(fast_step, reference, _named(watch), policy)


class Guard(Generic[_Arguments, _Result]):
    """Call it as you would the step. `reports` holds the latest checks', oldest first."""

    def __init__(
        self,
        fast: Callable[_Arguments, _Result],
        reference: Callable[..., object],
        watch: list[tuple[str, Any]],
        policy: Policy,
    ) -> None:
        self.reports = policy.reports
        self._fast = fast
        self._call_with = partial(LiveCall, fast, reference, watch)
        self._policy = policy
        self._config = policy.new_config()
        self._history = History()
        self._rounding = core.KnownRounding()
        self._calls = 0
        self._due = policy.every  # The next call to check,
        self._next = 0  # and the next that is more than passed on.
        self._on_host = False
        self.has_given_up = False

    def __call__(self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        number = self._calls
        self._calls = number + 1
        if number < self._next:
            return self._fast(*args, **kwargs)
        result: _Result = self._attend(number, self._call_with(args, kwargs))
        return result

    def check_next(self) -> None:
        """Checks the next call too."""
        self._due = self._next = self._calls

    def check_as(self, number: int, reach: Reach, *args: Any, **kwargs: Any) -> Any:
        """A checked call, for a trainer that counts its own steps."""
        self._due = number
        return self._attend(number, self._call_with(args, kwargs, reach))

    def _attend(self, number: int, call: LiveCall) -> Any:
        is_due = number >= self._due and not internals.is_really_capturing()
        if is_due:
            self._due = self._policy.multiple_after(number)
        self._next = number + 1 if number + 1 < _EARLY_CALLS else self._due
        if number < _EARLY_CALLS:
            with suppress(Exception):  # A report would only lack its cause.
                self._history.note(call)
        report, trouble = self._try_check(number, call) if is_due else (None, None)
        if call.error is not None:
            raise call.error
        result = call.result if call.has_run else call.run()
        if call.has_leaked:
            self._give_up(number, trouble)
        elif trouble:
            warn(f"call {number} could not be checked, and ran as usual: {trouble}")
        if report is not None:
            self._policy.deliver(report)
        return result

    def _give_up(self, number: int, trouble: str | None) -> None:
        """Among ranks, the others would wait for this one's checks."""
        text = f"the check of call {number} left something changed, and may have altered the run"
        if not internals.has_other_ranks():
            self._due = self._next = sys.maxsize
            self.has_given_up = True
            text += "; no more checks follow"
        warn(f"{text}: {trouble}" if trouble else text)

    def _try_check(self, number: int, call: LiveCall) -> tuple[Report | None, str | None]:
        read_config(None, {"steps": {"from": number}}, self._config)
        while True:
            try:
                return self._check(call), None
            except (Exception, KeyboardInterrupt) as error:
                trouble = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")
                has_remedy = isinstance(error, _SHORT_OF_MEMORY) and not self._on_host
            self._on_host |= has_remedy
            if call.has_run or not has_remedy or internals.has_other_ranks():
                return None, trouble

    def _check(self, call: LiveCall) -> Report:
        with ExitStack() as stack:
            if not internals.has_other_ranks():
                runner = self._runner_for(call, stack)
                return Report(self._audit(runner, call, runner.answer))
            exchange = stack.enter_context(between_ranks())
            runner = self._runner_of_all(call, stack, exchange)
            audit = partial(self._audit, runner, call)
            return audit_together(self._config, exchange, runner.answer, audit)

    def _runner_for(self, call: LiveCall, stack: ExitStack) -> LiveRunner:
        runner = LiveRunner(self._config, call, on_host=self._on_host)
        stack.callback(_to_the_end, runner.close)
        return runner

    def _runner_of_all(self, call: LiveCall, stack: ExitStack, exchange: Exchange) -> LiveRunner:
        """No rank begins the reference unless all can."""
        try:
            runner = self._runner_for(call, stack)
        except BaseException:
            exchange.gather(b"no")
            raise
        if any(answers := exchange.gather(b"")):
            raise RemoteError(f"rank {answers.index(b'no')} could not save its state")
        return runner

    def _audit(
        self, runner: LiveRunner, call: LiveCall, answer: Callable[[core.RunPlan], core.Trace]
    ) -> core.Report:
        def drifts() -> list[core.Drift]:
            runner.go_to_start()
            rerun = partial(runner.reference, core.RunPlan(core.Role.REFERENCE))
            is_alone = not internals.has_other_ranks()  # Or the others would have to run it too.
            return [
                core.Drift(
                    source.encodable(name),
                    repr(then),
                    repr(now),
                    isinstance(now, bool),
                    partial(rerun, rewound) if is_alone else None,
                )
                for name, then, now, rewound in self._history.drifts(call)
            ]

        def moved() -> set[str]:
            known = self._history.addresses
            present = runner.addresses() if known else {}
            return {name for name, address in present.items() if address not in known}

        def run(plan: core.RunPlan) -> core.Trace | None:
            return answer(plan) if runner.can_answer(plan) else None

        def note_leak() -> None:
            call.has_leaked = True

        result = core.audit_live(
            self._config, run, runner.draws_otherwise, drifts, moved, note_leak, self._rounding
        )
        names = name_of_function(call.fast), name_of_function(call.reference), torch.__version__
        result.set_subject(*map(source.encodable, names))
        return result


def _named(watch: Any) -> list[tuple[str, Any]]:
    if isinstance(watch, dict):
        named = [(str(key), thing) for key, thing in watch.items()]
    else:
        named = [("", thing) for thing in (watch if isinstance(watch, (list, tuple)) else [watch])]
    for _, thing in named:
        if not (
            isinstance(thing, (torch.Tensor, list, tuple, dict)) or hasattr(thing, "state_dict")
        ):
            raise ConfigError(
                "watch takes modules, optimizers, tensors and objects with a state_dict(); "
                f"got {type(thing).__name__}"
            )
    if not named:
        raise ConfigError("watch is empty; give it the model and the optimizer")
    return named


def _to_the_end(restore: Callable[[], None]) -> None:
    """Ctrl-C must not leave half of the state."""
    while True:
        with suppress(KeyboardInterrupt):
            return restore()
