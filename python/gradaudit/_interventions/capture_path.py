"""The backend of a reference run that follows the path that a model takes when captured."""

from collections.abc import Callable
from typing import Any

from gradaudit._backends.backend import Backend


class CapturePathBackend(Backend):
    """Also eager, but code that asks is told of a capture in the calls that a graph replays."""

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        calls = 0

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            before = self.graphs.pretending
            self.graphs.pretending = before or calls > self.config.warmup
            try:
                return function(*args, **kwargs)
            finally:
                self.graphs.pretending = before

        return call
