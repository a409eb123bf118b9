"""The guard for the Trainer of `pytorch_lightning`."""

from pytorch_lightning import Callback

from gradaudit._guard.lightning_hooks import LightningHooks

__all__ = ["GuardCallback"]


class GuardCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Holds the forward and backward of a step's last micro-batch against eager's."""
