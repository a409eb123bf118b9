"""The exceptions that gradaudit raises, and its warning."""


class ConfigError(ValueError):
    """A bad config, or a wrong use of gradaudit."""

    __module__ = "gradaudit"


class TraceError(ConfigError):
    """A trace that is missing, damaged or too new, or that cannot be written."""

    __module__ = "gradaudit"


class GuardWarning(UserWarning):
    """A guard's check has failed, or could not be made."""

    __module__ = "gradaudit"


class RemoteError(RuntimeError):
    """A script's process, or another rank, failed. The message says all that is known."""


class InstallationError(ImportError):
    """There is no shim for this torch, and none can be built. The message says what to do."""


class OwnRanksError(ConfigError):
    """A script wants to start ranks itself. The audit starts that many, and begins again."""

    def __init__(self, ranks: int, is_of_reference: bool) -> None:
        super().__init__(ranks, is_of_reference)
        self.ranks, self.is_of_reference = ranks, is_of_reference

    def __str__(self) -> str:
        key = "reference_ranks" if self.is_of_reference else "ranks"
        return (
            f"the script starts {self.ranks} ranks itself, and {key} is another number. Let it "
            "start as many as the variable WORLD_SIZE says, or give the reference other arguments"
        )


class NoGpuError(ConfigError):
    """The settings ask for a GPU that this machine lacks, so a test may be skipped."""


class NotCapturableError(RuntimeError):
    """A backend met something that a graph cannot do. It ends the run and becomes a finding."""

    def __init__(self, message: str, fix: str, *, is_of_emulation: bool = False) -> None:
        super().__init__(message)
        self.fix = fix
        self.is_of_emulation = is_of_emulation  # Then a real graph might hold it.


class StopLoop(BaseException):
    """Ends the user's loop after the last step wanted. `except Exception` lets it through."""


class Terminated(KeyboardInterrupt):
    """By SIGTERM."""
