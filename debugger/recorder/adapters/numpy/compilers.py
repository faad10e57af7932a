"""Keeps instrumented functions readable to the compilers that work from bytecode.

These changes are never undone, because the instrumentation is not.
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from eagerdbg.recorder.adapters.numpy import gates


def show_numba_the_originals(original_of: Callable[[CodeType], CodeType], bytecode: Any) -> None:
    """Numba gets all of its bytecode through one function."""
    get_code_object = bytecode.get_code_object
    bytecode.get_code_object = lambda function: original_of(get_code_object(function))


class _SleepingGate:
    awake = False


def show_dynamo_sleeping_gates(dynamo: Any) -> None:
    """It then follows only the plain branches. Where it gives up and runs the code, it must not enter ours."""
    from eagerdbg.recorder.adapters.numpy.pending import Op
    from eagerdbg.recorder.adapters.pytorch.guards import never_compiled

    constants, asleep = dynamo.variables.ConstantVariable, _SleepingGate()
    create = constants.create
    dynamo.utils.common_constant_types.add(_SleepingGate)
    constants.create = staticmethod(
        lambda value, **rest: create(asleep if type(value) is gates.Gate else value, **rest)
    )
    for kind in (Op, gates.Gate, gates.Unrecorded, gates.Augmentation, gates.Target):
        for method in vars(kind).values():
            if type(method) is FunctionType:
                never_compiled(method)
