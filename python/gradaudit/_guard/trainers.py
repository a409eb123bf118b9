"""What the callbacks of all trainers share."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradaudit._guard.guard import Guard
from gradaudit._guard.policy import Folder, OnFailure, Policy, warn
from gradaudit._report.report import Report
from gradaudit._run.snapshot.objects import Reach
from gradaudit._torch.patching import patched


class TrainerGuard:
    """Checks the steps whose number is a multiple of `every`. It takes the settings of `guard`."""

    def __init__(
        self,
        *,
        every: int = 1000,
        on_failure: OnFailure = "warn",
        tensorboard: Folder | None = None,
        **settings: Any,
    ) -> None:
        self._policy = Policy(every, on_failure, tensorboard, settings)
        self._guard: Guard[..., Any] | None = None
        self._patch = ExitStack()
        self._due = every
        self._is_asked = False

    @property
    def reports(self) -> list[Report]:
        """Of the latest checks, oldest first."""
        return self._policy.reports

    def check_next(self) -> None:
        """Checks the next step too."""
        self._is_asked = True

    def _begin(
        self, step: int, fast: Callable[..., Any], reference: Callable[..., Any], watch: list[Any]
    ) -> None:
        self._guard = Guard(fast, reference, [("", thing) for thing in watch], self._policy)
        self._due = self._policy.multiple_after(max(step - 1, 0))

    def _refuse(self, holder: str) -> None:
        warn(f"this run is not guarded, since the state of {holder} could not be put back")

    def _is_due(self, step: int) -> bool:
        if self._guard is None or self._guard.has_given_up:
            return False
        return self._is_asked or step >= self._due

    def _check(self, step: int, reach: Reach, *args: Any, **kwargs: Any) -> Any:
        assert self._guard is not None
        self._release()
        self._due, self._is_asked = self._policy.multiple_after(step), False
        return self._guard.check_as(step, reach, *args, **kwargs)

    def _intercept(self, owner: object, name: str, checking: Callable[..., Any]) -> None:
        """Until the check begins, so that other steps run no code of ours."""
        self._release()
        self._patch.enter_context(patched(owner, name, checking))

    def _release(self) -> None:
        self._patch.close()

    def _end(self) -> None:
        self._release()
        self._guard = None
