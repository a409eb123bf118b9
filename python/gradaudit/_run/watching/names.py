"""The names of watched things."""

from collections import Counter

import torch

from gradaudit._errors import ConfigError

Named = list[tuple[str, torch.Tensor]]


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def claim(names: set[str], taken: set[str]) -> None:
    if shared := names & taken:
        raise _collision(min(shared, key=len))
    taken |= names


def require_distinct(named: Named) -> None:
    if len(dict(named)) < len(named):
        raise _collision(Counter(name for name, _ in named).most_common(1)[0][0])


def each_once(named: Named) -> Named:
    """Each tensor under its first name."""
    firsts: dict[int, tuple[str, torch.Tensor]] = {}
    for pair in named:
        firsts.setdefault(id(pair[1]), pair)
    return list(firsts.values())


def _collision(name: str) -> ConfigError:
    return ConfigError(
        f"two watched things are both named {name!r}; give them keywords, as in "
        "run.watch(generator=g, discriminator=d)"
    )
