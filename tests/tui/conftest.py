"""Drives the browser by keys, without a terminal."""

import asyncio
import contextlib
import inspect
import shutil

import pytest
from support import ROOT
from textual import events

from eagerdbg.tui.app import BrowserApp


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.browser = pilot, pilot.app, pilot.app.browser
        self.shared = self.browser.shared

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def screen(self):
        return "\n".join(self.lines)

    @property
    def index(self):
        return self.shared.index

    @property
    def tab(self):
        return self.browser.view.NAME

    @property
    def cursor_line(self):
        return next(line for line in self.lines if "▶" in line)

    async def settle(self):
        """Until no job is running and nothing has changed for two turns."""
        still, last = 0, None
        while still < 2:
            await self.pilot.pause(0.002)
            now = self.screen if self.shared.jobs.idle else None
            still, last = still + 1 if now is not None and now == last else 0, now

    async def wait_until(self, condition):
        for _ in range(1200):
            if condition():
                return await self.settle()
            await asyncio.sleep(0.05)
        raise AssertionError(f"it never happened:\n{self.screen}")

    def send(self, *keys):
        """With no pause between them, as from a fast typist."""
        for key in keys:
            character = " " if key == "space" else key if len(key) == 1 else None
            self.app.post_message(events.Key(_KEY_NAMES.get(key, key), character))

    async def press(self, *keys):
        for key in keys:
            self.send(key)
            await self.settle()

    async def enter(self, key, text):
        """Open a prompt, type and press enter."""
        self.send(key, *text)
        await self.settle()
        await self.press("enter")

    async def click(self, text):
        y, line = next((y, line) for y, line in enumerate(self.lines) if text in line)
        await self.pilot.click(offset=(line.index(text), y))
        await self.settle()


_KEY_NAMES = {
    "/": "slash",
    ":": "colon",
    "?": "question_mark",
    ",": "comma",
    ".": "full_stop",
    "[": "left_square_bracket",
    "]": "right_square_bracket",
    " ": "space",
}


@pytest.fixture
def browse(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)

    @contextlib.asynccontextmanager
    async def browse(path, size=(80, 24), settled=True, **options):
        async with BrowserApp(path, **options).run_test(size=size) as pilot:
            user = User(pilot)
            if settled:
                await user.settle()
            yield user
            for crash in user.shared.jobs.crashes:
                raise crash

    return browse


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return shutil.copytree(ROOT / "sample_traces", tmp_path_factory.mktemp("tui") / "samples")
