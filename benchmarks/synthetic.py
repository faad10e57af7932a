"""Writes the trace of a transformer's training run, of any length, without computing anything.

python benchmarks/synthetic.py FOLDER 1000000 [--fault] [--mode full-health]
"""

import argparse
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

from eagerdbg.log.entries import Counts, Detail, Frame, Profile, Site, Spec, Stack, Tensor, Text
from eagerdbg.log.fileset import claim_folder
from eagerdbg.log.layout import (
    CHECKED,
    FORMAT_VERSION,
    HAS_GRADIENTS,
    HAS_LOSS,
    NAN,
    NEG_INF,
    WRITTEN,
    Arrival,
    Owner,
    Role,
)
from eagerdbg.log.writer import Writer
from eagerdbg.modes import DEFAULT_MODE, Mode
from eagerdbg.protos.debug_event_pb2 import Header

SCRIPT = "synthetic/train.py"
SOURCE = """\
def forward(self, x):
    h = self.norm(x)
    q = self.qkv(h)
    scores = q @ q.transpose(-2, -1)
    scores = scores.masked_fill(self.future, -math.inf)
    h = scores.softmax(-1) @ q
    x = x + self.out(h)
    return x + self.down(gelu(self.up(x)))

for batch in loader:
    hidden = model(batch)
    loss = -hidden.sigmoid().log().mean()
    loss.backward()
    optimizer.step()
"""
LOADER_LINE, MODEL_LINE, FAULT_LINE, BACKWARD_LINE, UPDATE_LINE = 10, 11, 12, 13, 14
SHAPES = {"hidden": (16, 64, 128), "scores": (16, 64, 64), "weight": (128, 128), "number": ()}

# Result, op, operands, shape, line, and the ops of its derivative. Names with a dot are parameters.
BLOCK = [
    ("h", "native_layer_norm", "x norm.weight", "hidden", 2, "native_layer_norm_backward"),
    ("q", "mm", "h qkv.weight", "hidden", 3, "t mm mm"),
    ("k", "permute", "q", "hidden", 4, "permute"),
    ("raw", "bmm", "q k", "scores", 4, "permute bmm bmm"),
    ("masked", "masked_fill", "raw", "scores", 5, "where"),
    ("weights", "_softmax", "masked", "scores", 6, "_softmax_backward_data"),
    ("mixed", "bmm", "weights q", "hidden", 6, "permute bmm bmm"),
    ("projected", "mm", "mixed out.weight", "hidden", 7, "t mm mm"),
    ("y", "add", "x projected", "hidden", 7, "view"),
    ("wide", "mm", "y up.weight", "hidden", 8, "t mm mm"),
    ("active", "gelu", "wide", "hidden", 8, "gelu_backward"),
    ("narrow", "mm", "active down.weight", "hidden", 8, "t mm mm"),
    ("x", "add", "y narrow", "hidden", 8, "view"),
]
HEAD = [
    ("p", "sigmoid", "x", "hidden", FAULT_LINE, "sigmoid_backward"),
    ("logs", "log", "p", "hidden", FAULT_LINE, "div"),
    ("loss", "mean", "logs", "number", FAULT_LINE, "expand div"),
]


class Op(NamedTuple):
    """One op of a step. Tensors go by name, and a result replaces the last one of its name."""

    site: Site
    arguments: Text
    operands: list[str]
    result: str
    spec: Spec
    forward: int | None  # A position in the step.


def write_trace(
    folder: Path,
    ops: int,
    fault: bool = False,
    mode: Mode = DEFAULT_MODE,
    blocks: int = 12,
    drift: int | None = None,
    insert_every: int | None = None,
) -> Path:
    """Exactly `ops` executions, with a mask in every block of every step.

    With `fault`, the log at FAULT_LINE gives a NaN in the last whole step but one. With `drift`, the magnitudes and
    digests differ from those of a plain run from that execution on. With `insert_every`, one op in so many is followed
    by a further one, beyond `ops`.
    """
    model = _Model(blocks)
    header = Header(format_version=FORMAT_VERSION, mode=mode.value, program=SCRIPT)
    opening = claim_folder(folder), "synthetic", header, lambda path: SOURCE.splitlines() if path == SCRIPT else []
    writer = _InsertingWriter(*opening, every=insert_every) if insert_every else Writer(*opening)
    faulty_step = max(ops // len(model.step) - 2, 0) if fault else None
    run = _Run(writer, model, mode, faulty_step, ops if drift is None else drift)
    for step, first in enumerate(range(0, ops, len(model.step))):
        run.take_step(step, first, model.step[: ops - first])
    writer.notes.end.executions = ops + (ops // insert_every if insert_every else 0)
    writer.flush()
    writer.streams.close()
    return folder


class _InsertingWriter(Writer):
    """Follows one op in `every` with one of its own, of the same type and line: the hardest to tell apart."""

    def __init__(self, *arguments, every):
        super().__init__(*arguments)
        self.every = every

    def moved(self, index):
        return index + index // self.every

    def add_execution(self, index, time, step, site, arguments, forward, inputs, outputs):
        (result,) = outputs
        result.id *= 2  # The odd ids are for the inserted ops.
        forward = forward and self.moved(forward)
        super().add_execution(self.moved(index), time, step, site, arguments, forward, inputs, outputs)
        if (index + 1) % self.every == 0:
            logged = Tensor(result.id + 1, 1 << 40 | index, result.spec, CHECKED, 9.0 + index, Detail(digest=index + 1))
            super().add_execution(self.moved(index) + 1, time, step, site, arguments, None, outputs, (logged,))

    def add_seen(self, tensor, index, *rest):
        tensor.id *= 2
        super().add_seen(tensor, self.moved(index), *rest)


class _Model:
    """The ops that every step repeats."""

    def __init__(self, blocks: int) -> None:
        self.ids = itertools.count(1)
        self.specs = {name: self._spec(shape) for name, shape in SHAPES.items()}
        self.step: list[Op] = []
        self.parameters: dict[str, Text] = {}
        layers = [(f"blocks.{block}", row) for block in range(blocks) for row in BLOCK] + [("", row) for row in HEAD]
        for module, (result, name, operands, shape, line, _) in layers:
            names = [f"{module}.{operand}" if "." in operand else operand for operand in operands.split()]
            self.parameters |= {each: Text(next(self.ids), each) for each in names if "." in each}
            stack = self.stack(*([MODEL_LINE, line] if module else [line]), module=module)
            self._add(name, "forward", stack, names, result, shape)
        for position, (_, row) in reversed([*enumerate(layers)]):
            self._differentiate(position, row[1], row[3], row[5].split())
        for parameter in self.parameters:
            self._update(parameter)

    def stack(self, *lines: int, module: str = "") -> Stack:
        functions = ["<module>", "forward"]
        frames = [Frame(line, SCRIPT, line, name, Owner.USER) for line, name in zip(lines, functions, strict=False)]
        return Stack(next(self.ids), None, tuple(frames), module)

    def _spec(self, shape: tuple[int, ...]) -> Spec:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Spec(next(self.ids), "float32", shape, strides, "cpu", 4 * math.prod(shape))

    def _differentiate(self, position: int, name: str, shape: str, ops: list[str]) -> None:
        stack = self.stack(BACKWARD_LINE)
        for op in ops:
            upstream = "loss" if self.step[-1].result == "loss" else "gradient"
            self._add(op, "backward", stack, [upstream], "gradient", shape, position, f"{name.title()}Backward0")
        for parameter in self.parameters.keys() & self.step[position].operands:
            self._add("detach", "backward", stack, ["gradient"], f"{parameter}.grad", "weight", position)

    def _update(self, parameter: str) -> None:
        stack = self.stack(UPDATE_LINE)
        self._add("mul", "optimizer", stack, [f"{parameter}.grad"] * 2, "change", "weight")
        for name in ("lerp", "sqrt", "add", "div"):
            self._add(name, "optimizer", stack, ["change"], "change", "weight")
        self._add("add_", "optimizer", stack, [parameter, "change"], parameter, "weight")

    def _add(
        self,
        name: str,
        phase: str,
        stack: Stack,
        operands: list[str],
        result: str,
        shape: str,
        forward: int | None = None,
        derivative: str = "",
    ) -> None:
        forward_stack = None if forward is None else self.step[forward].site.stack
        site = Site(next(self.ids), f"aten.{name}.default", phase, stack, forward_stack, derivative)
        arguments: dict[str, object] = {key: {"operand": n} for n, key in enumerate(["self", "other"][: len(operands)])}
        if name == "masked_fill":
            arguments["value"] = -math.inf
        text = Text(next(self.ids), json.dumps(arguments))
        self.step.append(Op(site, text, operands, result, self.specs[shape], forward))


class _Run:
    def __init__(self, writer: Writer, model: _Model, mode: Mode, faulty_step: int | None, drift: int) -> None:
        self.writer = writer
        self.model = model
        self.mode = mode
        self.faulty_step = faulty_step
        self.drift = drift
        self.ids = itertools.count(1)
        self.tensors: dict[str, Tensor] = {}
        self.loader = model.stack(LOADER_LINE)
        for name in model.parameters:
            self._enter(name, "weight", 0, 0)
            self._mark(name, Role.PARAMETER, 0, 0, model.parameters[name])

    def take_step(self, step: int, first: int, ops: list[Op]) -> None:
        self._enter("x", "hidden", first, step)
        self._mark("x", Role.INPUT, first, step)
        tensors, writer, start = self.tensors, self.writer, 1.8e9 + first * 2e-5
        checked, profiles = CHECKED * self.mode.checks_health, self.mode.profiles
        damaged = self.faulty_step is not None and step >= self.faulty_step
        for index, (site, arguments, operands, name, spec, forward) in enumerate(ops, first):
            inputs = [tensors[operand] for operand in operands]
            number, norm = next(self.ids), 1 + (index * 0.618) % 1 + (index >= self.drift)
            result = Tensor(number, number, spec, checked, norm if checked else math.nan, None)
            if checked and damaged and (name == "logs" or any(each.flags & NAN for each in inputs)):
                result.flags, result.norm, result.detail = CHECKED | NAN, math.nan, Detail(Counts(nan=spec.size))
            elif checked and name == "masked":
                result.flags, result.norm = CHECKED | NEG_INF, math.nan
                result.detail = Detail(Counts(neg_inf=spec.size // 2))
            elif profiles:
                result.detail = Detail(Counts(), Profile(spec.size // 2, 0, -norm, norm, 0.0), hash(norm))
            if name in self.model.parameters:
                result.storage, result.flags = inputs[0].storage, result.flags | WRITTEN
            elif name in tensors:
                writer.add_row("frees", tensors[name].storage, index + 1)
            tensors[name] = result
            forward_index = None if forward is None else first + forward
            writer.add_execution(index, start, step, site, arguments, forward_index, inputs, (result,))
            if name == "loss":
                self._mark(name, Role.LOSS, index + 1, step)
            elif name.endswith(".grad"):
                self._mark(name, Role.GRADIENT, index + 1, step, self.model.parameters[name.removesuffix(".grad")])
        if len(ops) == len(self.model.step):
            norms = [tensors[name].norm for name in ("loss", "gradient", next(iter(self.model.parameters)))]
            writer.add_row("steps", step, start, *norms, math.nan, HAS_LOSS | HAS_GRADIENTS)
        if writer.buffered_bytes > 1 << 20:
            writer.flush()

    def _enter(self, name: str, shape: str, index: int, step: int) -> None:
        number, checked = next(self.ids), CHECKED * self.mode.checks_health
        self.tensors[name] = Tensor(number, number, self.model.specs[shape], checked, 1.0, None)
        self.writer.add_seen(self.tensors[name], index, step, self.loader, Arrival.ENTERED)

    def _mark(self, name: str, role: Role, index: int, step: int, label: Text | None = None) -> None:
        label_id, stack = self.writer.define_text(label) if label else 0, self.writer.define_stack(self.loader)
        self.writer.add_row("marks", self.tensors[name].id, index, step, label_id, stack, role)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the trace of a made-up training run.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("ops", type=int)
    parser.add_argument("--fault", action="store_true")
    parser.add_argument("--mode", type=Mode.parse, default=DEFAULT_MODE)
    write_trace(**vars(parser.parse_args()))
