"""The one exception type for failures that the user can put right."""


class EagerdbgError(Exception):
    """Bad usage or unreadable input. Its message is one line that names the cause."""
