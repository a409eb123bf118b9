"""The arguments of an op that are no tensors."""

from typing import Any

import numpy as np
import torch

from gradaudit._native import core
from gradaudit._ops import Call

# These decide where a result lies, not what it is.
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"}
_MOST_CONSTANTS = 64
_TOLIST = torch.Tensor.tolist  # The replay backend refuses the method while it records.


def settings_of(call: Call) -> list[core.Setting]:
    found = []
    for parameter, value in call.arguments:
        if call.name == "lift_fresh" and value.is_cpu and 0 < value.numel() <= _MOST_CONSTANTS:
            found.append(
                _setting("data", np.ravel(_TOLIST(value)).tolist())
            )  # As in torch.tensor(0.5).
        elif parameter.name not in _PLACEMENT and _is_plain(value):
            found.append(_setting(parameter.name, value))
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, (int, float, complex, str, torch.dtype))


def _setting(name: str, value: Any) -> core.Setting:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if any(isinstance(item, (float, complex)) for item in items):
        kind = core.SettingType.REAL
        # A foreach op repeats its number for each tensor.
        value = items[0] if all(item == items[0] for item in items) else items
        if isinstance(value, float):
            value = float(f"{value:.15g}")  # 0.1 * 0.1 reads as 0.01.
    elif all(type(item) is int for item in items):
        kind = core.SettingType.WHOLE
    else:
        kind = core.SettingType.OTHER
    return core.Setting(name, str(value), kind)
