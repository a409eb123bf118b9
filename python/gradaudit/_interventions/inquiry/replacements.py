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


@contextmanager
def noting_replacements(run: OpenRun) -> Iterator[None]:
    lines: Any = WeakIdKeyDictionary()  # Of the modules that have new parameters.

    def note(owner: Module, name: str, new: Any) -> None:
        old = internals.registered_as(owner, name)
        if old is not None and new is not None and new is not old:
            lines[new if isinstance(new, Module) else owner] = source.calling_line()

    class Naming(StepListener):
        def start_recorded(self) -> None:
            of_each = {id(p): line for module, line in lines.items() for p in module.parameters()}
            named = ((name, of_each.get(id(leaf))) for name, leaf in run.watcher.parameters())
            run.answers.replacements = {name: line for name, line in named if line}

    run.step_listeners.append(Naming())
    with (
        register_module_module_registration_hook(note),
        register_module_parameter_registration_hook(note),
    ):
        yield
