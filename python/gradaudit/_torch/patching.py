"""Replaces an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute that `owner` only inherited is inherited again afterwards."""
    absent = object()
    own = vars(owner).get(name, absent)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
