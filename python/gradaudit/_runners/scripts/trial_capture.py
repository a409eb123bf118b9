"""Captures the model of a script that has no graphs, and lists all that stands in the way."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from gradaudit._backends import host_syncs
from gradaudit._backends.buffers import FIXED_ARGUMENTS, arguments_of, form_of
from gradaudit._backends.graphed import GraphBackend
from gradaudit._backends.passes import Passes
from gradaudit._errors import NotCapturableError
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import internals, source
from gradaudit._torch.ops import Call, HandingMode


class TrialCapture:
    """Takes a module's calls. After any refusal they are all eager, so that the others show too."""

    def __init__(self, run: OpenRun, backend: GraphBackend, module: Module) -> None:
        self._run = run
        self._backend = backend
        self._module = module
        self._call = internals.plain_call(module)
        self._calls = 0
        self._forms: dict[str, str] = {}  # Of the arguments.
        self._passes: list[Passes] = []  # Several if it is called again before a backward.
        self._refused: set[object] = set()

    @internals.never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        is_nested = backend.inside_call or backend.graphs.capturing or internals.is_in_backward()
        if is_nested or not torch.is_grad_enabled():
            return self._call(*args, **kwargs)
        backend.inside_call = True
        try:
            return self._train(args, kwargs)
        finally:
            backend.inside_call = False

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend, call = self._backend, partial(self._call, *args, **kwargs)
        self._run.has_captured = True
        self._calls += 1
        if (device := next(self._module.parameters()).device).type != backend.device.type:
            raise NotCapturableError(
                f"the script's model is on {device}, and the audit's device is {backend.device}",
                f"audit with device: {device.type}",
                is_of_emulation=True,
            )
        if self._calls < backend.config.warmup:  # What only a first call does is no obstacle.
            return backend.warm_up(call)
        self._compare_forms(
            {name: form_of(one) for name, one in arguments_of(args, kwargs).items()}
        )
        if self._calls == backend.config.warmup or self._refused:
            return backend.warm_up(lambda: self._surveyed(call))
        if all(passes.waiting for passes in self._passes):
            self._passes.append(Passes(backend, self._call))
        return next(passes for passes in self._passes if not passes.waiting)(*args, **kwargs)

    def _compare_forms(self, forms: dict[str, str]) -> None:
        first = self._forms = self._forms or forms
        for name in sorted(first.keys() | forms.keys()):
            before, now = (side.get(name, form_of(None)) for side in (first, forms))
            if before != now:
                message = f"{name} of {type(self._module).__name__} was {before}, and is {now} now"
                self._refuse(NotCapturableError(message, FIXED_ARGUMENTS), name)

    def _surveyed(self, call: Callable[[], Any]) -> Any:
        def check(op: Call) -> Any:
            syncs.check(op.op, op.args, op.kwargs)
            return op.run()

        with (
            host_syncs.refusing(self._backend.device, self._refuse) as syncs,
            HandingMode(check).without_compiler(),
        ):
            return call()

    def _refuse(self, error: NotCapturableError, argument: str = "") -> None:
        """Once for each line, and for each argument there."""
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        if not argument:  # A library's model has many lines under one of the script's.
            stack = stack[: max(i for i, (file, _) in enumerate(stack) if file == __file__)]
        where = source.user_line(stack)
        key = (where.file, where.line) if where else str(error), argument
        if key in self._refused:
            return
        self._refused.add(key)
        refusal = core.Failure(
            step=self._run.steps.current,
            message=source.encodable(str(error)),
            fix=error.fix,
            source=where,
            traceback="",
            is_of_emulation=False,
        )
        self._run.facts.refusals = [*self._run.facts.refusals, refusal]
