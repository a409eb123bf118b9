"""Does for a script what a loop does through `run`: watches its parts, and marks its steps."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradaudit._backends.compile import CompileBackend
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.scripts.models import Models
from gradaudit._torch import internals
from gradaudit._torch.graphs import GraphListener
from gradaudit._torch.patching import patched
from gradaudit._torch.updates import UpdateListener, parameters_of


class Observer(GraphListener, UpdateListener):
    """Step 0 begins with the first use of a module, and each later one as the last ends."""

    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._models = Models(self._module_used)
        self._process = os.getpid()  # Data workers inherit our hooks.
        self._has_begun = False
        self._is_warming_up = False
        self._names: Counter[str] = Counter()
        self._roots: list[Module] = []
        self._optimizers: list[Optimizer] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._run.graphs.listeners.insert(0, self)
        self._run.updates.listeners.append(self)  # Last, since it may end the run.
        with ExitStack() as stack:
            stack.enter_context(self._models.watching())
            graphing = self._discounting_warm_up(torch.cuda.make_graphed_callables)
            for home in (torch.cuda, torch.cuda.graphs):
                stack.enter_context(patched(home, "make_graphed_callables", graphing))
            yield

    def _discounting_warm_up(self, make_graphs: Callable[..., Any]) -> Callable[..., Any]:
        """The reference makes no such calls, so neither they nor their draws may count."""

        @wraps(make_graphs)
        def quietly(*args: Any, **kwargs: Any) -> Any:
            self._is_warming_up = True
            try:
                with torch.random.fork_rng([torch.cuda.current_device()]):
                    return make_graphs(*args, **kwargs)
            finally:
                self._is_warming_up = False

        return quietly

    def before_capture(self) -> None:
        self._adopt(lambda _root: True, None)

    def replaying(self, number: int) -> None:
        if self._roots:
            self._begin()

    def replayed(self, number: int) -> None:
        if self._run.update_notes.has_update(number):
            self._next_step()

    def _module_used(self, module: Module | None) -> None:
        if module is None:
            self._adopt(lambda _root: True, None, is_compiling=True)
        else:
            self._adopt(lambda root: any(part is module for part in root.modules()), module)

    def _adopt(
        self, is_used: Callable[[Module], bool], called: Module | None, is_compiling: bool = False
    ) -> None:
        """At first all roots are taken, since compiled code does not say which it uses, and names
        must be the same with and without it."""
        if os.getpid() != self._process:
            return
        roots = self._models.take_roots(is_used if self._has_begun else lambda _root: True)
        for root in sorted(roots, key=lambda r: not any(p.requires_grad for p in r.parameters())):
            model = internals.unwrapped(root)
            if any(model is known for known in self._roots):
                continue
            self._run.watch([(self._name_for(model), model)])
            self._roots.append(model)
            if isinstance(self._run.backend, CompileBackend) and not is_compiling:
                self._compile(root, with_children=called is not root)
        if self._roots:
            self._begin()

    def _name_for(self, model: Module) -> str:
        if not self._roots:
            return ""
        name = type(model).__name__
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def _compile(self, root: Module, *, with_children: bool) -> None:
        """A root may never be called itself, as in Lightning."""
        parts = list(root.modules())
        if any(
            internals.call_override(part) or internals.uncompiled(part) is not part
            for part in parts
        ):
            return  # The script compiles it.
        for module in [root, *root.children()] if with_children else [root]:
            internals.override_call(
                module, self._run.backend.capture(_calling(module), type(module).__name__)
            )

    def _begin(self) -> None:
        if not (self._has_begun or self._is_warming_up):
            self._has_begun = True
            self._run.begin_step()

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        is_known = any(optimizer is known for known in self._optimizers)
        if is_known or is_nested or os.getpid() != self._process:
            return
        owned = set(map(id, parameters_of(optimizer)))
        self._adopt(lambda root: not owned.isdisjoint(map(id, root.parameters())), None)
        is_shared = any(id(p) in owned for other in self._optimizers for p in parameters_of(other))
        name = f"optimizer{len(self._optimizers)}" if is_shared else ""
        self._optimizers.append(optimizer)
        self._run.watch([(name, optimizer)], with_unnamed=True)
        self._begin()

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        if not (is_nested or self._run.graphs.capturing) and os.getpid() == self._process:
            self._next_step()

    def _next_step(self) -> None:
        # A model that is never called may still be updated, as an average of the weights is.
        self._adopt(self._models.outlive_a_step(), None)
        if self._run.steps.current == 0 and (parameters := self._run.watcher.parameters()):
            self._run.facts.device = str(parameters[0][1].device)  # A script picks its own.
        self._run.end_step()
        self._run.begin_step()


def _calling(module: Module) -> Callable[..., Any]:
    """Dynamo would not start at a forward that is torch's own, such as Sequential's."""
    plain = internals.plain_call(module)

    def call(*args: Any, **kwargs: Any) -> Any:
        return plain(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps a cache for each code object.
    return call
