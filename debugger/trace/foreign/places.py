"""Works out each foreign op's stack, phase, step and forward op from the frames that TensorFlow recorded."""

import itertools
import re
from typing import NamedTuple

from eagerdbg.log.entries import Frame, Site, Stack
from eagerdbg.log.layout import Owner
from eagerdbg.trace import model
from eagerdbg.trace.foreign.ops import Key, Op, writes_variable
from eagerdbg.vocabulary import common_name

_BACKWARD_FILES = re.compile(r"[/\\](imperative_grad|gradients_util)\.py$")
_OPTIMIZER_FILES = re.compile(r"optimizer\w*(\.py$|[/\\])")
_DERIVATIVE = re.compile(r"_(\w+Grad)")
_REMEMBERED_OPERANDS = 1 << 18


class Place(NamedTuple):
    stack: Stack
    lines: tuple[int, ...]  # From the outermost frame in.
    phase: str
    derivative: str


class Places:
    def __init__(self, frames: dict[str, model.Frame]) -> None:
        self.step = 0
        self.unresolved = False  # Some op names a frame that the dump lacks.
        self._ids = itertools.count(1)
        self._unknown = Frame(0, "<no stack>", 0, "", Owner.FRAMEWORK)
        self._frames = {
            key: Frame(number, frame.file, frame.line, frame.function, frame.owner)
            for number, (key, frame) in enumerate(frames.items(), 1)
        }
        self._places: dict[tuple[str, ...], Place] = {}
        self._sites: dict[tuple[object, ...], Site] = {}
        self._forward_ops: dict[tuple[str, Key], tuple[int, Stack]] = {}  # By common name, and an operand or result.
        self._last_derivative = ""  # By common name.
        self._last_link: tuple[int, Stack] | None = None
        self._differentiated = False
        self._updated_at: tuple[int, ...] | None = None

    def at(self, frame_ids: tuple[str, ...]) -> Place:
        place = self._places.get(frame_ids)
        if place is None:
            frames = tuple(self._frames[key] for key in frame_ids if key in self._frames)
            self.unresolved |= len(frames) < len(frame_ids)
            stack = Stack(next(self._ids), None, frames or (self._unknown,), "")
            place = self._places[frame_ids] = Place(stack, tuple(frame.line for frame in frames), *_phase(frames))
        return place

    def enter(self, index: int, op: Op) -> tuple[Site, int | None]:
        """The op's site, and the index of the forward op that it differentiates. Also moves `step` on."""
        place, updates = self.at(op.frames), writes_variable(op.op_type)
        phase = "optimizer" if updates and self._differentiated and place.phase == "forward" else place.phase
        is_call = op.graph_id and not op.name
        if not is_call:  # A call comes after its graph's ops, and says nothing of their order.
            self._follow_steps(place, phase, updates)
        forward, forward_stack = self._link(index, op, place) or (None, None)
        key = op.op_type, phase, place.stack, forward_stack, place.derivative, op.graph_id
        if key not in self._sites:
            self._sites[key] = Site(next(self._ids), *key)
        return self._sites[key], forward

    def _follow_steps(self, place: Place, phase: str, updates: bool) -> None:
        """A step ends when, after a backward pass and an update, the program is back at a line above that update."""
        if self._updated_at is not None and phase == "forward" and place.lines < self._updated_at:
            self.step += 1
            self._differentiated, self._updated_at = False, None
        self._differentiated |= phase == "backward"
        if updates and self._differentiated:
            self._updated_at = min(place.lines, self._updated_at or place.lines)

    def _link(self, index: int, op: Op, place: Place) -> tuple[int, Stack] | None:
        """A derivative gives itself away by using an operand or a result of its forward op."""
        if place.phase == "forward":
            if len(self._forward_ops) > _REMEMBERED_OPERANDS:
                self._forward_ops.clear()
            name = common_name(op.op_type)
            for key in (*op.inputs, *op.outputs):
                self._forward_ops[name, key] = index, place.stack
            self._last_derivative = ""
        elif place.derivative:
            name = common_name(place.derivative.removesuffix("Grad"))
            links = (self._forward_ops[name, key] for key in op.inputs if (name, key) in self._forward_ops)
            self._last_link = next(links, self._last_link if name == self._last_derivative else None)
            self._last_derivative = name
            return self._last_link
        return None


def _phase(frames: tuple[Frame, ...]) -> tuple[str, str]:
    """With the name of the derivative, if it is in one."""
    framework = [frame for frame in frames if frame.owner is Owner.FRAMEWORK]
    if any(_BACKWARD_FILES.search(frame.file) for frame in framework):
        derivatives = (_DERIVATIVE.fullmatch(frame.function) for frame in framework)
        return "backward", next((match[1] for match in derivatives if match), "")
    applies = any(_OPTIMIZER_FILES.search(frame.file) and "apply" in frame.function for frame in framework)
    return "optimizer" if applies else "forward", ""
