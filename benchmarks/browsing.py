"""How fast `eagerdbg tui` opens, answers keys and fills its tabs, on a tiny trace and on one of ten million ops."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

import traces
from measuring import Settings
from rows import BROWSER, Row, at_most, counts, figures
from terminal import Terminal
from traces import MILLION, TEN_MILLION, TINY, length

from eagerdbg.modes import Mode

FRAME, FILTER, MEGABYTES = 17, 500, 500  # The most milliseconds for a key and for a filter, and the most memory.
PAGE_UP, ESCAPE = "\x1b[5~", "\x1b"
FILTERS = ["op:log", "phase:backward", "module:blocks.3 step:100:", "nonfinite", "mm", "where num_inputs > 1"]

# What the screen shows once it has answered.
ROWS = r"index +step +phase"
CURSOR = r"▶. +\d+ +\d+ "
VERDICT = r"the cause, link 1"
CHARTS = "activation RMS in step"

Timings = dict[str, tuple[list[float], float | None]]  # By name: the seconds of each try, and the most milliseconds.


def measure(settings: Settings) -> Iterator[Row]:
    tiny, long = traces.faulty(settings, TINY), traces.faulty(settings, TEN_MILLION)
    presses = 2 if settings.quick else 20
    yield from opening(tiny, long, settings.repeats)
    yield from keys_and_filters(tiny, long, presses)
    yield from tabs(settings)
    yield while_analysing(long, presses)
    yield from without_index(long, presses)


def timing_row(feature: str, folders: Sequence[Path], tries: Sequence[list[float]], limit: float | None = None) -> Row:
    """The median of the tries on each trace. The limit is for the last trace."""
    medians = [1e3 * median(seconds) for seconds in tries]
    slowest = f" (slowest of {len(tries[-1])}: {figures(1e3 * max(tries[-1]), 'ms')})" if len(tries[-1]) > 1 else ""
    targets = [at_most(medians[-1], limit, unit="ms")] if limit else []
    return Row(feature, BROWSER, counts([*map(length, folders)]), figures(medians, "ms") + slowest, targets=targets)


def memory_row(feature: str, trace: Path, megabytes: float) -> Row:
    target = at_most(megabytes, MEGABYTES, unit="MB")
    return Row(f"{feature}: peak memory", BROWSER, counts(length(trace)), figures(megabytes, "MB"), targets=[target])


def opening(tiny: Path, long: Path, repeats: int) -> Iterator[Row]:
    first_screens, verdicts = {tiny: [], long: []}, {tiny: [], long: []}
    for trace in [tiny, long] * repeats:
        with closing(Terminal(trace)) as terminal:
            first_screens[trace].append(terminal.wait_for(ROWS))
            verdicts[trace].append(terminal.wait_for(VERDICT))
    target = at_most(median(first_screens[long]) / median(first_screens[tiny]), 1.5, "long over tiny")
    yield timing_row("first screen", [tiny, long], [*first_screens.values()])._replace(targets=[target])
    yield timing_row("cursor on the cause", [tiny, long], [*verdicts.values()])


def keys_and_filters(tiny: Path, long: Path, presses: int) -> Iterator[Row]:
    (on_tiny, _), (on_long, megabytes) = browse(tiny, presses), browse(long, presses)
    for name, (seconds, limit) in on_long.items():
        yield timing_row(name, [tiny, long], [on_tiny[name][0], seconds], limit)
    yield memory_row("keys, filters and charts", long, megabytes)


def browse(trace: Path, presses: int) -> tuple[Timings, float]:
    """The timings of one sitting, and its peak memory."""
    timings: Timings = {}
    with closing(Terminal(trace)) as terminal:

        def press_in_turn(keys: Sequence[str], answer: str) -> list[float]:
            return [terminal.press(keys[turn % len(keys)], answer) for turn in range(presses)]

        terminal.wait_for(VERDICT)
        for name, keys in [("last and first row", "gG"), ("up a line", "k"), ("up a page", [PAGE_UP])]:
            timings[f"key: {name}"] = press_in_turn(keys, CURSOR), FRAME
        timings["key: up a line, until the details show"] = press_in_turn("k", r"#\d+ aten"), None
        for text in FILTERS:
            terminal.press("/", "filter")
            pasted = f"\x1b[200~{text}\x1b[201~"  # So that the time is that of one query.
            timings[f"filter: {text}"] = [terminal.press(pasted, r"of [\d,]+ ops")], FILTER
            terminal.press(ESCAPE, "flow")
        terminal.press("3", CHARTS)
        timings["key: a step in the charts"] = press_in_turn("hl", "loss in step"), None
        return timings, terminal.peak_megabytes


def tabs(settings: Settings) -> Iterator[Row]:
    """Each is opened in a browser of its own, on traces that have something to show in it."""
    made_up = [traces.faulty(settings, ops) for ops in (TINY, TEN_MILLION)]
    with_values = [traces.of_program(settings, "numpy_fault", ops) for ops in (TINY, MILLION)]
    with_graphs = [traces.of_program(settings, "engine_calls", ops) for ops in (TINY, 100_000)]
    for name, key, answer, folders, first_screen in [
        ("Run", "1", r"complete", made_up, VERDICT),
        ("Steps", "3", CHARTS, made_up, VERDICT),
        ("Tensor", "4", r"histogram", with_values, VERDICT),
        ("Graph", "5", r"\d+ instructions", with_graphs, r"healthy"),
        ("Lint", "6", r"unstable formulas? in", made_up, VERDICT),
        ("Replay", "7", r"replayed ops", with_values, VERDICT),
        ("Memory", "8", r"timeline", made_up, VERDICT),
    ]:
        tries = []
        for trace in folders:
            with closing(Terminal(trace)) as terminal:
                terminal.wait_for(first_screen)
                tries.append([terminal.press(key, answer)])
        yield timing_row(f"{name} tab", folders, tries)
        if folders is made_up:
            yield memory_row(f"{name} tab", folders[-1], terminal.peak_megabytes)

    plain, tries = [], []
    for ops in (TINY, MILLION):
        a, b = (traces.healthy(settings, ops, Mode.FULL_HEALTH, parting) for parting in (False, True))
        with closing(Terminal(a, b)) as terminal:
            tries.append([terminal.wait_for(" · differs")])
        plain.append(a)
    yield timing_row("Diff tab, from the start", plain, tries)


def while_analysing(long: Path, presses: int) -> Row:
    with closing(Terminal(long)) as terminal:
        terminal.wait_for(VERDICT)
        terminal.press("8", "Finding the peak|timeline")
        terminal.press("2", ROWS, settle=0)
        seconds = [terminal.press("k", CURSOR, settle=0.05) for _ in range(presses)]
    return timing_row("key: up a line, while Memory is computed", [long], [seconds])


def without_index(long: Path, presses: int) -> Iterator[Row]:
    with traces.unindexed(long) as folder, closing(Terminal(folder)) as terminal:
        terminal.wait_for(ROWS)
        keys = [terminal.press("j", CURSOR, settle=0.05) for _ in range(presses)]
    with traces.unindexed(long) as folder, closing(Terminal(folder)) as terminal:
        first_rows, verdict = terminal.wait_for(ROWS), terminal.wait_for(VERDICT)
    yield timing_row("no index: first rows", [long], [[first_rows]])
    yield timing_row("no index: a key while it indexes", [long], [keys])
    yield timing_row("no index: the verdict", [long], [[verdict]])
    yield memory_row("no index", long, terminal.peak_megabytes)
