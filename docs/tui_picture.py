"""Records examples/siamese.py, and draws the browser's first screen on it as tui.svg.

python docs/tui_picture.py
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from eagerdbg.tui.app import BrowserApp

DOCS = Path(__file__).resolve().parent
SIZE = 164, 45


async def draw(trace: Path) -> str:
    app = BrowserApp(trace)
    async with app.run_test(size=SIZE) as pilot:
        idle_turns = 0
        while idle_turns < 5:
            await pilot.pause(0.1)
            idle_turns = idle_turns + 1 if app.browser.shared.jobs.idle else 0
        svg = app.export_screenshot(title="eagerdbg tui", simplify=True)
    return re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)  # It must load no font from the web.


if __name__ == "__main__":
    os.chdir(DOCS.parent)  # The screen shows paths relative to this.
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "siamese")
        subprocess.run([sys.executable, "-m", "eagerdbg", "run", "-o", trace, "examples/siamese.py"], check=True)
        (DOCS / "tui.svg").write_text(asyncio.run(draw(trace)), encoding="utf-8")
