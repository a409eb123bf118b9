"""How many ranks each side of an audit has, and who starts them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from gradaudit._errors import ConfigError, OwnRanksError
from gradaudit._native import core
from gradaudit._runners.ranks.team import Work, started_team
from gradaudit._runners.setup import ConfigSource, read_config
from gradaudit._torch.internals import has_other_ranks

_Result = TypeVar("_Result")


class Counts(NamedTuple):
    candidate: int
    reference: int
    must_start: bool  # Whether the candidate's ranks are still to be started.


def with_own_ranks(
    config: ConfigSource,
    settings: Mapping[str, Any],
    attempt: Callable[[Mapping[str, Any], Counts], _Result],
) -> _Result:
    """If a script turns out to start ranks itself, the attempt is made again with as many."""
    read_config(config, settings, read := core.Config())
    try:
        return attempt(settings, _counts_of(read.ranks, read.reference_ranks))
    except OwnRanksError as error:
        if read.ranks is not None or has_other_ranks():
            raise
        ranks, reference = error.ranks, read.reference_ranks
        if not error.is_of_reference and read.reference is not None:
            reference = reference or 1  # It has run alone.
    return attempt({**settings, "ranks": ranks}, _counts_of(ranks, reference))


def on_started_ranks(count: int, work: Callable[[], _Result]) -> _Result:
    """Returns rank 0's result."""
    with started_team(count, partial(_doing, work)) as team:
        result: _Result = team.ask(None)[0]
        return result


def _doing(work: Callable[[], object], _stack: ExitStack) -> Work:
    return lambda _request: work()


def _counts_of(ranks: int | None, reference_ranks: int | None) -> Counts:
    has_group = dist.is_available() and dist.is_initialized()
    launched = dist.get_world_size() if has_group else 1
    if launched > 1 and ranks not in (None, launched):
        raise ConfigError(f"ranks is {ranks}, but {launched} are running already; leave it out")
    if reference_ranks and not (ranks or has_group):
        raise ConfigError("reference_ranks needs ranks too, unless torchrun has started them")
    candidate = ranks or launched
    must_start = ranks is not None and not (has_group and ranks == launched)
    return Counts(candidate, reference_ranks or candidate, must_start)
