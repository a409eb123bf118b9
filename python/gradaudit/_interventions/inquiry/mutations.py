"""Follows each tensor from where it is saved or passed to where it is used.

A run either notes which have changed, or gives some a copy, which shows whether that mattered.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from gradaudit._derivatives.calls import line_of
from gradaudit._derivatives.function import copy_of, is_plain
from gradaudit._interventions.inquiry.writer import WriterSearch
from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._torch import functions, internals, saving, source, tree
from gradaudit._torch.functions import Arguments, Custom, FunctionListener
from gradaudit._torch.settings import wait_for_gpus

Mutated = core.Mutated
Use = Callable[[torch.Tensor], torch.Tensor]

_CTX_DEPTH = 2  # Of containers in an attribute.


class _Label(NamedTuple):
    what: Mutated
    key: str
    site: str
    custom: Custom | None
    line: core.Source | None  # Of a checkpoint.


class Mutations(FunctionListener, StepListener):
    def __init__(self, run: OpenRun, inquiry: core.Inquiry) -> None:
        self._run = run
        self._protected = inquiry.protect
        self._witness = shim.Witness(wait_for_gpus) if inquiry.notes_mutations else None
        self._used: list[_Label] = []  # Since the witness was last asked.
        self._search = WriterSearch(run.answers) if inquiry.seeks_writer else None
        self._counts: Counter[str] = Counter()
        self._saver: tuple[Custom, int] | None = None  # With how many tensors it has yet to save.
        # For each context: the tensors that its running half was given, the attributes that it
        # keeps, and the module that called it.
        self._given: WeakKeyDictionary[Any, list[tuple[torch.Tensor, int, Use]]] = (
            WeakKeyDictionary()
        )
        self._kept: WeakKeyDictionary[Any, list[tuple[str, list[Use]]]] = WeakKeyDictionary()
        self._callers: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator["Mutations"]:
        self._run.step_listeners.append(self)
        with ExitStack() as stack:
            if self._witness or any(
                key.startswith(f"{Mutated.SAVED.value} ") for key in self._protected
            ):
                stack.enter_context(saving.on_saves(self._on_save))
            stack.enter_context(saving.on_checkpoints(self._checkpoint_begins))
            if self._search:
                stack.callback(self._search.close)
            yield self

    def step_begins(self, step: int) -> None:
        self._counts.clear()

    def step_ends(self) -> None:
        step = self._run.steps.upcoming()
        found = self._witness.take_changed() if self._witness else []
        changed = [(self._used[number], error) for number, error in found]
        self._used.clear()
        # The first that matters takes the blame, and these name the writer.
        changed.sort(key=lambda one: one[0].what not in (Mutated.INPUT, Mutated.GRADIENT))
        for label, error in changed:
            what, key, site, custom, line = label
            name = source.encodable(custom.name) if custom else ""
            line = line or (line_of(custom.code) if custom else None)
            self._run.answers.add_mutation(what, key, step, site, name, line, error)

    def forward_begins(
        self, custom: Custom, ctx: Any, args: Arguments, kwargs: dict[str, Any]
    ) -> Arguments:
        self._callers[ctx] = self._run.sites.caller
        # A function may write to buffers and weights on purpose.
        return self._lend(Mutated.INPUT, custom, ctx, args, lambda tensor: not tensor.is_leaf)

    def forward_ended(self, custom: Custom, ctx: Any, result: Any) -> None:
        self._take_back(ctx)
        if custom.is_compiled or ctx not in self._callers:
            return
        self._saver = custom, sum(tensor is not None for tensor in ctx.to_save or ())
        # That is its name in the reentrant checkpoints of torch, Megatron and DeepSpeed.
        if callable(vars(ctx).get("run_function")):
            ctx.run_function = self._rerunning(ctx.run_function, result)
        elif not custom.is_torchs_own:
            follow = partial(self._follow, Mutated.KEPT, custom=custom)
            self._kept[ctx] = [
                (name, list(map(follow, tensors)))
                for name, value in vars(ctx).items()
                if (tensors := tree.tensors(value, _CTX_DEPTH))
            ]

    def backward_begins(self, custom: Custom, ctx: Any, gradients: Arguments) -> Arguments:
        if self._search:
            self._search.join(custom)
        for name, uses in self._kept.get(ctx, ()):
            if len(tree.tensors(vars(ctx).get(name), _CTX_DEPTH)) == len(uses):
                vars(ctx)[name] = _used(vars(ctx)[name], uses)
        return self._lend(Mutated.GRADIENT, custom, ctx, gradients, lambda _: True)

    def backward_ended(self, custom: Custom, ctx: Any) -> None:
        self._take_back(ctx)

    def _label(
        self, what: Mutated, site: str, custom: Custom | None, line: core.Source | None = None
    ) -> _Label | None:
        """Nothing where tensors are not followed."""
        if not self._run.steps.is_compared or self._run.graphs.capturing:
            return None
        place = f"{what.value} {site}"
        self._counts[place] += 1
        return _Label(what, f"{place} {self._counts[place]}", site, custom, line)

    def _follow(
        self,
        what: Mutated,
        tensor: torch.Tensor,
        custom: Custom | None = None,
        line: core.Source | None = None,
    ) -> Use:
        """Returns what must be called when the tensor is used, which gives the tensor to use."""
        label = self._label(what, self._run.sites.caller, custom, line)
        if label and label.key in self._protected and is_plain(tensor):
            return self._protecting(tensor, custom)
        return self._seen(tensor, label)

    def _protecting(self, tensor: torch.Tensor, custom: Custom | None) -> Use:
        """Each backward gets a copy of its own, since it may write to what it has saved."""
        first = _copy(tensor)
        copies: dict[int, torch.Tensor] = {}
        if self._search:
            self._search.watch(tensor, custom)

        def use(_: torch.Tensor) -> torch.Tensor:
            if (number := internals.backward_number()) not in copies:
                copies.clear()
                copies[number] = _copy(first)
                if self._search:
                    self._search.watch(copies[number], custom)
            return copies[number]

        return use

    def _seen(self, tensor: torch.Tensor, label: _Label | None) -> Use:
        witness = self._witness
        first = witness.see(tensor) if witness and label else None

        def use(later: torch.Tensor) -> torch.Tensor:
            if witness and label and first and not self._run.graphs.capturing:
                self._used.append(label)
                witness.see_again(first, later, len(self._used) - 1)
            return later

        return use

    def _on_save(self, tensor: torch.Tensor) -> Use:
        custom, count = self._saver or (None, 0)
        self._saver = (custom, count - 1) if custom and count > 1 else None
        return self._follow(Mutated.SAVED, tensor, custom if count else None)

    def _lend(
        self,
        what: Mutated,
        custom: Custom,
        ctx: Any,
        values: Arguments,
        is_wanted: Callable[[torch.Tensor], bool],
    ) -> Arguments:
        if custom.is_compiled or custom.is_torchs_own:
            return values
        given = self._given[ctx] = []
        site = self._callers.get(ctx, "")

        def lend(value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) and is_plain(value) and is_wanted(value)):
                return value
            label = self._label(what, site, custom)
            if label and label.key in self._protected:
                copy = _copy(value).requires_grad_(value.requires_grad)
                if self._search:
                    self._search.watch(copy, custom)
                return copy
            given.append((value, internals.version_of(value), self._seen(value, label)))
            return value

        return tuple(map(lend, values))

    def _take_back(self, ctx: Any) -> None:
        for tensor, version, use in self._given.pop(ctx, ()):
            # Autograd guards an input whose change it knows of, but no incoming gradient.
            is_known = internals.version_of(tensor) != version and not internals.is_in_backward()
            if not (is_known or functions.is_marked_dirty(ctx, tensor)):
                use(tensor)

    def _checkpoint_begins(self) -> tuple[saving.OnSave, Callable[[], Any]]:
        line = source.calling_line()
        on_save = partial(self._follow, Mutated.RECOMPUTED, line=line)
        return on_save, partial(self._recomputing, line)

    def _rerunning(self, function: Callable[..., Any], result: Any) -> Callable[..., Any]:
        line, site = source.calling_line(), self._run.sites.caller
        uses = [
            self._seen(t, self._label(Mutated.RESULT, site, None, line))
            for t in tree.tensors(result)
        ]

        def rerun(*args: Any, **kwargs: Any) -> Any:
            with self._recomputing(line):
                again = function(*args, **kwargs)
            if len(tensors := tree.tensors(again)) == len(uses):
                for use, tensor in zip(uses, tensors, strict=True):
                    use(tensor)
            return again

        return rerun

    @contextmanager
    def _recomputing(self, line: core.Source | None) -> Iterator[None]:
        """Checkpointing ends a recompute early, with an exception."""
        buffers = (
            self._run.watcher.members.tensors(internals.lasting_buffers) if self._witness else []
        )
        is_due = self._run.steps.is_compared and not self._run.graphs.capturing
        uses = {
            name: self._seen(buffer, _Label(Mutated.BUFFER, name, name, None, line))
            for name, buffer in buffers
            if is_due
        }
        try:
            yield
        finally:
            for name, buffer in (
                self._run.watcher.members.tensors(internals.lasting_buffers) if uses else ()
            ):
                uses.get(name, lambda unknown: unknown)(buffer)


def _used(value: Any, uses: list[Use]) -> Any:
    remaining = iter(uses)
    return tree.map_tensors(value, lambda tensor: next(remaining)(tensor), _CTX_DEPTH)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with internals.unobserved(), torch.no_grad():
        return copy_of(tensor.detach())
