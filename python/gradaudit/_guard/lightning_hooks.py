"""The hooks of Lightning's callback, for both of its packages."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from gradaudit._errors import ConfigError
from gradaudit._guard.trainers import TrainerGuard
from gradaudit._run.snapshot.objects import Reach

_MOST_MICRO_BATCHES = 64
_UNSUPPORTED = {"DeepSpeedStrategy": "DeepSpeed", "FSDPStrategy": "FSDP1"}


class LightningHooks(TrainerGuard):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._end()
        for kind in type(trainer.strategy).__mro__:
            if refusal := _UNSUPPORTED.get(kind.__name__):
                self._refuse(refusal)
                return
        steps: tuple[Callable[..., Any], ...]
        if module.automatic_optimization:
            steps, watch = (_call, _call_with_backward), [module]
        else:
            steps, watch = (trainer.strategy.training_step,) * 2, [module, *trainer.optimizers]
        fast, reference = (_named_as(module.training_step, step) for step in steps)
        self._begin(trainer.global_step, fast, reference, watch)
        self._checks_without_update = 0

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if not self._is_due(step := trainer.global_step):
            return
        self._release()
        strategy = trainer.strategy
        update = strategy.optimizer_step
        # The loop has the logged values and the counts of progress.
        changes = trainer.fit_loop, trainer.callbacks, strategy.precision_plugin

        def stepping(*args: Any, **kwargs: Any) -> Any:
            reach = Reach((*changes, trainer.lr_scheduler_configs), (self,))
            result = self._check(step, reach, *args, **kwargs)
            # Nothing tells beforehand which micro-batch makes the update.
            has_updated = trainer.global_step > step
            self._checks_without_update = 0 if has_updated else self._checks_without_update + 1
            if self._checks_without_update % _MOST_MICRO_BATCHES:
                self.check_next()
            return result

        def updating(optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
            def checking() -> Any:
                if not self._is_due(step):  # LBFGS calls it many times.
                    return closure()
                reach = Reach((*changes, getattr(closure, "__dict__", {})), (self, optimizer))
                return self._check(step, reach, closure)

            return update(optimizer, checking, *args, **kwargs)

        if module.automatic_optimization:
            self._intercept(strategy, "optimizer_step", updating)
        else:
            self._intercept(strategy, "training_step", stepping)

    def on_train_end(self, *_: Any) -> None:
        self._end()

    def on_exception(self, *_: Any) -> None:
        self._end()


def _call(closure: Callable[[], Any]) -> Any:
    return closure()


def _call_with_backward(closure: Callable[[], Any]) -> Any:
    if (loss := closure()) is None:
        raise ConfigError("training_step returned None, so there was no backward")
    return loss


def _named_as(users: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
    """For the reports."""
    return wraps(users)(lambda *args, **kwargs: step(*args, **kwargs))
