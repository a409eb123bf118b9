"""Finds a script's root modules, just before they are first used."""

import gc
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._torch import compiler, internals
from gradaudit._torch.patching import patched


class Models:
    """Each new module gets a one-time trigger on its calls. Unlike a global forward hook, that
    comes before `forward` is looked up, and is gone before Dynamo or a capture could meet it."""

    def __init__(self, on_use: Callable[[Module | None], None]) -> None:
        """`on_use` is told the module that is called, or None when compiling begins."""
        self._on_use = on_use
        self._new: WeakValueDictionary[int, Module] = WeakValueDictionary()  # In their order.
        self._left: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._again: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._origins: Any = WeakIdKeyDictionary()
        self._triggers: dict[int, Callable[..., Any]] = {}
        self._compiling = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        set_state = Module.__setstate__

        def noting_copy(module: Module, state: Any) -> None:
            set_state(module, state)
            self._note(module)

        def on_member(module: Module, _name: str, _member: Any) -> None:
            if not torch.compiler.is_dynamo_compiling():
                self._note(module)

        with ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(on_member))
            stack.enter_context(hooks.register_module_buffer_registration_hook(on_member))
            stack.enter_context(hooks.register_module_module_registration_hook(on_member))
            stack.enter_context(patched(Module, "__setstate__", noting_copy))
            stack.enter_context(compiler.on_compiles(self._compile_began, self._compile_ended))
            yield

    def take_roots(
        self, is_used: Callable[[Module], bool], *, may_be_garbage: bool
    ) -> list[Module]:
        """The new outermost modules that hold tensors and pass the test, oldest first."""
        if may_be_garbage and any(_has_tensors(root) and is_used(root) for root in self._roots()):
            gc.collect()  # What a script built and dropped must not decide the names.
        taken = []
        for root in self._roots():
            if is_used(root) and not _is_on_meta(root):
                for module in root.modules():
                    self._forget(module)
                taken += [root] if _has_tensors(root) else []
        return taken

    def origin_of(self, module: Module) -> object:
        """Equal for modules of one class that the same calls have made. None if it is unknown."""
        return self._origins.get(module)

    def trigger_again(self, roots: list[Module]) -> None:
        """`on_use` is told once more, of the next call of any of their modules."""
        for module in (module for root in roots for module in root.modules()):
            if self._set_trigger(module):
                self._again[id(module)] = module

    def outlive_a_step(self) -> Callable[[Module], bool]:
        """At the end of each step: a test for the new roots that the step before left too."""
        older, self._left = self._left, WeakValueDictionary(self._new)
        return lambda root: id(root) in older

    def _roots(self) -> list[Module]:
        modules = list(self._new.values())
        children = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in children]

    def _note(self, module: Module) -> None:
        if self._compiling or id(module) in self._new:
            return
        if internals.is_torchs_own(module) and type(module).__name__ != "OptimizedModule":
            return
        self._new[id(module)] = module
        calls = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        self._origins[module] = type(module), calls
        self._set_trigger(module)

    def _set_trigger(self, module: Module) -> bool:
        if internals.call_override(module) is not None:
            return False
        weak = ref(module)

        def trigger(*args: Any, **kwargs: Any) -> Any:
            return self._triggered(weak)(*args, **kwargs)

        self._triggers[id(module)] = torch.compiler.disable(trigger, recursive=False)
        internals.override_call(module, self._triggers[id(module)])
        return True

    @internals.never_compiled
    def _triggered(self, weak: Callable[[], Any]) -> Callable[..., Any]:
        module = weak()
        if _is_under_construction():
            return internals.plain_call(module)
        self._forget_again()
        self._on_use(module)
        self._forget(module)
        call: Callable[..., Any] = internals.call_override(module) or internals.plain_call(module)
        return call

    def _forget(self, module: Module) -> None:
        self._new.pop(id(module), None)
        trigger = self._triggers.pop(id(module), None)
        if trigger is not None and internals.call_override(module) is trigger:
            internals.override_call(module, None)

    def _forget_again(self) -> None:
        while self._again:
            self._forget(self._again.popitem()[1])

    def _compile_began(self) -> None:
        self._forget_again()
        if not _is_under_construction():
            self._on_use(None)
        self._compiling = True

    def _compile_ended(self) -> None:
        self._compiling = False


def _has_tensors(module: Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())


def _is_on_meta(module: Module) -> bool:
    return {parameter.is_meta for parameter in module.parameters()} == {True}


def _is_under_construction() -> bool:
    """Whether some module's constructor is running a layer, as to learn a shape."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), Module):
            return True
        frame = frame.f_back
    return False
