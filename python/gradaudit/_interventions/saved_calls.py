"""Saves some modules, with the arguments and gradients of their calls in the run's last step."""

import copy
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._torch import compiler, internals, tree

_MOST_CALLS = 8


def file_of(anchors: Path, role: core.Role, number: int) -> Path:
    """For that one of the plan's modules. One that cannot be saved leaves the reason in `.txt`."""
    return anchors / f"{'reference' if role == core.Role.REFERENCE else 'candidate'}{number}.pt"


@contextmanager
def saving_calls(run: OpenRun, plan: core.RunPlan) -> Iterator[None]:
    saver = _Saver(run, plan)
    run.step_listeners.append(saver)
    with register_module_forward_hook(saver.note, with_kwargs=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        yield


class _Saver(StepListener):
    def __init__(self, run: OpenRun, plan: core.RunPlan) -> None:
        self._run = run
        self._plan = plan
        self._saved: dict[str, dict[str, Any]] = defaultdict(dict)
        self._errors: dict[str, Exception] = {}

    def note(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        name = self._run.watcher.members.name_of(module)
        is_due = self._run.steps.current == self._plan.last_step and not self._run.graphs.capturing
        if name is None or name not in self._plan.saved_calls or not is_due:
            return
        if module is not internals.unwrapped(module) or internals.is_in_backward():
            return
        saved, device = self._saved[name], self._run.device.type
        try:
            if not saved:
                saved["module"] = copy.deepcopy(module)
                saved["calls"], saved["device"] = [], device
                is_cast = torch.is_autocast_enabled(device)
                saved["autocast"] = torch.get_autocast_dtype(device) if is_cast else None
                saved["matmul_precision"] = torch.get_float32_matmul_precision()
                saved["inductor"] = compiler.inductor_settings()
        except (RuntimeError, TypeError, pickle.PicklingError) as error:
            self._errors[name] = error
        if name in self._errors or len(saved["calls"]) == _MOST_CALLS:
            return
        gradients: dict[int, torch.Tensor] = {}
        saved["calls"].append(
            {"arguments": tree.map_tensors((args, kwargs), _copy), "gradients": gradients}
        )
        for position, tensor in enumerate(tree.tensors(output)):
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(partial(_keep, gradients, position))

    def step_ends(self) -> None:
        for name, saved in self._saved.items():
            file = file_of(self._run.scratch, self._plan.role, self._plan.saved_calls.index(name))
            try:
                if name in self._errors:
                    raise self._errors[name]
                torch.save(saved, file)
            except (AttributeError, RuntimeError, TypeError, pickle.PicklingError) as error:
                file.unlink(missing_ok=True)
                file.with_suffix(".txt").write_text(str(error), errors="replace")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _keep(gradients: dict[int, torch.Tensor], position: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        gradients[position] = gradient.detach().clone()
