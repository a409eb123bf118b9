"""What the optimizers did in a step, also where a graph replays their updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradaudit._native import core
from gradaudit._torch import source, tree
from gradaudit._torch.graphs import GraphListener
from gradaudit._torch.settings import syncs_allowed
from gradaudit._torch.updates import UpdateListener

# These change how an update is computed, or nothing at all.
_NO_SETTINGS = {
    "params",
    "param_names",
    "initial_lr",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}


class _Note(NamedTuple):
    settings: dict[str, Any]
    source: core.Source | None
    replayed: bool
    without_gradient: set[str]


class UpdateNotes(GraphListener, UpdateListener):
    def __init__(self, without_gradient: Callable[[Optimizer], set[str]]) -> None:
        self._find_without_gradient = without_gradient
        self._without_gradient: set[str] = set()
        self._capture: list[_Note] | None = None
        self._of_graphs: dict[int, list[_Note]] = {}
        # An emulated graph's list is filled after its first replay.
        self._of_step: list[list[_Note]] = []

    def has_update(self, graph: int) -> bool:
        return bool(self._of_graphs.get(graph))

    def capture_began(self, number: int) -> None:
        self._capture = self._of_graphs[number] = []

    def capture_ending(self, number: int) -> None:
        self._capture = None

    def replaying(self, number: int) -> None:
        self._of_step.append(self._of_graphs.get(number, []))

    def gradients_ready(self, optimizer: Optimizer) -> None:
        self._without_gradient = self._find_without_gradient(optimizer)

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        if is_nested:
            return
        missing, self._without_gradient = self._without_gradient, set()
        note = _Note(
            _settings_of(optimizer, with_tensors=self._capture is None),
            source.calling_line(),
            self._capture is not None,
            missing,
        )
        if self._capture is None:
            self._of_step.append([note])
        else:
            self._capture.append(note)

    def take(self) -> core.Update | None:
        """All updates since the last call, as one. The caller has waited for the device."""
        notes = [note for some in self._of_step for note in some]
        self._of_step = []
        if not notes:
            return None
        settings = {
            f"{key} in update {number + 1}" if number else key: text
            for number, note in enumerate(notes)
            for key, value in note.settings.items()
            if (text := _text_of(value))
        }
        missing = set().union(*(note.without_gradient for note in notes))
        return core.Update(settings, notes[0].source, all(n.replayed for n in notes), missing)


def _settings_of(optimizer: Optimizer, *, with_tensors: bool) -> dict[str, Any]:
    """A tensor is copied, since a schedule may change it before the step ends."""
    return {
        f"{key} of group {number}" if number else str(key): tree.map_tensors(value, torch.clone)
        for number, group in enumerate(optimizer.param_groups)
        if group["params"]
        for key, value in group.items()
        if key not in _NO_SETTINGS
        and all(with_tensors and t.numel() == 1 for t in tree.tensors(value))
    }


def _text_of(value: Any) -> str:
    """Empty for anything but numbers. An int has the text of the equal float."""
    if isinstance(value, torch.Tensor):
        with syncs_allowed():
            return repr(float(value.item()))
    if isinstance(value, (tuple, list)):
        parts = list(map(_text_of, value))
        return f"({', '.join(parts)})" if all(parts) else ""
    if isinstance(value, bool):
        return repr(value)
    return repr(float(value)) if isinstance(value, (int, float)) else ""
