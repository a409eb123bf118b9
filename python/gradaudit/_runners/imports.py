"""Keeps Python's garbage collector away from large imports.

The compiler's modules hold a million objects that never die. To walk them again and again would
take a tenth of a short audit's time.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack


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
