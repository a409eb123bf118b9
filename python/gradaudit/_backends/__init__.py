"""What `run.capture` does in a candidate run. A new backend joins `BACKENDS` and src/backend.h."""

from gradaudit._backends.backend import Backend
from gradaudit._backends.compile import CompileBackend, ReduceOverheadBackend
from gradaudit._backends.cuda_graph import CudaGraphBackend
from gradaudit._backends.replay import ReplayBackend

BACKENDS: dict[str, type[Backend]] = {
    "compile": CompileBackend,
    "cuda_graph": CudaGraphBackend,
    "eager": Backend,
    "reduce-overhead": ReduceOverheadBackend,
    "replay": ReplayBackend,
}

__all__ = ["BACKENDS", "Backend"]
