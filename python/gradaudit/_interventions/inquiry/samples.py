"""Keeps the arguments of one call of each custom function, for each form that they have."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradaudit._derivatives.calls import line_of, of_call, tried
from gradaudit._derivatives.function import Function, copy_of, is_expanded, is_plain
from gradaudit._derivatives.point import Layouts
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import functions, internals, source, tree
from gradaudit._torch.functions import Arguments, Custom, FunctionListener
from gradaudit._torch.settings import syncs_allowed

_MOST_FORMS = 8  # Of one function.
_MOST_BYTES = 8 << 30
_OF_MARKS = (torch.bool, torch.int32, torch.int64)
_OF_CPP = "torch::autograd::CppNode<"


@dataclass(eq=False)
class _Sample:
    made: core.TriedFunction
    function: Function | None
    modules: dict[str, None] = field(default_factory=dict)
    layouts: Layouts | None = None
    has_backward: bool = False  # What never got a gradient cannot have harmed the loop.


class Samples(FunctionListener):
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._samples: dict[Any, _Sample] = {}
        self._forms: Counter[Any] = Counter()
        self._bytes = 0
        self._of_nodes: WeakKeyDictionary[Any, tuple[_Sample, list[bool]]] = WeakKeyDictionary()
        self._seen_nodes: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator["Samples"]:
        with (
            functions.around_library_ops(self._call_op),
            internals.before_backwards(self._look_for_unseen),
        ):
            yield self

    def try_all(self) -> list[core.TriedFunction]:
        found = []
        for key in list(self._samples):
            sample = self._samples.pop(key)
            sample.made.modules = list(filter(None, sample.modules))
            if sample.made.is_compiled and internals.has_other_ranks():
                sample.function, sample.made.trouble = None, "it may talk to other ranks"
            if sample.has_backward and sample.function:
                found.append(tried(sample.made, sample.function, sample.layouts))
            elif sample.has_backward:
                found.append(sample.made)
        return found

    def forward_begins(
        self, custom: Custom, ctx: Any, args: Arguments, kwargs: dict[str, Any]
    ) -> Arguments:
        if not custom.is_torchs_own and (sample := self._sample_of(custom, args, kwargs)):
            self._of_nodes[ctx] = sample, []
            sample.has_backward |= custom.is_compiled  # Its backward is not seen.
        return args

    def forward_ended(self, custom: Custom, ctx: Any, result: Any) -> None:
        if ctx in self._of_nodes:
            results = result if isinstance(result, tuple) else (result,)
            without = ctx.non_differentiable or ()
            self._of_nodes[ctx][1][:] = [
                isinstance(one, torch.Tensor)
                and one.is_floating_point()
                and not any(one is other for other in without)
                for one in results
            ]

    def backward_begins(self, custom: Custom, ctx: Any, gradients: Arguments) -> Arguments:
        if ctx in self._of_nodes and not custom.is_compiled:
            sample, has_gradient = self._of_nodes[ctx]
            sample.has_backward = True
            given = [
                grad for grad, is_wanted in zip(gradients, has_gradient, strict=False) if is_wanted
            ]
            layouts = [
                grad.stride()
                if grad is not None and is_plain(grad) and not is_expanded(grad)
                else None
                for grad in given
            ]
            has_other = sample.layouts is not None and sample.layouts != layouts
            is_spread = any(
                grad is not None and is_plain(grad) and is_expanded(grad) for grad in given
            )
            sample.made.must_take_any_strides |= has_other or is_spread
            sample.layouts = sample.layouts or layouts
        return gradients

    def _call_op(
        self, custom: Custom, args: Arguments, kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        """One whose backward is Python's is seen as a function."""
        sample = self._sample_of(custom, args, kwargs)
        result = call()
        nodes = [one.grad_fn for one in tree.tensors(result) if one.grad_fn is not None]
        if sample and any(map(functions.is_of_python, nodes)):
            sample.function = None
        elif sample:
            self._seen_nodes.update(node.name() for node in nodes)
            sample.has_backward |= bool(nodes)
        return result

    def _sample_of(self, custom: Custom, args: Arguments, kwargs: dict[str, Any]) -> _Sample | None:
        run = self._run
        tensors = tree.tensors((args, kwargs))
        is_early = run.steps.current is not None and not run.steps.is_compared
        if is_early or run.graphs.capturing or not any(t.requires_grad for t in tensors):
            return None
        leaves = tree.leaves((args, kwargs))
        marks = [] if custom.is_compiled else _marks_in(leaves)
        key: Any = custom.apply, *map(_form_of, leaves), *marks
        if key not in self._samples:
            size = sum(t.numel() * t.element_size() for t in tensors if is_plain(t))
            if self._forms[custom.apply] < _MOST_FORMS and self._bytes + size <= _MOST_BYTES:
                self._forms[custom.apply] += 1
                self._bytes += size
                with internals.unobserved(), torch.no_grad():
                    function = of_call(custom.apply, args, kwargs, _kept)
                function.is_compiled = custom.is_compiled
                self._samples[key] = _Sample(self._describe(custom), function)
            else:
                key = custom.apply
                self._add_untried(
                    key, self._describe(custom), "it had more forms than there was room to try"
                )
        self._samples[key].modules[run.sites.caller] = None
        return self._samples[key]

    def _add_untried(self, key: Any, made: core.TriedFunction, trouble: str) -> None:
        made.trouble = trouble
        self._samples.setdefault(key, _Sample(made, None))

    def _describe(self, custom: Custom) -> core.TriedFunction:
        made = core.TriedFunction()
        made.name, made.step = source.encodable(custom.name), self._run.steps.upcoming()
        made.is_compiled = custom.is_compiled
        made.source = None if custom.is_compiled else line_of(custom.code)
        made.source = made.source or source.calling_line()
        if custom.is_compiled:
            number = 1 + sum(sample.made.is_compiled for sample in self._samples.values())
            made.name = f"compiled graph {number}"
        return made

    def _look_for_unseen(self, roots: list[torch.Tensor]) -> None:
        """A function in C++ that is no op cannot be called again."""
        if not self._run.steps.is_compared or self._run.steps.current != self._run.first_step:
            return
        for node in internals.nodes_behind(roots):
            name = node.name()
            if (
                name.startswith(_OF_CPP)
                and name not in self._seen_nodes
                and "gradaudit" not in name
            ):
                made = core.TriedFunction()
                made.name = name.removeprefix(_OF_CPP).removesuffix(">")
                self._add_untried(name, made, "it is called in C++, and is no op")
                self._samples[name].has_backward = True


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return copy_of(tensor.detach()) if is_plain(tensor) else tensor


def _marks_in(leaves: list[Any]) -> list[bool]:
    """Whether masks and labels mark any place, as padding does in only some batches."""
    numbers = {leaf for leaf in leaves if type(leaf) is int}
    marks = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and leaf.dtype in _OF_MARKS and is_plain(leaf):
            with internals.unobserved(), syncs_allowed():
                if leaf.dtype == torch.bool:
                    marks += [bool(leaf.any()), bool(leaf.all())]
                else:
                    is_named = torch.isin(leaf, torch.tensor([*numbers], device=leaf.device))
                    marks.append(bool((is_named | (leaf < 0)).any()))
    return marks


def _form_of(value: Any) -> Any:
    """Real numbers are left out, since a schedule may change them in every step."""
    if isinstance(value, torch.Tensor):
        layout = (value.shape, value.stride()) if is_plain(value) else type(value)
        return layout, value.dtype, value.device, value.requires_grad
    if isinstance(value, float):
        return float, value in (0, 1)
    return value if isinstance(value, (int, str, torch.dtype, type(None))) else type(value)
