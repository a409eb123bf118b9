"""Follows a script, to have its parts watched as they are first used, and to mark its steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from gradaudit._errors import StopLoop
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.scripts.capturing import capture_model
from gradaudit._runners.scripts.iterations import Iterations
from gradaudit._runners.scripts.models import Models
from gradaudit._runners.scripts.own_updates import OwnUpdates
from gradaudit._runners.scripts.stopping import Stopper
from gradaudit._runners.scripts.watched import Watched
from gradaudit._torch import compiler, internals
from gradaudit._torch.graphs import GraphListener
from gradaudit._torch.patching import patched
from gradaudit._torch.updates import UpdateListener, parameters_of


class Observer(GraphListener, UpdateListener):
    """Step 0 begins with the first use of a module, and each later one as the last ends."""

    def __init__(self, run: OpenRun, stopper: Stopper) -> None:
        self._run = run
        self._stopper = stopper
        self._iterations = Iterations()
        self._models = Models(self._module_used)
        self._process = os.getpid()  # Data workers inherit our hooks.
        self._has_begun = False
        self._is_warming_up = False
        self._watched = Watched(run)
        self._patches = ExitStack()
        self._turns = 0
        self._is_ending = False
        self._copies_updated: set[int] = set()  # In this step. It ends when a model is next used.
        self._own_updates = OwnUpdates(self._watched.models)

    @contextmanager
    def watching(self) -> Iterator["Observer"]:
        self._run.graphs.listeners.insert(0, self)
        self._run.updates.listeners.append(self)  # Last, since it may end the run.
        with self._patches as stack:
            stack.enter_context(self._models.watching())
            graphing = self._discounting_warm_up(torch.cuda.make_graphed_callables)
            for home in (torch.cuda, torch.cuda.graphs):
                stack.enter_context(patched(home, "make_graphed_callables", graphing))
            stack.enter_context(self._iterations.watching())
            stack.enter_context(patched(GradScaler, "step", self._counting_skips(GradScaler.step)))
            stack.enter_context(compiler.on_graph_runs(lambda *_: self._look_for_own_update()))
            yield self

    def finish(self) -> None:
        """At the script's end, which may come before an iteration's."""
        self._look_for_own_update()
        if self._iterations.has_updated:
            self._next_step()

    def _expect_own_update(self) -> None:
        """An update by hand follows a backward, so only the call after that needs a trigger."""
        if not (self._iterations.has_optimizer or self._run.graphs.capturing):
            self._models.trigger_again(self._watched.models)

    def _counting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @internals.never_compiled
        def skip(optimizer: Optimizer) -> None:
            self.update_begins(optimizer, is_nested=False)
            self.update_ended(optimizer, is_nested=False)

        @wraps(step)
        def stepping(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            turns = self._turns
            result = step(scaler, optimizer, *args, **kwargs)
            if turns == self._turns and isinstance(optimizer, Optimizer):
                skip(optimizer)
            return result

        uncompiled: Callable[..., Any] = torch.compiler.disable(stepping, recursive=False)
        return uncompiled

    @internals.never_compiled
    def _look_for_own_update(self) -> None:
        """Where no optimizer holds a model's weights, a step ends when it is next used after they
        have changed."""
        is_quiet = self._run.graphs.capturing or os.getpid() != self._process
        if is_quiet or not self._has_begun or internals.is_in_backward():
            return
        is_by_hand = not self._iterations.has_optimizer
        if self._copies_updated or (is_by_hand and self._own_updates.have_happened()):
            self._next_step()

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
        if self._copies_updated:
            self._next_step()
        self._adopt(lambda _root: True, None)

    def replaying(self, number: int) -> None:
        if self._watched.models:
            self._begin()
        self._look_for_own_update()

    def replayed(self, number: int) -> None:
        if self._run.update_notes.has_update(number):
            self._next_step()

    def _module_used(self, module: Module | None) -> None:
        if module is None:
            self._adopt(lambda _root: True, None, is_compiling=True)
        else:
            self._look_for_own_update()
            self._adopt(lambda root: any(part is module for part in root.modules()), module)

    def _adopt(
        self, is_used: Callable[[Module], bool], called: Module | None, is_compiling: bool = False
    ) -> None:
        """At first all roots are taken, since compiled code does not say which it uses, and names
        must be the same with and without it."""
        if os.getpid() != self._process:
            return
        roots = self._models.take_roots(
            is_used if self._has_begun else lambda _root: True,
            may_be_garbage=called is None or not self._has_begun,
        )
        for root in sorted(roots, key=lambda r: not any(p.requires_grad for p in r.parameters())):
            model = internals.unwrapped(root)
            if self._watched.has(model):
                continue
            self._watched.add_model(model, self._models.origin_of(model))
            if not is_compiling:
                capture_model(self._run, root, with_children=called is not root)
        if self._watched.models:
            self._begin()
        if roots:
            self._look_for_own_update()

    def _begin(self) -> None:
        if not (self._has_begun or self._is_warming_up):
            self._has_begun = True
            if not self._iterations.has_optimizer:
                self._patches.enter_context(internals.after_backwards(self._expect_own_update))
            self._run.begin_step()

    def update_begins(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        if is_nested or os.getpid() != self._process:
            return
        owned = set(map(id, parameters_of(optimizer)))
        if not owned.isdisjoint(self._copies_updated):
            self._next_step()
        if self._watched.has(optimizer):
            return
        self._adopt(lambda root: not owned.isdisjoint(map(id, root.parameters())), None)
        self._watched.add_optimizer(optimizer)
        self._begin()

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self._turns += 1
        if is_nested or self._run.graphs.capturing or os.getpid() != self._process:
            return
        if self._is_ending or not self._iterations.ends_with(optimizer):
            return
        if internals.is_in_backward():
            self._is_ending = True
            internals.after_backward(self._next_step)
        elif self._watched.updates_copies():  # More may follow, and then go into the model.
            self._copies_updated.update(map(id, parameters_of(optimizer)))
            self._models.trigger_again(self._watched.models)
        else:
            self._next_step()

    def _next_step(self) -> None:
        if self._stopper.has_stopped:
            raise self._stopper.stop()
        self._is_ending = False
        self._copies_updated.clear()
        self._iterations.begin()
        # A model that is never called may still be updated, as an average of the weights is.
        self._adopt(self._models.outlive_a_step(), None)
        if self._run.steps.current == 0 and (parameters := self._run.watcher.parameters()):
            self._run.facts.device = str(parameters[0][1].device)  # A script picks its own.
        try:
            self._run.end_step()
            self._run.begin_step()
        except StopLoop:
            raise self._stopper.stop() from None
