"""Turns a config, settings and loops into all that a run needs."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from gradaudit._errors import ConfigError, NoGpuError
from gradaudit._loading import load_loop
from gradaudit._native import core

Loop = Callable[[Any], object]
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
Determinism = Literal["strict", "where possible", "off"]


@dataclass(frozen=True)
class Setup:
    config: core.Config
    train: Loop
    reference: Loop
    device: torch.device
    backend: str  # Never "auto".
    determinism: Determinism


def prepare(source: ConfigSource, settings: Mapping[str, Any], stack: ExitStack) -> Setup:
    """`settings` win over the config. `stack` undoes what importing the loops changes."""
    config = core.Config()
    folder = Path.cwd()
    layers = [("settings", settings)]
    if isinstance(source, Mapping):
        layers.insert(0, ("config", source))
    elif isinstance(source, (str, os.PathLike)):
        config.read_file(source)
        folder = Path(source).absolute().parent
    elif source is not None:
        raise ConfigError(f"config must be a path or a mapping; got {type(source).__name__}")

    loops: dict[str, Loop] = {}
    folders = dict.fromkeys(("train", "reference"), folder)
    for origin, layer in layers:
        values = dict(layer)
        for key in folders.keys() & values.keys():
            folders[key] = Path.cwd()
            loops.pop(key, None)
            if callable(values[key]):
                loops[key], values[key] = values[key], None
        config.read_settings(_as_yaml(values, origin), origin)

    device = _choose_device(config.device)
    backend = _choose_backend(config.backend, device)
    for key, target in (("train", config.train), ("reference", config.reference)):
        if target is not None:
            loops[key] = load_loop(target, folders[key], stack)
    if "train" not in loops:
        prefix = f"{source}: " if isinstance(source, (str, os.PathLike)) else ""
        raise ConfigError(f"{prefix}no loop to audit; name one, as in `train: train.py:train`")
    train = loops["train"]
    determinism: Determinism = "off" if config.deterministic == core.Determinism.OFF else "strict"
    return Setup(config, train, loops.get("reference", train), device, backend, determinism)


def _as_yaml(values: dict[str, Any], origin: str) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, (torch.device, os.PathLike)):
            return str(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, (Mapping, set, frozenset)):
            return dict(value) if isinstance(value, Mapping) else list(value)
        raise TypeError(f"a {type(value).__name__} cannot be a setting")

    try:
        return json.dumps(values, default=plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{origin}: {error}") from None


def _choose_device(setting: core.Located) -> torch.device:
    text = setting.text
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = text.partition(":")
    problem = f"{setting.where or 'device'}: cannot audit on {text!r}"
    if kind not in ("cpu", "cuda") or (colon and not (index.isascii() and index.isdigit())):
        raise ConfigError(f"{problem}; use auto, cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise NoGpuError(f"{problem}: torch sees {torch.cuda.device_count()} CUDA devices")
    if not core.cuda_version():
        raise ConfigError(f"{problem}: gradaudit was built without CUDA; reinstall it with nvcc")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _choose_backend(setting: core.Located, device: torch.device) -> str:
    if setting.text == "auto":
        return "cuda_graph" if device.type == "cuda" else "replay"
    if setting.text == "cuda_graph" and device.type != "cuda":
        raise (ConfigError if torch.cuda.is_available() else NoGpuError)(
            f"{setting.where}: the backend cuda_graph needs a CUDA device, and the device is "
            f"{device}; the backend replay follows the same rules there"
        )
    return setting.text
