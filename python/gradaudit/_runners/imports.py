"""Large imports, and how Python's garbage collector is kept away from them.

The compiler's modules hold a million objects that never die. To walk them again and again would
take a tenth of a short audit's time.
"""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from unittest import mock


def import_for_good(load: Callable[[], object], stack: ExitStack) -> None:
    """No collection visits what lives after `load`, until `stack` ends."""
    if not gc.isenabled():
        load()
        return
    gc.collect()
    gc.disable()
    try:
        load()
    finally:
        gc.enable()
    gc.freeze()
    stack.callback(gc.unfreeze)


def import_for_forks(*modules: str) -> None:
    """With the compiler. Collections in a fork then neither walk nor copy all that."""
    gc.disable()  # Imports leave little garbage.
    # A process that has started CUDA cannot fork, and asking for a GPU would start it.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for module in modules:
            import_module(module)
        import_module("gradaudit._torch.compiler").load()
    gc.freeze()
    gc.enable()
