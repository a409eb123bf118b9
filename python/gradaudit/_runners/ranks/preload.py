"""What the process that forks a team's ranks imports for them."""

import atexit
import gc
import os
from importlib import import_module
from unittest import mock

# A process that has started CUDA cannot fork, and asking for a GPU would start it.
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    import_module("gradaudit._audit.audit")
    import_module("gradaudit._torch.compiler").load()
    import_module("torch.distributed.fsdp")
gc.freeze()  # Collections in a rank then neither walk nor copy all that.
atexit.register(gc.unfreeze)  # Or extensions report their objects as leaked.
