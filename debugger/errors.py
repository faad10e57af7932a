"""Our exceptions, and how to quote any other."""


class EagerdbgError(Exception):
    """Bad usage or unreadable input. Its message is one line that names the cause."""


class StoppedAtFault(BaseException):
    """Raised in the program by `--stop-on-fault`. Like KeyboardInterrupt, it passes through `except Exception`."""


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:500].encode(errors="replace").decode()
    if isinstance(error, EagerdbgError):
        return first_line
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
