"""What lower layers raise. The command line shows the message and exits with `exit_status`."""

from os import PathLike
from typing import Any


class LmcliError(Exception):
    """A failure that a sentence or two explains: the cause, then the way out."""

    exit_status = 1

    def __init__(self, message: str, path: str | PathLike[str] | None = None, line: int | None = None):
        self.cause = message
        self.path = None if path is None else str(path)
        self.line = line
        place = ", ".join(part for part in (self.path, line and f"line {line}") if part)
        super().__init__(f"{place}: {message}" if place else message)


class InputError(LmcliError):
    """Bad usage or bad input: the user can mend it."""

    exit_status = 2


class Interrupted(LmcliError):
    """A signal ended the work. The exit status is the shell's: 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int):
        super().__init__(message)
        self.exit_status = 128 + signal_number


def describe(error: LmcliError) -> dict[str, Any]:
    """An error as JSON, to cross from one process to another; `rebuild` is the inverse."""
    return {"cause": error.cause, "path": error.path, "line": error.line, "exit_status": error.exit_status}


def rebuild(described: dict[str, Any]) -> LmcliError:
    status = described["exit_status"]
    if status > 128:
        return Interrupted(described["cause"], status - 128)
    kind = InputError if status == InputError.exit_status else LmcliError
    return kind(described["cause"], described["path"], described["line"])
