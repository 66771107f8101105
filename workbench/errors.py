"""The one error type and the one warning type that users meet."""

import warnings


class WorkbenchError(Exception):
    """Bad input or an impossible request. The message names the cause and the remedy."""


class PassingError(WorkbenchError):
    """The same command may succeed later, so unfinished work is kept."""


class WorkbenchWarning(UserWarning):
    """The work went on, but not quite as asked."""


def warn(message: str) -> None:
    warnings.warn(message, WorkbenchWarning, stacklevel=3)
