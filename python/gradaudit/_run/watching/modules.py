"""Probes a module's inputs and outputs.

Forward hooks would not do: `make_graphed_callables` refuses modules that have any, and they turn
off the fast path of `nn.TransformerEncoderLayer`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch

from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import internals, tree
from gradaudit._torch.patching import patched

# A `forward` that the instance had of its own. It stays on the module so that deepcopy rebinds it.
_OWN_FORWARD = "_gradaudit_own_forward"

_wrappers: WeakSet[Callable[..., Any]] = WeakSet()


def wrap_forward(module: torch.nn.Module, name: str, sites: Sites) -> Callable[[], None]:
    """Returns the function that takes the wrapper off."""
    attributes = vars(module)
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        attributes["forward"] = getattr(module, "forward", None)  # Its class only looks it up.
        declared = torch.nn.Module.forward
    else:
        declared = type(module).forward
    own = attributes.get("forward")
    if own is None and declared is torch.nn.Module.forward:
        return lambda: None

    notes_calls = sites.layers is not None
    has_probes = sites.probes_modules
    # Writing to a view would take its probe away.
    branches = sites.has_input_grads and not getattr(module, "inplace", False)

    # A bound method keeps the signature. If it is bound to a copy, it does nothing for that.
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        probing = has_probes and self is module and sites.probing
        if probing and len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
            sites.observe(args[0], name, Kind.INPUT)  # The usual call is kept short, for Dynamo.
            args = (sites.branch(args[0], name),) if branches else args
        elif probing:
            sites.observe_all(args[0] if len(args) == 1 and not kwargs else args, name, Kind.INPUT)
            sites.observe_all(kwargs, name, Kind.INPUT)
            args, kwargs = _branched(args, kwargs, name, sites) if branches else (args, kwargs)
        if probing and notes_calls:
            sites.note_call(name)
        if own is None:
            output = type(self).forward(self, *args, **kwargs)
        else:
            output = getattr(self, _OWN_FORWARD, own)(*args, **kwargs)
        if probing and notes_calls:
            sites.note_call(name)
        if probing and isinstance(output, torch.Tensor):
            sites.observe_with_grad(output, name)
        elif probing:
            for site, tensor in tree.named_tensors(output, name):
                sites.observe_with_grad(tensor, site)
        return output

    def followed(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self is not module:
            return forward(self, *args, **kwargs)
        with sites.calling(name):
            return forward(self, *args, **kwargs)

    outermost = followed if sites.follows_calls else forward
    functools.update_wrapper(outermost, declared)
    outermost.__name__ = "forward"
    for function in (forward, followed):  # Dynamo keeps a cache for each code object.
        function.__code__ = function.__code__.replace()
    _wrappers.add(outermost)
    wrapper = attributes["forward"] = MethodType(outermost, module)
    if own is not None:
        attributes[_OWN_FORWARD] = own

    def unwrap() -> None:
        attributes.pop(_OWN_FORWARD, None)
        # If the user has wrapped it in turn, it stays there and does nothing.
        if attributes.get("forward") is wrapper:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own

    return unwrap


def _branched(
    args: tuple[Any, ...], kwargs: dict[str, Any], name: str, sites: Sites
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor that is given twice stays one tensor, as attention layers ask."""
    views: list[tuple[torch.Tensor, torch.Tensor]] = []

    def branch(value: Any, key: int | str) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, view in views:
            if tensor is value:
                return view
        views.append((value, sites.branch(value, f"{name}[{key}]")))
        return views[-1][1]

    return (
        tuple(branch(value, position) for position, value in enumerate(args)),
        {key: branch(value, key) for key, value in kwargs.items()},
    )


@contextmanager
def hiding_wrappers() -> Iterator[None]:
    """Copies, pickles, replicas and TorchScript get a module as it was."""

    def reduce(module: torch.nn.Module, protocol: int) -> Any:
        parts: Any = super(torch.nn.Module, module).__reduce_ex__(protocol)
        if isinstance(parts, tuple) and len(parts) > 2 and type(parts[2]) is dict:
            return *parts[:2], _strip(dict(parts[2])), *parts[3:]
        return parts

    def strip(replica: torch.nn.Module) -> None:
        _strip(vars(replica))

    with (
        patched(torch.nn.Module, "__reduce_ex__", reduce),
        internals.on_replicas(strip),
        internals.around_scripting(_stripped),
    ):
        yield


@contextmanager
def _stripped(root: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for attributes in map(vars, root.modules()):
            ours = {key: attributes[key] for key in ("forward", _OWN_FORWARD) if key in attributes}
            stack.callback(attributes.update, ours)
            _strip(attributes)
        yield


def _strip(attributes: dict[str, Any]) -> dict[str, Any]:
    if getattr(attributes.get("forward"), "__func__", None) in _wrappers:
        del attributes["forward"]
        if _OWN_FORWARD in attributes:
            attributes["forward"] = attributes.pop(_OWN_FORWARD)
    return attributes
