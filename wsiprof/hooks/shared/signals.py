"""Telling the kernel's errors from the script's."""


def raise_if_scripts(error: OSError) -> None:
    """A script's alarm handler may raise TimeoutError anywhere. The kernel's have a number."""
    if error.errno is None:
        raise error
