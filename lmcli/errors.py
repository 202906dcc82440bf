"""What lower layers raise. The command line shows the message and exits with `exit_status`."""

from os import PathLike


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
