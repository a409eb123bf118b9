"""What a live run's numbers, switches and addresses were in its first calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from gradaudit._run.snapshot.objects import Objects, Reach
from gradaudit._runners.live import LiveCall, address_of

_NUMBERS = (bool, int, float)


class _Setting(NamedTuple):
    name: str
    holder: Any  # A dict, or the call.
    key: Any


class Drift(NamedTuple):
    name: str
    then: Any
    now: Any
    rewound: Callable[[], AbstractContextManager[None]]


class History:
    def __init__(self) -> None:
        self.addresses: set[int] = set()
        self._moments: list[dict[tuple[int, Any], Any]] = []

    def note(self, call: LiveCall) -> None:
        objects = _objects_of(call)
        self.addresses = set(map(address_of, objects.tensors))
        moment = {_key_of(one): _value_of(one) for one in _settings_in(objects, call)}
        if moment not in self._moments:
            self._moments.append(moment)

    def drifts(self, call: LiveCall) -> list[Drift]:
        """Those of one name move together, as do all groups' learning rates. The state must be the
        one that the call began with."""
        settings = list(_settings_in(_objects_of(call), call))
        found: dict[Any, Drift] = {}
        for moment in reversed(self._moments):
            moved: dict[str, list[tuple[_Setting, Any]]] = {}
            for one in settings:
                if (old := moment.get(_key_of(one), _value_of(one))) != _value_of(one):
                    moved.setdefault(one.name, []).append((one, old))
            for name, changes in moved.items():
                drift = Drift(name, changes[0][1], _value_of(changes[0][0]), partial(_set, changes))
                found.setdefault((name, *(old for _, old in changes)), drift)
        return list(found.values())


def _objects_of(call: LiveCall) -> Objects:
    reach = Reach(leaves_alone=call.reach.leaves_alone)
    return Objects([call.watch, call.reference], reach, with_arrays=False)


def _settings_in(objects: Objects, call: LiveCall) -> Iterator[_Setting]:
    groups = [group for optimizer in objects.optimizers for group in optimizer.param_groups]
    for holder in (*groups, *map(vars, objects.modules)):
        for key, value in holder.items():
            if _is_number(value) and not str(key).startswith("_"):
                yield _Setting(str(key), holder, key)
    for place, value in (*enumerate(call.args), *call.kwargs.items()):
        if _is_number(value):
            yield _Setting(place if isinstance(place, str) else f"argument {place}", call, place)


def _is_number(value: Any) -> bool:
    parts = value if type(value) is tuple else (value,)
    return all(isinstance(part, _NUMBERS) for part in parts)


def _key_of(setting: _Setting) -> tuple[int, Any]:
    return id(setting.holder) if isinstance(setting.holder, dict) else 0, setting.key


def _value_of(setting: _Setting) -> Any:
    _, holder, key = setting
    if isinstance(holder, dict):
        return holder[key]
    return holder.args[key] if isinstance(key, int) else holder.kwargs[key]


def _put(setting: _Setting, value: Any) -> None:
    _, holder, key = setting
    if isinstance(holder, dict):
        holder[key] = value
    elif isinstance(key, int):
        holder.args = (*holder.args[:key], value, *holder.args[key + 1 :])
    else:
        holder.kwargs = {**holder.kwargs, key: value}


@contextmanager
def _set(changes: list[tuple[_Setting, Any]]) -> Iterator[None]:
    present = [(setting, _value_of(setting)) for setting, _ in changes]
    try:
        for change in changes:
            _put(*change)
        yield
    finally:
        for change in present:
            _put(*change)
