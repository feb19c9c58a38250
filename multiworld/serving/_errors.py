"""The errors of a call to a pipeline."""


class ServingError(RuntimeError):
    """A call got no result.

    Attributes:
        stage: The stage that is to blame, or None if that is not known.
    """

    def __init__(self, message: str, stage: int | None = None) -> None:
        super().__init__(message)
        self.stage = stage


class StageError(ServingError):
    """A stage's function raised, or a payload or session was refused. The message has the cause."""


class GivenUpError(ServingError):
    """Too many replicas were lost while they had this request, or a stream cannot be resumed."""


class SessionLostError(ServingError):
    """A replica that held a session's state is gone. Repeat the session's calls in a new one."""


class DeadlineError(ServingError, TimeoutError):
    """The call's timeout passed. `stage` is set if a stage had no replica."""


# Pickles and tracebacks must name the public module, so that this private one can move.
for _public in ServingError, StageError, GivenUpError, SessionLostError, DeadlineError:
    _public.__module__ = "multiworld.serving"
