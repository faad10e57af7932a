"""Three layouts, as plain text. To accept a change, delete the file and run the tests twice."""

import re
from pathlib import Path

import pytest

SNAPSHOTS = Path(__file__).parent / "snapshots"
_CHROME = re.compile("[─│╭╮╰╯▁▂▃▄▅▆▇]")  # Borders and scrollbars are Textual's to change.


def content(screen):
    return [words for line in screen.splitlines() if (words := _CHROME.sub(" ", line).split())]


@pytest.mark.parametrize(
    "name, trace, keys",
    [("ops", "forward-fault", ["]", "s"]), ("steps", "healthy", ["3", "right"]), ("graph", "computation", ["5", "j"])],
)
async def test_layout(browse, samples, name, trace, keys):
    async with browse(samples / trace) as user:
        await user.press(*keys)
        screen = user.screen
    snapshot = SNAPSHOTS / f"{name}.txt"
    if not snapshot.exists():
        snapshot.write_text(screen + "\n", encoding="utf-8")
        pytest.fail(f"wrote {snapshot}: look at it, then run again")
    assert content(screen) == content(snapshot.read_text(encoding="utf-8")), screen
