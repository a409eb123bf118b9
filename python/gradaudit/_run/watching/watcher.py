"""Names what the user watches, and reads its state."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._backends.captured import original
from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._run.watching.final_gradients import FinalGradients
from gradaudit._run.watching.gradients import Gradients
from gradaudit._run.watching.modules import wrap_forward
from gradaudit._run.watching.roster import Roster
from gradaudit._run.watching.shards import Shards
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import internals, tree
from gradaudit._torch.updates import parameters_of

Named = list[tuple[str, torch.Tensor]]


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


class Watcher:
    def __init__(self, sites: Sites, config: core.Config) -> None:
        self._sites = sites
        self.gradients = Gradients(config.grad_attribute.text, sites)
        self.shards = Shards(sites, with_contributions=config.accumulates)
        self._roots: list[Any] = []
        self._modules: dict[int, tuple[str, str, torch.nn.Module]] = {}  # Name and tensors' prefix.
        self._tensors: dict[str, torch.Tensor] = {}
        self._optimizers: list[tuple[str, Optimizer]] = []
        self._stateful: dict[str, Any] = {}
        self._unwraps: list[Callable[[], None]] = []
        self._leaf_names: Any = WeakIdKeyDictionary()
        self.final_gradients = FinalGradients(sites, self.gradients, self._leaf_names.get)
        self._unnamed_tensors = 0
        self._hooked: Roster | None = None
        self.names: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._roots

    def name_of_module(self, module: torch.nn.Module) -> str | None:
        entry = self._modules.get(id(internals.unwrapped(module)))
        return None if entry is None else entry[0]

    def watch(self, thing: Any, keyword: str) -> None:
        """`keyword` is empty for a positional argument."""
        if isinstance(thing, torch.nn.Module):
            thing = internals.unwrapped(original(thing))
        if any(thing is root for root in self._roots):
            return
        if isinstance(thing, torch.nn.Module):
            self._watch_module(thing, keyword)
        elif isinstance(thing, torch.Tensor):
            name = keyword or f"tensor[{self._unnamed_tensors}]"
            self._unnamed_tensors += not keyword
            self._claim({name})
            self._tensors[name] = thing
        elif isinstance(thing, Optimizer):
            self._optimizers.append((keyword, thing))
            self.final_gradients.optimizers.add(thing)
        elif callable(getattr(thing, "state_dict", None)) and not isinstance(thing, type):
            name = keyword or type(thing).__name__
            self._claim({name})
            self._stateful[name] = thing
        elif tree.children(thing):
            for key, item in tree.children(thing):
                self.watch(item, f"{keyword}[{key}]" if keyword else "")
        else:
            raise ConfigError(
                "run.watch takes modules, optimizers, tensors, objects with a state_dict(), and "
                f"lists or dicts of them; got {type(thing).__name__}"
            )
        self._roots.append(thing)
        self._hooked = None

    def refresh(self, *, with_unnamed: bool) -> None:
        """Hooks the parameters that exist now, which may have been replaced or created lazily.

        An optimizer's other parameters get their names last, since their module may yet be watched.
        """
        tensors: list[torch.Tensor | None] = [*self._tensors.values()]
        tensors += [p for *_, m in self._modules.values() for _, p in internals.own_parameters(m)]
        for _, optimizer in self._optimizers if with_unnamed else ():
            tensors += parameters_of(optimizer)
        distinct = list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())
        if self._hooked and self._hooked.shows(distinct):
            return
        self._hooked = Roster(distinct)
        for name, leaf in self._leaves(with_unnamed=with_unnamed):
            self._leaf_names[leaf] = name
            self.names.add(name)
            if internals.is_distributed(leaf):
                self.shards.hook(leaf, name)
            elif name not in self.shards.names:  # Or it is FSDP's stand-in.
                self.gradients.hook(leaf, name)
        for _, _, module in self._modules.values():
            self.shards.follow_stand_ins(module, self._leaf_names)

    def parameters(self) -> Named:
        return self._leaves(with_unnamed=True)

    def observe_state(self, wait: Callable[[], None], *, with_grads: bool) -> None:
        """Calls `wait` before it reads anything, and as late as it can: the GPU may be busy yet."""
        leaves = self._leaves(with_unnamed=True)
        grads = self._surviving_grads(leaves) if with_grads else []
        state = self._state(leaves)
        _require_distinct_names(state)
        self._sites.observe_together({Kind.SURVIVING_GRAD: grads, Kind.STATE: state}, wait)
        if others := self._state_dicts():
            _require_distinct_names(state + others)
            self._sites.observe_together({Kind.STATE: others})

    def bound_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every name through which a loop reaches a tensor, and could point at another."""
        for name, leaf in self._leaves(with_unnamed=True):
            if not torch.nn.parameter.is_lazy(leaf):
                yield name, leaf
                if leaf.grad is not None:
                    yield f"{name}.grad", leaf.grad
        yield from ((n, t) for n, t in self._buffers() if not torch.nn.parameter.is_lazy(t))
        for _, prefix, module in self._modules.values():
            for attribute, value in vars(module).items():
                if not attribute.startswith("_") or isinstance(value, torch.Tensor):
                    yield from tree.named_tensors(value, _dotted(prefix, attribute), depth=1)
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
        modes = {f"{name}.training": module.training for name, _, module in self._modules.values()}
        leaves = self._leaves(with_unnamed=True)
        return modes | {f"{name}.requires_grad": leaf.requires_grad for name, leaf in leaves}

    def close(self) -> None:
        self.gradients.close()
        self.shards.close()
        for unwrap in reversed(self._unwraps):
            unwrap()
        self._unwraps.clear()

    def _claim(self, names: set[str]) -> None:
        if taken := names & self.names:
            raise _collision(min(taken, key=len))
        self.names |= names

    def _watch_module(self, root: torch.nn.Module, keyword: str) -> None:
        added: dict[int, tuple[str, str, torch.nn.Module]] = {}
        for path, member in root.named_modules():
            module = original(member)
            if id(module) not in self._modules and internals.uncompiled(module) is module:
                prefix = _dotted(keyword, internals.uncompiled_path(path))
                added[id(module)] = (prefix or "model", prefix, module)
        # The root shares the name "model" with a child of that name, as in transformers.
        self._claim({name for name, _, _ in added.values()})
        self._modules.update(added)
        self.names.update(name for name, _ in self._buffers())
        for name, _, module in added.values():
            if self._sites.layers:
                self._sites.layers.modules[name] = module
            if self._sites.probing:
                self._unwraps.append(wrap_forward(module, name, self._sites))

    def _of_modules(
        self, members: Callable[[torch.nn.Module], Iterable[tuple[str, torch.Tensor | None]]]
    ) -> Named:
        return [
            (_dotted(prefix, name), tensor)
            for _, prefix, module in self._modules.values()
            for name, tensor in members(module)
            if tensor is not None
        ]

    def _buffers(self) -> Named:
        return self._of_modules(internals.own_buffers)

    def _leaves(self, *, with_unnamed: bool) -> Named:
        """Whatever has a `.grad` of its own, each under its first name."""
        found = self._of_modules(internals.own_parameters)
        found += [(n, t) for n, t in self._tensors.items() if t.is_leaf and t.requires_grad]
        for number, (keyword, optimizer) in enumerate(self._optimizers if with_unnamed else ()):
            owner = keyword or f"optimizer{number or ''}"
            found += [(f"{owner}[{i}]", p) for i, p in enumerate(parameters_of(optimizer))]
        return _distinct(found)

    def _surviving_grads(self, leaves: Named) -> Named:
        ready = [(name, leaf) for name, leaf in leaves if not torch.nn.parameter.is_lazy(leaf)]
        return [(n, grad) for n, leaf in ready if (grad := self.gradients.of(leaf)) is not None]

    def _state(self, leaves: Named) -> Named:
        found = _distinct([*leaves, *self._buffers(), *self._tensors.items()])
        names = {id(leaf): name for name, leaf in leaves}
        for keyword, optimizer in self._optimizers:
            for parameter in parameters_of(optimizer):
                name = names[id(parameter)]
                if not name.startswith(f"{keyword}["):
                    name = _dotted(keyword, name)
                self.names.add(name)
                for key, value in optimizer.state.get(parameter, {}).items():
                    found += _numbers(value, f"{name}:{key}")
        return found

    def _state_dicts(self) -> Named:
        found: Named = []
        for name, thing in self._stateful.items():
            state = thing.state_dict()
            for key, value in state.items() if isinstance(state, Mapping) else [("", state)]:
                found += _numbers(value, _dotted(name, str(key)))
        return found


def _collision(name: str) -> ConfigError:
    return ConfigError(
        f"two watched things are both named {name!r}; give them keywords, as in "
        "run.watch(generator=g, discriminator=d)"
    )


def _require_distinct_names(named: Named) -> None:
    if len(dict(named)) < len(named):
        raise _collision(Counter(name for name, _ in named).most_common(1)[0][0])


def _distinct(named: Named) -> Named:
    firsts: dict[int, tuple[str, torch.Tensor]] = {}
    for pair in named:
        firsts.setdefault(id(pair[1]), pair)
    return list(firsts.values())


def _numbers(value: Any, name: str) -> Named:
    """The tensors in `value`, and its Python numbers as tensors."""
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    if isinstance(value, (int, float)):
        return [(name, torch.tensor(float(value), dtype=torch.float64, device="cpu"))]
    children = tree.children(value)
    return [found for key, item in children for found in _numbers(item, f"{name}[{key}]")]
