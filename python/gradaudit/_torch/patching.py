"""Replaces an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

in_force: list[str] = []  # The name of each attribute that is replaced now.


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute that `owner` only inherited is inherited again afterwards."""
    absent = object()
    own = vars(owner).get(name, absent)
    setattr(owner, name, value)
    in_force.append(name)
    try:
        yield
    finally:
        in_force.remove(name)
        if own is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
