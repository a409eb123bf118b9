"""The modules within the watched ones, as they come and go."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn import Module

from gradaudit._backends.captured import original
from gradaudit._run.watching.modules import wrap_forward
from gradaudit._run.watching.names import Named, claim, dotted
from gradaudit._run.watching.sites import Sites
from gradaudit._torch import internals


class Member(NamedTuple):
    name: str
    prefix: str  # Of its tensors' names.
    module: Module
    root: str  # The name of the watched module that it is part of.


class Members:
    """A module keeps its name when it is moved or wrapped, as it may be in one run alone."""

    def __init__(self, sites: Sites, names: set[str]) -> None:
        self._sites = sites
        self._names = names
        self._roots: list[tuple[str, Module]] = []
        self._members: dict[int, Member] = {}
        self._unwraps: dict[int, Callable[[], None]] = {}
        self._children: list[Module | None] = []

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members.values())

    def name_of(self, module: Module) -> str | None:
        member = self._members.get(id(internals.unwrapped(module)))
        return None if member is None else member.name

    def add(self, root: Module, keyword: str) -> None:
        new = [member for member in _walk(root, keyword) if id(member.module) not in self._members]
        # The root shares the name "model" with a child of that name, as in transformers.
        claim({member.name for member in new}, self._names)
        self._roots.append((keyword, root))
        self._admit(new)

    def remove(self, root: Module) -> None:
        before = {member.name for member in self}
        self._roots = [pair for pair in self._roots if pair[1] is not root]
        self._take_stock()
        self._names -= before - {member.name for member in self}

    def follow(self) -> None:
        if self._list_children() != self._children:
            self._take_stock()

    def _take_stock(self) -> None:
        found: dict[int, Member] = {}
        for keyword, root in self._roots:
            for member in _walk(root, keyword):
                found.setdefault(id(member.module), member)
        for key in self._members.keys() - found.keys():
            del self._members[key]
            self._unwraps.pop(key, lambda: None)()
        taken = {member.name for member in self}
        new = []
        for member in (found[key] for key in found if key not in self._members):
            name, number = member.name, 1
            while name in taken:
                number += 1
                name = f"{member.name}#{number}"
            taken.add(name)
            new.append(member._replace(name=name, prefix=name))
        self._admit(new)

    def tensors(self, of: Callable[[Module], Iterable[tuple[str, torch.Tensor | None]]]) -> Named:
        return [
            (dotted(member.prefix, name), tensor)
            for member in self._members.values()
            for name, tensor in of(member.module)
            if tensor is not None
        ]

    def by_root(self) -> dict[str, set[str]]:
        """The names of each watched module's members, parameters and buffers."""
        names: dict[str, set[str]] = {}
        for name, prefix, module, root in self:
            own = [*internals.own_parameters(module), *internals.own_buffers(module)]
            names.setdefault(root, set()).update([name], (dotted(prefix, key) for key, _ in own))
        return names

    def close(self) -> None:
        while self._unwraps:
            self._unwraps.popitem()[1]()

    def _admit(self, new: list[Member]) -> None:
        for member in new:
            key = id(member.module)
            self._members[key] = member
            self._names.add(member.name)
            if self._sites.layers:
                self._sites.layers.modules[member.name] = member.module
            if self._sites.probing:
                self._unwraps[key] = wrap_forward(member.module, member.name, self._sites)
        self._names.update(name for name, _ in self.tensors(internals.own_buffers))
        self._children = self._list_children()

    def _list_children(self) -> list[Module | None]:
        return [child for member in self for child in internals.own_children(member.module)]


def _walk(root: Module, keyword: str) -> list[Member]:
    members: dict[int, Member] = {}
    for path, part in root.named_modules():
        module = original(part)
        if internals.uncompiled(module) is module:
            prefix = dotted(keyword, internals.uncompiled_path(path))
            members.setdefault(
                id(module), Member(prefix or "model", prefix, module, keyword or "model")
            )
    return list(members.values())
