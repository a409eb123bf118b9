"""Keeps a script's process from starting a job in an experiment tracker."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_VARIABLES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "DVC_STUDIO_OFFLINE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "WANDB_MODE": "disabled",
}


def keep_trackers_local(folder: Path) -> None:
    """MLflow cannot be turned off, and writes into `folder`."""
    store = (folder / "mlflow").as_uri()
    os.environ.update(_VARIABLES, MLFLOW_TRACKING_URI=store)
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI", "MLFLOW_RUN_ID"):
        os.environ.pop(name, None)
    # What a script passes to these two wins over the variables.
    redirect = partial(_redirect_mlflow, store=store)
    sys.meta_path.insert(0, _AfterImport({"wandb": _disable_wandb, "mlflow": redirect}))


def _disable_wandb(wandb: Any) -> None:
    init = wandb.init

    @wraps(init)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = disabled


def _redirect_mlflow(mlflow: Any, store: str) -> None:
    mlflow.set_tracking_uri(store)
    for home in (mlflow, mlflow.tracking):
        home.set_tracking_uri = home.set_registry_uri = lambda uri: None
    construct = mlflow.tracking.MlflowClient.__init__
    mlflow.tracking.MlflowClient.__init__ = lambda client, *_, **__: construct(client)


class _AfterImport:
    def __init__(self, changes: dict[str, Callable[[Any], None]]) -> None:
        self._changes = changes

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._changes else None
        if spec is None or spec.loader is None:  # As for a folder of logs with that name.
            return None
        execute = spec.loader.exec_module

        def executing(module: ModuleType) -> None:
            execute(module)
            self._changes[name](module)

        spec.loader.exec_module = executing  # type: ignore[method-assign]
        return spec
