"""Stacks are right however the program calls its functions, and whoever else is looking at its frames."""

import sys
import traceback

import pytest
import torch
from support import record_source

import eagerdbg
from eagerdbg.recorder.stacks import Stacks


def here(stacks):
    """The caller's stack as we capture it, and as Python reports it."""
    frame = sys._getframe(1)
    captured = [(each.file, each.line) for each in stacks.capture(frame).outwards()]
    return captured, [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]


@pytest.fixture
def stacks():
    made = Stacks()
    yield made
    made.unmark()


def test_a_generator_has_the_stack_of_whoever_resumed_it(stacks):
    def produce():
        while True:
            yield here(stacks)

    source = produce()
    first = next(source)
    second = (lambda: next(source))()
    assert first[0] == first[1] != second[0] == second[1]


def test_recursion_and_repeated_calls(stacks):
    def descend(depth):
        before = here(stacks)
        deeper = descend(depth - 1) + descend(depth - 2) if depth > 0 else []
        return [before, *deeper, here(stacks)]

    assert all(captured == reported for _ in range(2) for captured, reported in descend(5))


def test_one_place_is_one_stack(stacks):
    def place():
        return stacks.capture(sys._getframe())

    assert len({place() for _ in range(3)}) == 1


def test_a_debugger_sees_every_line_and_the_stacks_stay_right(stacks):
    def work():
        first = here(stacks)
        return [first, here(stacks)]

    def trace(frame, event, argument):
        if frame.f_code is work.__code__:
            lines.append(frame.f_lineno - work.__code__.co_firstlineno)
            return trace

    lines, previous = [], sys.gettrace()
    here(stacks)  # This frame is marked before the debugger starts.
    sys.settrace(trace)
    try:
        found = work()
    finally:
        sys.settrace(previous)
    assert lines == [0, 1, 2, 2]
    assert all(captured == reported for captured, reported in found)


def test_a_debugger_that_has_paused_keeps_its_frames(stacks):
    frame = sys._getframe()
    previous, frame.f_trace = frame.f_trace, print
    captured, reported = here(stacks)
    found, frame.f_trace = frame.f_trace, previous
    assert (found, captured) == (print, reported)


def test_no_mark_outlives_a_recording(tmp_path):
    before = sys._getframe().f_trace
    with eagerdbg.record(tmp_path / "trace"):
        torch.ones(1)
    assert sys._getframe().f_trace is before


def test_a_file_edited_during_the_run_is_shown_as_it_was_imported(tmp_path, monkeypatch):
    (tmp_path / "edited_later.py").write_text("def f(x):\n    return x.log()\n")
    monkeypatch.syspath_prepend(tmp_path)
    source = """
        import pathlib, torch, edited_later
        for _ in range(300):
            x = torch.ones(1)
        pathlib.Path(edited_later.__file__).write_text("# one\\n# two\\n")
        edited_later.f(x)
    """
    run = record_source(tmp_path, source)
    del sys.modules["edited_later"]
    frame = run.trace.execution(run.query(op="log")[0].index).site.stack.user_frame
    assert (frame.line, frame.code) == (2, "return x.log()")
