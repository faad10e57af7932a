"""Text to and from people. What comes from a trace is untrusted, and has to stay text wherever it is shown."""

import json
import math
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from eagerdbg.errors import EagerdbgError

_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters are spelled out, so that they cannot move the cursor or reorder the line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    """Whatever we say that is not a result: one line on stderr."""
    print(f"eagerdbg: {printable(message)}\n", end="", file=sys.stderr)  # In one write: ranks share it.


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they are the strings "NaN", "Infinity" and "-Infinity"."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_spelled(value))


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_spelled(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_path(path: str) -> str:
    """Relative to the working directory, if it is inside it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def short_device(name: str) -> str:
    """TensorFlow names the job and the task of a device even when there is only this machine."""
    return name.removeprefix("/job:localhost/replica:0/task:0/device:")


def user_path(path: str | os.PathLike[str]) -> Path:
    """A shell leaves `~` alone in quotes and after `=`. One that names no user is part of the name."""
    return Path(os.path.expanduser(path))


def parse_choice(kind: str, text: str, choices: Collection[str]) -> str:
    """In any letter case, and with `_` for `-`."""
    choice = text.strip().lower().replace("_", "-")
    if choice not in choices:
        raise EagerdbgError(f"unknown {kind} {text!r}: choose from {', '.join(choices)}")
    return choice


def small_number(text: str) -> int | None:
    """The number that some digits from a trace spell, if they are few enough for any field to hold it."""
    return int(text) if text.isdecimal() and len(text) < 10 else None


def parse_steps(text: str) -> tuple[int, int]:
    """`7`, or `A:B` with B excluded and either side optional."""
    match = re.fullmatch(r"(\d{1,9})|(\d{0,9}):(\d{0,9})", re.sub(r"\s", "", text))
    if not match:
        raise EagerdbgError(f"{text!r} is not a step or a range of steps such as 10:20")
    if match[1]:
        return int(match[1]), int(match[1]) + 1
    return int(match[2] or 0), int(match[3] or 2**32 - 1)
