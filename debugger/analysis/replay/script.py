"""Writes a short program in the user's framework that makes the same NaN or infinity, and needs no eagerdbg."""

import base64
import io
import math
import textwrap
from dataclasses import dataclass, field

import numpy as np

from eagerdbg.analysis.lifting import Expr
from eagerdbg.analysis.lifting.calls import Call, framework_of, is_written_by_hand
from eagerdbg.analysis.lifting.graph import FLOATS, FOREIGN, SCALAR, Unsupported
from eagerdbg.analysis.lifting.spelling import DIALECTS, Dialect, can_spell, literal, spell
from eagerdbg.analysis.replay import native
from eagerdbg.analysis.replay.findings import is_upstream_gradient
from eagerdbg.analysis.replay.narrowing import Narrowing
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.analysis.wording import line_of_frame
from eagerdbg.engine.shapes import Array, Dims
from eagerdbg.trace.model import Execution

_MAX_OPS = 6  # Recorded ones. They show how the offending operand came about.
_ROOM_TO_GROW = 64  # Elements of data that one more op of history may cost.
_WIDTH = 80  # Of a list of numbers that stays on its line.
_wrap = textwrap.TextWrapper(116, "    ", "    ", break_on_hyphens=False).wrap
_MAX_LISTED = 512  # Elements. Larger arrays are packed.


@dataclass
class _Program:
    root: int
    leaves: Arrays
    dims: dict[int, Dims]
    sources: list[int] = field(default_factory=list)  # If there are any, it prints their gradients.
    seed: Array | None = None

    @property
    def size(self) -> int:
        return sum(array.size for array in self.leaves.values())


def write_script(
    recovery: Recovery, execution: Execution, target: int, position: Dims, lost_at: int | None = None
) -> str | None:
    """`position` is an offending element's in the target's value, and `lost_at` the node that lost the precision."""
    framework = framework_of(execution.site.op_type)
    writer = _Writer(recovery, execution, DIALECTS["numpy" if framework == "engine" else framework], lost_at)
    try:
        program = writer.differentiated() or writer.shortest(target, position)
        return None if program is None else writer.text(program)
    except Unsupported:
        return None


class _Writer:
    def __init__(self, recovery: Recovery, execution: Execution, dialect: Dialect, lost_at: int | None) -> None:
        self.recovery, self.lifting, self.graph = recovery, recovery.lifting, recovery.graph
        self.execution, self.dialect, self.lost_at = execution, dialect, lost_at

    def differentiated(self) -> _Program | None:
        """For a fault in a framework's derivative: the forward op, and a backward pass through it."""
        forward = None if is_written_by_hand(self.execution.site) else self.lifting.trace.forward_of(self.execution)
        root = self.lifting.node_of.get(forward.outputs[0]) if forward and forward.outputs else None
        if self.dialect.gradient is None or root is None or root not in self.recovery.computed or self.recovery.dims:
            return None
        for seed in (self._incoming_gradient(root), np.ones_like(self.recovery.values[root])):
            if seed is not None and (position := self._bad_gradient(root, seed)) is not None:
                return self.shortest(root, position, seed)
        return None

    def _incoming_gradient(self, root: int) -> Array | None:
        """If the failing op itself took it."""
        trace = self.lifting.trace
        for number in self.execution.inputs:
            maker, value = trace.producer(trace.tensor(number)), self.recovery.values.get(self.lifting.node_of[number])
            if maker and is_upstream_gradient(maker, self.execution) and value is not None:
                return value if value.shape == self.graph.dims[root] and np.isfinite(value).all() else None
        return None

    def _bad_gradient(self, root: int, seed: Array) -> Dims | None:
        """An element of the forward op's result whose own gradient is not finite."""
        within = self._nodes_of_call(root)
        whole = _Program(root, self.recovery.leaves([root], within), {}, seed=seed)
        bad = next((each for each in self._gradients(whole).values() if not np.isfinite(each).all()), None)
        if bad is None:
            return None
        where, dims = np.unravel_index(np.isfinite(bad).argmin(), bad.shape), self.graph.dims[root]
        axes = [self.graph.nodes[at].attrs.get("axis") for at in within if len(dims) != bad.ndim]
        reduced = next((each for each in axes if isinstance(each, tuple)), ())
        kept = [0] * len(dims) + [int(at) for axis, at in enumerate(where) if axis not in reduced]
        return tuple(min(at, size - 1) for at, size in zip(kept[len(kept) - len(dims) :], dims, strict=True))

    def shortest(self, root: int, position: Dims, seed: Array | None = None) -> _Program | None:
        """Starts from the op alone, and takes in the ops before it while the data stays small and the fault stays."""
        within = self._nodes_of_call(root)
        best = self._program(root, within, position, seed) or self._program(root, within, None, seed)
        if best is None or not self._can_write(root):
            return None
        refused: set[int] = set()
        for _ in range(_MAX_OPS - 1):
            for at in sorted(set(best.leaves) - refused, reverse=True):
                longer = within | self._nodes_of_call(at) if self._is_history(at) else None
                program = longer and self._program(root, longer, position, seed)
                # Without the op that lost the precision, the script would only show that log(0) is infinite.
                room = _MAX_LISTED if self.lost_at in self.graph.reach([at]) else _ROOM_TO_GROW
                if longer and program and program.size <= best.size + room:
                    within, best = longer, program
                    break
                refused.add(at)
        return best

    def _is_history(self, at: int) -> bool:
        """Products of matrices round differently in each library, and only make the program longer."""
        if at not in self.recovery.computed or self.recovery.dims or not self._can_write(at):
            return False
        if any(is_upstream_gradient(call.execution, self.execution) for call in self.lifting.calls.get(at, ())):
            return False
        ops = {self.graph.nodes[each].op for each in self._nodes_of_call(at)}
        return ops.isdisjoint({"matmul", "conv2d"}) and ops != {"broadcast", SCALAR}

    def _nodes_of_call(self, at: int) -> set[int]:
        calls = self.lifting.calls.get(at)
        operands = {each.at for each in calls[0].operands} if calls else set(self.lifting.tensors) - {at}
        return set(self.graph.reach([at], operands)) - operands

    def _can_write(self, at: int) -> bool:
        ops = {self.graph.nodes[each].op for each in self._nodes_of_call(at)} - {SCALAR}
        return self._native_call(at) is not None or all(can_spell(self.dialect, op) for op in ops)

    def _native_call(self, at: int) -> Call | None:
        """An op that is several of the engine's, or none, is written as the framework's own."""
        calls, nodes = self.lifting.calls.get(at), self._nodes_of_call(at)
        ops = [op for each in nodes if (op := self.graph.nodes[each].op) != SCALAR]
        if not calls or (len(ops) == 1 and can_spell(self.dialect, ops[0])):
            return None
        used = set(self.graph.reach([at], {each.at for each in calls[0].operands}))
        try:
            native.source(calls[0], lambda _: "")
        except Unsupported:
            return None
        return calls[0] if all(each.at in used for each in calls[0].operands) else None

    def _program(self, root: int, within: set[int], position: Dims | None, seed: Array | None) -> _Program | None:
        """Cut down to one position of the root, if given. None unless it still makes something that is not finite."""
        program = _Program(root, self.recovery.leaves([root], within), dict(self.recovery.dims), seed=seed)
        if position is not None:
            narrowing = Narrowing(self.lifting, root, program.leaves, [[at] for at in position], self.recovery.dims)
            program.leaves, program.dims = narrowing.cut_all(program.leaves), narrowing.dims
            program.seed = None if seed is None else narrowing.cut_all({root: seed})[root]
        try:
            if seed is not None:
                program.sources = [at for at, each in self._gradients(program).items() if not np.isfinite(each).all()]
                return program if program.sources else None
            result = Runner(self.lifting, dims=program.dims).run([root], program.leaves)[root]
        except Unsupported:
            return None
        return None if np.isfinite(result).all() else program

    def _gradients(self, program: _Program) -> Arrays:
        nodes = self.graph.nodes
        ops = set(self.graph.reach([program.root], program.leaves)) - program.leaves.keys()
        if any(nodes[at].op == FOREIGN for at in ops):
            return {}
        sources = [at for at in program.leaves if nodes[at].dtype in FLOATS]
        runner = Runner(self.lifting, dims=program.dims)
        found = runner.gradients(program.root, program.leaves, sources, program.seed) if sources else []
        return dict(zip(sources, found, strict=True))

    def text(self, program: _Program) -> str:
        names = {at: f"x{number}" if len(program.leaves) > 1 else "x" for number, at in enumerate(program.leaves)}
        data = [f"{name} = {self._array(at, program.leaves[at])}" for at, name in names.items()]
        ops = self._statements(program, names)
        if program.seed is not None and self.dialect.gradient:
            before, indent, after = self.dialect.gradient
            source = names[program.sources[0]]
            data.append(f"upstream = {self._array(program.root, program.seed)}")
            gradients = after.format(result=names[program.root], source=source, seed="upstream")
            ops = [before.format(source=source), *(indent + line for line in ops), f"result = {gradients}"]
        else:
            ops[-1] = "result" + ops[-1].removeprefix(names[program.root])
        result_dims = program.leaves[program.sources[0]].shape if program.sources else self._dims(program)
        shown = "result" if math.prod(result_dims) <= _MAX_LISTED else "result[result * 0 != 0]"
        body = "\n".join([*data, "", *ops, f"print({shown})", ""])
        return "\n".join([_heading(self.execution), "", *_imports(self.dialect, body), "", body])

    def _dims(self, program: _Program) -> Dims:
        return program.dims.get(program.root, self.graph.dims[program.root])

    def _statements(self, program: _Program, names: dict[int, str]) -> list[str]:
        def spelled(expr: Expr) -> str:
            return spell(expr, self.dialect, lambda each: names.get(each.at), program.dims)

        def as_tensor(expr: Expr) -> str:
            return self._array(expr.at, self.recovery.values[expr.at]) if expr.node.op == SCALAR else spelled(expr)

        statements: list[str] = []
        for at in self.graph.reach([program.root], program.leaves):
            node = self.graph.nodes[at]
            if at not in names and node.op != SCALAR and (at in self.lifting.tensors or at == program.root):
                call = self._native_call(at)
                source = spelled(self.graph[at]) if call is None else native.source(call, as_tensor)
                names[at] = f"y{len(statements)}"
                statements.append(f"{names[at]} = {source}")
        return statements

    def _array(self, at: int, array: Array) -> str:
        dtype = self.graph.nodes[at].dtype
        if array.size > _MAX_LISTED or not array.size:
            packed = io.BytesIO()
            np.savez_compressed(packed, array)
            lines = "".join(f'    "{line}"\n' for line in base64.encodebytes(packed.getvalue()).decode().split())
            values = f'np.load(io.BytesIO(base64.b64decode(\n{lines})))["arr_0"]'
        else:
            # The shortest digits that give the same number in its own dtype.
            short = [float(str(each)) for each in array.ravel()] if array.dtype.kind == "f" else array.ravel().tolist()
            values = literal(np.array(short, object).reshape(array.shape).tolist())
            if len(values) > _WIDTH:
                values = "\n".join(["[", *_wrap(values[1:-1]), "]"])
        return self.dialect.array.format(values=values, dtype=dtype)


def _heading(execution: Execution) -> str:
    frame = execution.site.stack.user_frame
    where = f"{line_of_frame(frame)}, step {execution.step}"
    # `ascii` escapes every line break, so that the trace's text cannot leave the comment. The first two lines of a
    # file may declare its encoding, so that text is kept off them.
    return f"# Prints a NaN or an infinity.\n#\n# From {ascii(where)[1:-1]}:\n#     {ascii(frame.code[:200])[1:-1]}"


def _imports(dialect: Dialect, body: str) -> list[str]:
    wanted = {"base64.": "import base64\nimport io\n", "np.": "import numpy as np", "scipy.": "import scipy.special"}
    return list(dict.fromkeys([*(line for prefix, line in wanted.items() if prefix in body), dialect.imports]))
