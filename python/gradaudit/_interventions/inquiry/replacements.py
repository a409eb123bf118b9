"""Notes the lines at which a layer or a parameter takes the place of another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules.module import (
    Module,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._torch import internals, source


class Replacements(StepListener):
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._lines: Any = WeakIdKeyDictionary()  # Of the modules that have new parameters.

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._run.step_listeners.append(self)
        with (
            register_module_module_registration_hook(self._note),
            register_module_parameter_registration_hook(self._note),
        ):
            yield

    def start_recorded(self) -> None:
        of_each = {id(p): line for module, line in self._lines.items() for p in module.parameters()}
        named = ((name, of_each.get(id(leaf))) for name, leaf in self._run.watcher.parameters())
        self._run.answers.replacements = {name: line for name, line in named if line}

    def _note(self, owner: Module, name: str, new: Any) -> None:
        old = internals.registered_as(owner, name)
        if old is not None and new is not None and new is not old:
            self._lines[new if isinstance(new, Module) else owner] = source.calling_line()
