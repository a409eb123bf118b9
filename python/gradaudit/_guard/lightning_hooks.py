"""The hooks of Lightning's callback, for both of its packages."""

from collections.abc import Callable
from typing import Any

from gradaudit._guard.policy import warn
from gradaudit._guard.trainers import TrainerGuard
from gradaudit._run.snapshot.objects import Reach

_UNSUPPORTED = {"DeepSpeedStrategy": "DeepSpeed", "FSDPStrategy": "FSDP1"}


class LightningHooks(TrainerGuard):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._end()
        for kind in type(trainer.strategy).__mro__:
            if refusal := _UNSUPPORTED.get(kind.__name__):
                warn(f"this run is not guarded, since the state of {refusal} could not be put back")
                return
        if module.automatic_optimization:
            self._begin(trainer.global_step, _call, [module])
        else:
            step = trainer.strategy.training_step
            self._begin(trainer.global_step, step, [module, *trainer.optimizers])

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
            return self._check(step, reach, *args, **kwargs)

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
