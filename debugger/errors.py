"""The one exception type for failures that the user can put right, and how to quote any other."""


class EagerdbgError(Exception):
    """Bad usage or unreadable input. Its message is one line that names the cause."""


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:500].encode(errors="replace").decode()
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
