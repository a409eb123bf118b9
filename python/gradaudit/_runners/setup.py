"""Turns a config, settings and loops into all that a run needs."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gradaudit._errors import ConfigError, NoGpuError
from gradaudit._native import core
from gradaudit._run.anchors import Store
from gradaudit._runners.loading import load_loop
from gradaudit._runners.scripts.script import Script
from gradaudit._torch.internals import own_rank

SCRATCH_VARIABLE = "_GRADAUDIT_SCRATCH"  # For ranks, which may be killed before they tidy up.

Loop = Callable[[Any], object] | Script
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
Determinism = Literal["strict", "where possible", "off"]


@dataclass(frozen=True)
class Setup:
    """What all runs share. A script's process gets a copy."""

    config: core.Config
    device: torch.device
    backend: str  # Never "auto".
    determinism: Determinism
    rank: int
    scratch: Path  # A temporary folder, for anchors and for the files that a script writes.
    anchors: Store


class Loops(NamedTuple):
    train: Loop
    reference: Loop

    def of(self, plan: core.RunPlan) -> Loop:
        return self.reference if plan.role == core.Role.REFERENCE else self.train


def prepare(
    source: ConfigSource, settings: Mapping[str, Any], stack: ExitStack
) -> tuple[Setup, Loops]:
    """`settings` win over the config. `stack` undoes what importing the loops changes."""
    config = core.Config()
    folder = Path(source).absolute().parent if isinstance(source, (str, os.PathLike)) else None
    given = read_config(source, settings, config)
    loops: dict[str, Loop] = {key: loop for key, loop in given.items() if callable(loop)}

    device = _choose_device(config.device)
    backend = _choose_backend(config.backend, device)
    for key, target in (("train", config.train), ("reference", config.reference)):
        if target is not None:
            loops[key] = load_loop(
                target, folder if folder and key not in given else Path.cwd(), stack
            )
    if "train" not in loops:
        prefix = f"{source}: " if isinstance(source, (str, os.PathLike)) else ""
        raise ConfigError(f"{prefix}no loop to audit; name one, as in `train: train.py:train`")
    train = loops["train"]
    determinism: Determinism = "off" if config.deterministic == core.Determinism.OFF else "strict"
    folders = tempfile.TemporaryDirectory(prefix="gradaudit-", dir=os.getenv(SCRATCH_VARIABLE))
    scratch = Path(stack.enter_context(folders))
    anchors = Store(scratch, is_of_one_process=all(map(callable, loops.values())))
    stack.callback(anchors.close)
    setup = Setup(config, device, backend, determinism, own_rank(), scratch, anchors)
    return setup, Loops(train, loops.get("reference", train))


def read_config(
    source: ConfigSource, settings: Mapping[str, Any], config: core.Config
) -> dict[str, Any]:
    """Adds both to `config`. Returns the loops that come from no file, functions among them."""
    layers = [("settings", settings)]
    if isinstance(source, Mapping):
        layers.insert(0, ("config", source))
    elif isinstance(source, (str, os.PathLike)):
        config.read_file(source)
    elif source is not None:
        raise ConfigError(f"config must be a path or a mapping; got {type(source).__name__}")
    given: dict[str, Any] = {}
    for origin, layer in layers:
        loops = {key: layer[key] for key in ("train", "reference") if key in layer}
        given.update(loops)
        functions = {key: None for key, loop in loops.items() if callable(loop)}
        config.read_settings(_as_yaml({**layer, **functions}, origin), origin)
    return given


def _as_yaml(values: dict[str, Any], origin: str) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, (torch.device, os.PathLike)):
            return str(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, (Mapping, set, frozenset)):
            return dict(value) if isinstance(value, Mapping) else list(value)
        raise TypeError(f"a {type(value).__name__} cannot be a setting")

    entries = []
    for key, value in values.items():
        try:
            entries.append(json.dumps({key: value}, default=plain, ensure_ascii=False)[1:-1])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{origin}: {error} (under {key})") from None
    return f"{{{', '.join(entries)}}}"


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
        raise ConfigError(
            f"{problem}: gradaudit was built without CUDA. Use `device: cpu`, or install it again "
            "without GRADAUDIT_CUDA=OFF, and with pip's --force-reinstall --no-deps --no-cache-dir"
        )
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
