"""Runs functions and modules under torch.compile."""

import json
from collections.abc import Callable
from typing import Any

import torch

from gradaudit._backends.backend import Backend
from gradaudit._errors import ConfigError


class CompileBackend(Backend):
    mode: str | None = None

    def capture(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        setting = self.config.compile
        self.used_compile_setting = True
        arguments = json.loads(setting.text) if setting else {}
        if self.mode and arguments.get("options"):
            # torch.compile takes a mode or options, and this mode stands for one option.
            arguments["options"].setdefault("triton.cudagraphs", True)
        elif self.mode and not arguments.get("mode"):
            arguments["mode"] = self.mode
        try:
            compiled: Callable[..., Any] = torch.compile(function, **arguments)
        except (RuntimeError, TypeError, ValueError) as error:
            if setting is None:
                raise
            raise ConfigError(f"{setting.where}: {str(error).splitlines()[0]}") from None
        return compiled


class ReduceOverheadBackend(CompileBackend):
    mode = "reduce-overhead"

    def limits(self) -> list[str]:
        on_cpu = self.device.type == "cpu"
        return ["on a CPU, reduce-overhead makes no CUDA graphs"] if on_cpu else []
