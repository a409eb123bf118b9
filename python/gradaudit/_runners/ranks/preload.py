"""What the process that forks a team's ranks imports for them."""

import atexit
import gc

from gradaudit._runners.imports import import_for_forks

import_for_forks("gradaudit._audit.audit", "torch.distributed.fsdp")
atexit.register(gc.unfreeze)  # Or extensions report their objects as leaked.
