"""What an audit needs before its first run."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradaudit._errors import ConfigError
from gradaudit._runners.imports import import_for_good
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.setup import ConfigSource, Loops, Setup, prepare
from gradaudit._torch import compiler

# Told the purpose of the run, and the step that begins (None before the first).
Progress = Callable[[str, int | None], None]

# Seeds, patches and the audit's recorder belong to the whole process.
_one_at_a_time = threading.Lock()


@contextmanager
def prepared(
    config: ConfigSource, settings: Mapping[str, Any], folder: Path | None = None
) -> Iterator[tuple[Setup, Loops, ExitStack]]:
    if not _one_at_a_time.acquire(blocking=False):
        raise ConfigError("another audit is running in this process; audits cannot overlap")
    with ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        stack.callback(os.chdir, Path.cwd())  # Importing a loop may change it.
        os.chdir(folder or Path.cwd())
        setup, loops = prepare(config, settings, stack)
        if not (isinstance(loops.train, Script) or compiler.is_loaded()):
            compiles = setup.backend in ("compile", "reduce-overhead")
            import_for_good(partial(compiler.load, with_inductor=compiles), stack)
        for loop in loops:
            if not isinstance(loop, Script):
                _require_loop(loop)
                # What it compiles has probes, and our settings.
                stack.callback(torch.compiler.reset)
        yield setup, loops, stack


def _require_loop(loop: Callable[..., object]) -> None:
    name = getattr(loop, "__name__", type(loop).__name__)
    if inspect.isgeneratorfunction(loop) or inspect.iscoroutinefunction(loop):
        raise ConfigError(f"{name} must be a plain function, not a generator or a coroutine")
    try:
        inspect.signature(loop).bind(None)
    except TypeError:
        raise ConfigError(f"{name} must take one argument, as in `def {name}(run):`") from None
    except ValueError:
        pass  # It has no signature to check.
