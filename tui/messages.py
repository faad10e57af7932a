"""What a view may ask of the app."""

from dataclasses import dataclass
from pathlib import Path

from textual.message import Message


@dataclass
class GoTo(Message):
    """Show this execution in the table of ops."""

    index: int
    process: Path | None = None  # Its folder, if it may not be the one on show.


@dataclass
class OpenTensor(Message):
    """Show this tensor of the selected execution."""

    tensor: int


@dataclass
class OpenView(Message):
    name: str
