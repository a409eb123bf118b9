"""Names what the user watches, and reads its state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._backends.captured import original
from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.watching.copies import Copies
from gradaudit._run.watching.final_gradients import FinalGradients
from gradaudit._run.watching.gradients import Gradients
from gradaudit._run.watching.members import Members
from gradaudit._run.watching.modules import hiding_wrappers
from gradaudit._run.watching.names import Named, claim, dotted, each_once, require_distinct
from gradaudit._run.watching.roster import Roster
from gradaudit._run.watching.shards import Shards
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import compiler, internals, tree
from gradaudit._torch.patching import patched
from gradaudit._torch.updates import parameters_of

_Path = tuple[Any, ...]  # The number of a watched thing, and the keys that lead into it.


class Watcher:
    def __init__(self, sites: Sites, config: core.Config) -> None:
        self._sites = sites
        self.names: set[str] = set()
        self.gradients = Gradients(config.grad_attribute.text, sites)
        self.shards = Shards(sites, with_contributions=config.accumulates)
        self.members = Members(sites, self.names)
        self._given: list[tuple[str, Any]] = []  # With their keywords.
        self._objects: dict[int, Any] = {}  # The modules, optimizers and stateful objects in them.
        self._tensors: dict[str, torch.Tensor] = {}
        self._tensor_names: dict[_Path, str] = {}
        self._optimizers: list[tuple[str, Optimizer]] = []
        self._stateful: dict[str, Any] = {}
        self._leaf_names: Any = WeakIdKeyDictionary()
        self.final_gradients = FinalGradients(sites, self.gradients, self._leaf_names.get)
        self._hooked: Roster | None = None
        self._copies = Copies()

    @property
    def is_empty(self) -> bool:
        return not self._given

    @contextmanager
    def watching(self) -> Iterator[None]:
        swap = torch.utils.swap_tensors

        def swap_unhooked(one: torch.Tensor, other: torch.Tensor) -> None:
            # It refuses a tensor that has a weak reference, and hooks stay with the old values.
            named = [(t, self._unhook(t)) for t in (one, other) if t in self._leaf_names]
            try:
                swap(one, other)
            finally:
                for leaf, name in named:
                    self._hook(leaf, name)

        def hook_for_compiler() -> None:
            if not self.gradients.are_compiled:
                self.gradients.are_compiled, self._hooked = True, None
                self.refresh(with_unnamed=True)

        with (
            hiding_wrappers(),
            patched(torch.utils, "swap_tensors", swap_unhooked),
            compiler.on_compiled_autograd(hook_for_compiler),
        ):
            yield

    def watch(self, thing: Any, keyword: str) -> None:
        """`keyword` is empty for a positional argument."""
        if not any(thing is given for _, given in self._given):
            self._take(thing, keyword, (len(self._given),), is_new=True)
            self._given.append((keyword, thing))
            self._hooked = None

    def forget(self, root: torch.nn.Module) -> None:
        """Lets go of a watched module, and frees its names."""
        self._given = [(key, None if thing is root else thing) for key, thing in self._given]
        del self._objects[id(root)]
        self.members.remove(root)
        kept = {id(leaf) for _, leaf in self.parameters()}
        for leaf in root.parameters():
            if leaf in self._leaf_names and id(leaf) not in kept:
                self._unhook(leaf)

    def refresh(self, *, with_unnamed: bool) -> None:
        """Hooks the parameters that exist now, which may have been replaced or created lazily.

        An optimizer's other parameters get their names last, since their module may yet be watched.
        """
        self._follow()
        tensors: list[torch.Tensor | None] = [*self._tensors.values()]
        tensors += [p for m in self.members for _, p in internals.own_parameters(m.module)]
        for _, optimizer in self._optimizers if with_unnamed else ():
            tensors += parameters_of(optimizer)
        distinct = list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())
        if self._hooked and self._hooked.shows(distinct):
            return
        self._hooked = Roster(distinct)
        for name, leaf in self._leaves(with_unnamed=with_unnamed):
            self._hook(leaf, name)
        for member in self.members:
            self.shards.follow_stand_ins(member.module, self._leaf_names)

    def parameters(self) -> Named:
        return self._leaves(with_unnamed=True)

    def observe_state(self, wait: Callable[[], None], *, with_grads: bool) -> None:
        """Calls `wait` before it reads anything, and as late as it can: the GPU may be busy yet."""
        self._follow()
        leaves = self.parameters()
        grads = self._surviving_grads(leaves) if with_grads else []
        state = self._state(leaves)
        require_distinct(state)
        state += self.copies(leaves)
        if self._sites.placer and not with_grads:
            state += self._sites.placer.cuts_of(state)
        self._sites.observe_together({Kind.SURVIVING_GRAD: grads, Kind.STATE: state}, wait)
        if others := self._state_dicts():
            require_distinct(state + others)
            self._sites.observe_together({Kind.STATE: others})

    def copies(self, leaves: Named) -> Named:
        """Of the weights, in the loop's variables. The first call must come before any update."""
        found = self._copies.find(leaves, self.storages)
        return [(name, copy) for name, copy in dict(found).items() if name not in self.names]

    def storages(self) -> set[int]:
        """An id is good only until its storage is freed."""
        return set(map(shim.storage_id, self.read_tensors()))

    def read_tensors(self) -> list[torch.Tensor]:
        """Those that `observe_state` reads as they are."""
        leaves = self.parameters()
        named = self._surviving_grads(leaves) + self._state(leaves, with_numbers=False)
        return [internals.local_part(t) for _, t in named if not torch.nn.parameter.is_lazy(t)]

    def bound_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every name through which a loop reaches a tensor, and could point at another."""
        for name, leaf in self.parameters():
            if not torch.nn.parameter.is_lazy(leaf):
                yield name, leaf
                if leaf.grad is not None:
                    yield f"{name}.grad", leaf.grad
        buffers = self.members.tensors(internals.own_buffers)
        yield from ((n, t) for n, t in buffers if not torch.nn.parameter.is_lazy(t))
        for member in self.members:
            for attribute, value in vars(member.module).items():
                if not attribute.startswith("_") or isinstance(value, torch.Tensor):
                    yield from tree.named_tensors(value, dotted(member.prefix, attribute), depth=1)
        for _, optimizer in self._optimizers:
            for number, group in enumerate(optimizer.param_groups):
                settings = {key: value for key, value in group.items() if key != "params"}
                yield from tree.named_tensors(settings, f"param_groups[{number}]")
            for parameter, state in optimizer.state.items():
                owner = self._leaf_names.get(parameter)
                for key, value in state.items():
                    yield from tree.named_tensors(value, f"{owner}:{key}")

    def flags(self) -> dict[str, bool]:
        """The switches that decide which ops a step runs."""
        modes = {f"{member.name}.training": member.module.training for member in self.members}
        return modes | {f"{n}.requires_grad": leaf.requires_grad for n, leaf in self.parameters()}

    def close(self) -> None:
        self.gradients.close()
        self.shards.close()
        self.members.close()

    def _follow(self) -> None:
        """Looks into the watched lists, dicts and modules again."""
        self._tensors = {}
        for number, (keyword, thing) in enumerate(self._given):
            self._take(thing, keyword, (number,), is_new=False)
        self.members.follow()

    def _take(self, thing: Any, keyword: str, path: _Path, *, is_new: bool) -> None:
        if isinstance(thing, torch.nn.Module):
            thing = internals.unwrapped(original(thing))
        if isinstance(thing, torch.Tensor):
            if path not in self._tensor_names:
                unnamed = sum(name.startswith("tensor[") for name in self._tensor_names.values())
                self._tensor_names[path] = keyword or f"tensor[{unnamed}]"
                claim({self._tensor_names[path]}, self.names)
            self._tensors[self._tensor_names[path]] = thing
        elif callable(getattr(thing, "state_dict", None)) and not isinstance(thing, type):
            if id(thing) not in self._objects:
                self._take_object(thing, keyword if is_new else self._unused(keyword, thing))
        elif tree.children(thing) or isinstance(thing, (list, dict)):
            for key, item in tree.children(thing) if len(path) < tree.DEEPEST else ():
                self._take(
                    item, f"{keyword}[{key}]" if keyword else "", (*path, key), is_new=is_new
                )
        elif is_new and (thing is not None or len(path) == 1):
            raise ConfigError(
                "run.watch takes modules, optimizers, tensors, objects with a state_dict(), and "
                f"lists or dicts of them; got {type(thing).__name__}"
            )

    def _take_object(self, thing: Any, keyword: str) -> None:
        if isinstance(thing, torch.nn.Module):
            self.members.add(thing, keyword)
        elif isinstance(thing, Optimizer):
            self._optimizers.append((keyword, thing))
            self.final_gradients.optimizers.add(thing)
        else:
            name = keyword or type(thing).__name__
            claim({name}, self.names)
            self._stateful[name] = thing
        self._objects[id(thing)] = thing

    def _unused(self, keyword: str, thing: Any) -> str:
        """For what has joined a watched container, perhaps in the place of another."""
        name = keyword or type(thing).__name__
        return f"{name}#{len(self._objects)}" if name in self.names else name

    def _hook(self, leaf: torch.Tensor, name: str) -> None:
        self._leaf_names[leaf] = name
        self.names.add(name)
        if internals.is_distributed(leaf):
            self.shards.hook(leaf, name)
        elif name not in self.shards.names:  # Or it is FSDP's stand-in.
            self.gradients.hook(leaf, name)

    def _unhook(self, leaf: torch.Tensor) -> str:
        name: str = self._leaf_names.pop(leaf)
        self.gradients.unhook(leaf)
        self.shards.unhook(leaf, name)
        self._hooked = None
        return name

    def _leaves(self, *, with_unnamed: bool) -> Named:
        """Whatever has a `.grad` of its own, each under its first name."""
        found = self.members.tensors(internals.own_parameters)
        found += [(n, t) for n, t in self._tensors.items() if t.is_leaf and t.requires_grad]
        for number, (keyword, optimizer) in enumerate(self._optimizers if with_unnamed else ()):
            owner = keyword or f"optimizer{number or ''}"
            found += [(f"{owner}[{i}]", p) for i, p in enumerate(parameters_of(optimizer))]
        return each_once(found)

    def _surviving_grads(self, leaves: Named) -> Named:
        ready = [(name, leaf) for name, leaf in leaves if not torch.nn.parameter.is_lazy(leaf)]
        return [(n, grad) for n, leaf in ready if (grad := self.gradients.of(leaf)) is not None]

    def _state(self, leaves: Named, *, with_numbers: bool = True) -> Named:
        buffers = self.members.tensors(internals.own_buffers)
        found = each_once([*leaves, *buffers, *self._tensors.items()])
        names = {id(leaf): name for name, leaf in leaves}
        read = _numbers if with_numbers else tree.named_tensors
        for keyword, optimizer in self._optimizers:
            for parameter in parameters_of(optimizer):
                name = names[id(parameter)]
                if not name.startswith(f"{keyword}["):
                    name = dotted(keyword, name)
                self.names.add(name)
                for key, value in optimizer.state.get(parameter, {}).items():
                    found += read(value, f"{name}:{key}")
        return found

    def _state_dicts(self) -> Named:
        found: Named = []
        for name, thing in self._stateful.items():
            state = thing.state_dict()
            for key, value in state.items() if isinstance(state, Mapping) else [("", state)]:
                found += _numbers(value, dotted(name, str(key)))
        for _, prefix, module, _ in self.members:
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                extra = _numbers(module.get_extra_state(), dotted(prefix, "_extra_state"))
                # A pickle holds addresses, which differ between runs.
                found += [(name, tensor) for name, tensor in extra if tensor.dtype != torch.uint8]
        return found


def _numbers(value: Any, name: str) -> Named:
    """The tensors in `value`, and its Python numbers as tensors."""
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    if isinstance(value, (int, float)):
        return [(name, torch.tensor(float(value), dtype=torch.float64, device="cpu"))]
    children = tree.children(value)
    return [found for key, item in children for found in _numbers(item, f"{name}[{key}]")]
