"""Failures that reach users as one line, without a traceback."""


class InputError(ValueError):
    """Bad usage or input. The message names the cause and the way out."""

    exit_code = 2


class RunError(RuntimeError):
    """Work that had begun cannot go on."""

    def __init__(self, message: str | None, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class ReadError(RunError):
    """Part of a slide cannot be read."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
