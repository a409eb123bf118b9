"""Does for a script's model what `run.capture` does for a loop's."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from gradaudit._backends.compile import CompileBackend
from gradaudit._backends.graphed import GraphBackend
from gradaudit._run.open_run import OpenRun
from gradaudit._runners.scripts.trial_capture import TrialCapture
from gradaudit._torch import internals


def capture_model(run: OpenRun, root: Module, *, with_children: bool) -> None:
    """A root may never be called itself, as in Lightning. Then its children are."""
    backend = None if run.is_inquiring else run.backend
    if isinstance(backend, CompileBackend) and not _is_compiled(root):
        for module in _called(root, with_children=with_children):
            internals.override_call(
                module, backend.capture(_calling(module), type(module).__name__)
            )
    elif isinstance(backend, GraphBackend) and _wants_trial(backend):
        for module in _called(internals.unwrapped(root), with_children=with_children):
            trains = any(parameter.requires_grad for parameter in module.parameters())
            if trains and internals.call_override(module) is None:
                internals.override_call(module, TrialCapture(run, backend, module))


def _called(root: Module, *, with_children: bool) -> list[Module]:
    return [root, *root.children()] if with_children else [root]


def _is_compiled(root: Module) -> bool:
    return any(
        internals.call_override(part) or internals.uncompiled(part) is not part
        for part in root.modules()
    )


def _wants_trial(backend: GraphBackend) -> bool:
    """A script with a reference of its own is expected to capture by itself."""
    return backend.config.backend.text != "auto" and backend.config.reference is None


def _calling(module: Module) -> Callable[..., Any]:
    """Dynamo would not start at a forward that is torch's own, such as Sequential's."""
    plain = internals.plain_call(module)

    def call(*args: Any, **kwargs: Any) -> Any:
        return plain(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps a cache for each code object.
    return call
