"""Compiles the program's own modules with instrumentation. Cached bytecode is read and written as usual, without it."""

import ast
import inspect
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from eagerdbg.recorder.adapters.numpy.compilers import show_dynamo_sleeping_gates, show_numba_the_originals
from eagerdbg.recorder.adapters.numpy.gates import Gate, Switchboard
from eagerdbg.recorder.adapters.numpy.outline import Outline
from eagerdbg.recorder.adapters.numpy.rewrite import Rewriter
from eagerdbg.recorder.adapters.numpy.survey import compiling_quietly, is_users_file
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute

_ADAPTER = "eagerdbg.recorder.adapters.numpy.adapter"


class Instrumenter:
    def __init__(self, attach: Callable[[str], None], undo: ExitStack) -> None:
        self._board = Switchboard(lambda: attach(_ADAPTER))
        self._originals: dict[int, tuple[CodeType, CodeType]] = {}  # By the id of the instrumented code.
        replace_attribute(Switchboard, "current", self._board, undo)
        undo.callback(self._board.close)
        replace_attribute(SourceFileLoader, "get_code", _GetCode(self), undo)
        when_imported("numba.core.bytecode", partial(show_numba_the_originals, self._original_of), undo)
        when_imported("torch._dynamo", show_dynamo_sleeping_gates, undo)

    def compile(self, source: bytes, path: str) -> CodeType | None:
        """None for a file that does not compile, or that nests too deeply to take any more."""
        try:
            with compiling_quietly():
                tree = ast.parse(source, path)
                original = compile(tree, path, "exec", dont_inherit=True)
                outline = Outline(tree)
                rewriter = Rewriter(outline, secrets.token_hex(8))
                code = compile(rewriter.visit(tree), path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        self._board.outlines[path] = outline
        gates = {key: Gate(self._board, loop) for key, loop in rewriter.gates.items()}
        return self._with_gates(code, original, gates)

    def _with_gates(self, code: CodeType, original: CodeType, gates: dict[str, Gate]) -> CodeType:
        """Gates are constants, so that no name is added to the program's namespaces."""
        constants = [gates.get(each, each) if isinstance(each, str) else each for each in code.co_consts]
        for position, inner in enumerate(constants):
            if isinstance(inner, CodeType):
                constants[position] = self._with_gates(inner, _counterpart(inner, original), gates)
        code = code.replace(co_consts=tuple(constants))
        self._originals[id(code)] = code, original
        return code

    def _original_of(self, code: CodeType) -> CodeType:
        return self._originals.get(id(code), (code, code))[1]


def _counterpart(code: CodeType, parent: CodeType) -> CodeType:
    """The same function in the original. Lambdas on one line are told apart by what they hold."""
    inner = [each for each in parent.co_consts if isinstance(each, CodeType)]
    matches = [each for each in inner if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)]
    if len(matches) <= 1:
        return matches[0] if matches else code
    ours = set(_features(code))
    return max(matches, key=lambda each: (ours.issuperset(_features(each)), len(ours.intersection(_features(each)))))


def _features(code: CodeType) -> Iterator[object]:
    yield from (*code.co_names, *code.co_varnames)
    yield from (each for each in code.co_consts if not isinstance(each, CodeType))
    yield from getattr(code, "co_positions", tuple)()  # Python 3.10 has none.


class _GetCode:
    """Stands in for `SourceFileLoader.get_code`. As a descriptor, it is never in the traceback of a failed import."""

    def __init__(self, instrumenter: Instrumenter) -> None:
        self._instrumenter = instrumenter
        self._usual = inspect.getattr_static(SourceFileLoader, "get_code")

    def __get__(self, loader: Any, owner: type) -> Any:
        usual = self._usual.__get__(loader, owner)
        if (
            type(loader) is not SourceFileLoader
            or loader.name.startswith("eagerdbg.")
            or not is_users_file(loader.path)
        ):
            return usual
        try:
            code = self._instrumenter.compile(loader.get_data(loader.path), loader.path)
        except OSError:
            return usual

        def instrumented(name: str) -> CodeType | None:
            usual(name)  # For its warnings and its cached bytecode.
            return code

        return usual if code is None else instrumented
