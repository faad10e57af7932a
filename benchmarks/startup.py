"""How long the command takes to start, beside Python's own start."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import Settings, best, command, python, recorded
from rows import COMMAND, Row, at_most, figures

INSTANT = 0.1  # Seconds.
SCRIPTS = {
    "an empty script": "",
    "a script that imports NumPy": "import numpy",
    "a script that imports torch": "import torch",
}


def measure(settings: Settings) -> Iterator[Row]:
    repeats = 3 * settings.repeats  # The differences are small, and most of the runs are short.
    ours, bare = best(repeats, command, "--help").seconds, best(repeats, python, "-c", "pass").seconds
    target = at_most(ours, INSTANT, unit="s")
    yield Row("--help", COMMAND, "", figures(ours, "s"), "python -c pass", figures(bare, "s"), [target])
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        for name, source in SCRIPTS.items():
            script.write_text(source)
            ours, plain = (best(repeats, launch, script).seconds for launch in (recorded, python))
            target = at_most(ours - plain, INSTANT, "adds", "s")
            yield Row("run, start-up", COMMAND, name, figures(ours, "s"), "python", figures(plain, "s"), [target])
        demo = best(settings.repeats, lambda: command("demo", "-o", tempfile.mkdtemp(dir=folder)))
        yield Row("demo", COMMAND, "", figures(demo.seconds, "s"))
