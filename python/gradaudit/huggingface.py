"""The guard for Hugging Face's Trainer."""

import sys
import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from gradaudit._errors import ConfigError
from gradaudit._guard.trainers import TrainerGuard
from gradaudit._run.snapshot.objects import Reach

__all__ = ["GuardCallback"]


class GuardCallback(TrainerGuard, TrainerCallback):  # type: ignore[misc]
    """Holds the forward and backward of a step's first micro-batch against eager's."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
        trainer = self._trainer()
        if refusal := _refusal(trainer):
            self._refuse(refusal)
        else:
            step = trainer.training_step  # In the reference, compiled code runs eagerly.
            self._begin(state.global_step, step, step, [trainer.model])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_due(state.global_step):
            return
        trainer = self._trainer()

        def checking(*args: Any, **kwargs: Any) -> Any:
            data = trainer.train_dataset, trainer.eval_dataset
            # A subclass may keep counts and metrics, and no micro-batch makes an update.
            reach = Reach((vars(trainer),), (trainer.optimizer, trainer.lr_scheduler, self, *data))
            return self._check(state.global_step, reach, *args, **kwargs)

        self._intercept(trainer, "training_step", checking)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def _trainer(self) -> Any:
        """No event is given it."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_method = frame.f_code.co_name == "train"
            if is_method and isinstance(trainer := frame.f_locals.get("self"), Trainer):
                return trainer
        raise ConfigError("this callback works only within the train method of a Trainer")


def _refusal(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        return "FSDP1"
    return "an optimizer that updates in the backward" if "lomo" in trainer.args.optim else None
