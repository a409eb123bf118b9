"""Notes the layers that set micro-batches apart from a whole batch."""

import torch

from gradaudit._torch import internals


class Layers:
    def __init__(self) -> None:
        self._suspects: dict[str, torch.nn.Module] = {}
        self.batch_norms: set[str] = set()
        self.dropout_rates: set[float] = set()

    def add(self, name: str, module: torch.nn.Module) -> None:
        if isinstance(module, internals.BATCH_DEPENDENT_LAYERS):
            self._suspects[name] = module

    def note(self) -> None:
        """Once a step, since a loop may change their modes."""
        for name, module in self._suspects.items():
            if internals.uses_batch_statistics(module):
                self.batch_norms.add(name)
            elif rate := internals.dropout_rate(module):
                self.dropout_rates.add(rate)
