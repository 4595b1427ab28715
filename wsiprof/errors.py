"""Failures that reach users as one line, without a traceback."""


class InputError(ValueError):
    """Bad usage or input. The message names the cause and the way out."""


class RunError(RuntimeError):
    """Work that had begun cannot go on."""


class ReadError(RunError):
    """Part of a slide cannot be read."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
