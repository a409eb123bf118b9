"""The backend that does nothing, and the base of the others."""

from collections.abc import Callable
from typing import Any

import torch

from gradaudit._native import core
from gradaudit._torch.graphs import Graphs


class Backend:
    """One instance serves one run."""

    used_compile_setting = False

    def __init__(self, config: core.Config, device: torch.device, graphs: Graphs) -> None:
        self.config = config
        self.device = device
        self.graphs = graphs

    def capture(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return function

    def limits(self) -> list[str]:
        """What this run could not see, for the report."""
        return []
