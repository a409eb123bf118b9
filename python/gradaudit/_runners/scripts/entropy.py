"""Seeds the generators that would ask the system for entropy, so that all runs draw alike."""

import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from gradaudit._run.open_run import OpenRun
from gradaudit._torch.patching import patched

_lineage: list[int] = [0]  # Which fork of which fork this process is, and then its own forks.


def _count_fork() -> None:
    _lineage[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _lineage.append(0))


@contextmanager
def without_entropy(run: OpenRun, seed: int) -> Iterator[None]:
    """Each such generator still gets a seed of its own, also in other ranks and data workers."""
    _lineage[:] = [0]  # The forks that led to this run are no part of the script.
    asked: Counter[str] = Counter()
    seed_python = random.Random.seed

    def draw(kind: str, bits: int) -> int:
        run.changed.add("generators without a seed are given one")
        asked[kind] += 1
        source = random.Random(f"{seed} {run.facts.rank} {_lineage[:-1]} {kind} {asked[kind]}")
        return source.getrandbits(bits)

    def seeding(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed_python(generator, draw("Python", 128) if a is None and _is_users() else a, version)

    def seeding_torch() -> int:
        return torch.manual_seed(draw("torch", 63)).initial_seed()

    shared: Any = random.seed.__self__  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.enter_context(patched(random.Random, "seed", seeding))
        stack.enter_context(patched(random, "seed", shared.seed))
        stack.enter_context(
            patched(np.random.bit_generator, "randbits", lambda n: draw("NumPy", n))
        )
        stack.enter_context(patched(torch, "seed", seeding_torch))
        yield


def _is_users() -> bool:
    """Not the names of temporary files, nor what only a run that compiles would import."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") == "random" and frame.f_back:
        frame = frame.f_back
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in (*sys.stdlib_module_names, "sympy", "torch", "triton")
