"""check the installation, with a tiny audit on each device"""

import argparse
import os
import platform
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradaudit


def configure(_parser: argparse.ArgumentParser) -> None:
    pass


def main(_arguments: argparse.Namespace) -> int:
    print(f"gradaudit {gradaudit.__version__} on Python {platform.python_version()}")
    if not (_check("torch", _torch) and _check("extension", _extension)):
        return 1
    import torch

    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    results = [_check("GPU", _gpu)] if "cuda" in devices else []
    if not results:
        _tell("GPU", "torch sees none; audits use the replay backend on the CPU")
    _tell("compiler", _compiler())
    results += [_check(f"{device} audit", partial(_tiny_audits, device)) for device in devices]
    return 0 if all(results) else 1


def _check(label: str, check: Callable[[], str]) -> bool:
    try:
        healthy, text = True, check()
    except Exception as error:
        healthy, text = False, str(error)
    _tell(label, text, "ok" if healthy else "FAIL")
    return healthy


def _tell(label: str, text: str, status: str = "") -> None:
    """A line without a status is a fact that decides nothing."""
    print(f"  {status:<5} {label:<11} {text}")


def _torch() -> str:
    import torch

    return str(torch.__version__)


def _extension() -> str:
    from gradaudit._native import core
    from gradaudit._native.shims import shim

    major, minor = divmod(core.cuda_version() // 10, 100)
    devices = f"with CUDA {major}.{minor}" if major else "for the CPU alone"
    return f"built {devices}; its shim is in {Path(shim.__file__).parent}"


def _gpu() -> str:
    import torch

    return torch.cuda.get_device_name()


def _compiler() -> str:
    found = shutil.which(os.environ.get("CXX", "g++"))
    return found or "there is no g++, so torch.compile's default backend cannot run on the CPU"


def _tiny_audits(device: str) -> str:
    right = gradaudit.audit(partial(_loop, decay=1.0), device=device)
    right.assert_ok()
    wrong = gradaudit.audit(partial(_loop, decay=0.5), device=device)
    if wrong.verdict != "fail":
        raise RuntimeError(f"a frozen learning rate went unnoticed:\n{wrong}")
    return "a correct loop passes, and a frozen learning rate fails"


def _loop(run: Any, decay: float) -> None:
    import torch

    model = torch.nn.Linear(4, 2, device=run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)

    @run.capture  # type: ignore[untyped-decorator]
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(5):
        with run.step():
            step(torch.randn(8, 4, device=run.device))
            optimizer.param_groups[0]["lr"] *= decay
