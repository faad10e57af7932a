"""What a call or an operator means to the recorder, judging by what is called."""

import functools
import inspect
import sys
from dataclasses import dataclass, field
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from eagerdbg.recorder.adapters.calls import KnownCalls
from eagerdbg.recorder.adapters.numpy.survey import is_users_file
from eagerdbg.vocabulary import PYTHON_LIBRARIES

_ALLOCATORS = {"empty", "empty_like", "ndarray"}
_SET_UP_GENERATORS = {
    "seed", "get_state", "set_state", "default_rng", "get_bit_generator", "set_bit_generator", "spawn", "jumped",
    "advance", "generate_state",
}  # fmt: skip
_SHAPE_ONLY = {
    "empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size",
    "T", "reshape", "ravel", "transpose", "view", "__getitem__",
}  # fmt: skip


class Kind(Enum):
    PLAIN = "plain"  # The program's own code, or a function that only passes arrays along.
    READS = "reads"  # It turns arrays into Python numbers, text or a file.
    UNPACKS = "unpacks"  # It takes the elements of an array out one by one.
    BUILTIN = "builtin"  # An op, if it is given arrays.
    NUMPY = "numpy"
    LIBRARY = "library"  # An op that may write to any of its arguments.


@dataclass(slots=True, eq=False)
class Callee:
    kind: Kind
    name: str = ""
    parameters: tuple[str, ...] = ()  # With a method's receiver first.
    writes_first: bool = False
    calls: KnownCalls = field(default_factory=KnownCalls)
    is_operator: bool = False  # Of arithmetic.
    short_name: str = field(init=False)
    allocates: bool = field(init=False)
    draws: bool = field(init=False)  # It takes numbers from a random stream.
    reads: bool = field(init=False)  # False if it may look only at the shapes of its operands.
    is_simple: bool = field(init=False)  # NumPy itself computes its results.

    def __post_init__(self) -> None:
        self.short_name = self.name.rpartition(".")[2]
        self.allocates = self.kind is Kind.NUMPY and self.short_name in _ALLOCATORS
        is_random = self.name.startswith("numpy.random.") and self.short_name.islower()  # The others are classes.
        self.draws = is_random and self.short_name not in _SET_UP_GENERATORS
        self.reads = self.kind is not Kind.NUMPY or self.short_name not in _SHAPE_ONLY
        self.is_simple = self.kind is Kind.NUMPY and not self.allocates


PLAIN = Callee(Kind.PLAIN)
_READS = Callee(Kind.READS)
_UNPACKS = Callee(Kind.UNPACKS)

_UFUNCS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
_COMPARISONS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_UNARY = {"neg": "negative", "pos": "positive", "invert": "invert"}
_READERS = {
    "print", "str", "repr", "ascii", "format", "float", "int", "complex", "str.format", "str.format_map",
    "item", "tolist", "tofile", "save", "savez", "savez_compressed", "savetxt", "array2string", "array_str",
    "array_repr", "format_float_positional", "format_float_scientific",
}  # fmt: skip
_READING_MODULES = {"math", "cmath", "logging", "json", "pprint", "_csv", "csv", "warnings"}
_TESTS = {"isnan", "isinf", "isfinite"}
_UNPACKERS = {"zip", "enumerate", "list", "tuple", "iter", "sorted", "reversed", "map", "set", "max", "min"}
_STANDARD_OPS = {"builtins.abs", "builtins.sum", "builtins.round", "builtins.pow", "builtins.divmod"}
_STANDARD_OP_MODULES = {"_operator", "statistics", "copy", "_functools"}
_WRITE_FIRST = {"copyto", "put", "place", "putmask", "fill_diagonal", "put_along_axis", "shuffle", "at"}
_WRITE_SELF = {"fill", "sort", "partition", "itemset", "setfield", "__setitem__"} | {f"__i{name}__" for name in _UFUNCS}
_OWN_ADAPTERS = {"torch", "tensorflow", "keras", "eagerdbg"}
_NAMED_CALLABLES = ("numpy", "numba", "_cython")  # Their instances have a name, and looking it up runs no other code.
_NUMPY_NAMESPACES = {"linalg", "fft", "random", "ma", "polynomial"}


def operators() -> dict[str, Callee]:
    """By the names that the rewritten code uses."""
    table = {
        name: Callee(Kind.NUMPY, f"numpy.{ufunc}", ("x1", "x2"), is_operator=True)
        for name, ufunc in (_UFUNCS | _COMPARISONS).items()
    }
    for name, ufunc in _UFUNCS.items():
        table[f"i{name}"] = Callee(Kind.NUMPY, f"numpy.{ufunc}", ("x1", "x2"), writes_first=True)
    table |= {name: Callee(Kind.NUMPY, f"numpy.{ufunc}", ("x",), is_operator=True) for name, ufunc in _UNARY.items()}
    table |= {name: Callee(Kind.NUMPY, f"numpy.ndarray.{name}", ("a",)) for name in ("T", "mT", "real", "imag")}
    return table | {
        "values": Callee(Kind.LIBRARY, "pandas.values", ("self",)),
        "getitem": Callee(Kind.NUMPY, "numpy.ndarray.__getitem__", ("a", "key")),
        "gather": Callee(Kind.NUMPY, "numpy.ndarray.__getitem__.gather", ("a", "key")),
        "setitem": Callee(Kind.NUMPY, "numpy.ndarray.__setitem__", ("a", "key", "value"), writes_first=True),
        "iter": Callee(Kind.NUMPY, "numpy.ndarray.__iter__", ("a",)),
    }


class Callees:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, str], Callee] = {}

    def find(self, function: Any) -> tuple[Callee, Any]:
        """What is being called, and the object whose method it is, or None."""
        receiver, kind = None, type(function)
        if kind is MethodType:
            receiver, function = function.__self__, function.__func__
            kind = type(function)
        if kind is FunctionType or issubclass(kind, type):
            key = function.__module__, function.__qualname__
        elif kind is BuiltinFunctionType or kind is MethodWrapperType:
            key, receiver = _name_builtin(function)
        elif kind is functools.partial:
            return self.find(function.func)
        elif kind is MethodDescriptorType:  # `np.ndarray.sum(a)`
            key = function.__objclass__.__module__, function.__qualname__
        elif kind.__name__ == "fortran":  # What f2py makes, such as SciPy's BLAS.
            key = "fortran", function.__name__.rpartition(" ")[2]
        elif (home := _module_of(kind)).startswith(_NAMED_CALLABLES) and kind is not np.vectorize:
            key = _name_instance(function, home)
        else:
            key, receiver = (kind.__module__, kind.__qualname__), function
        if (callee := self._known.get(key)) is None:
            module, name = key
            callee = self._known[key] = _describe(str(module), name, function, receiver)
        return callee, receiver


def _module_of(kind: type) -> str:
    """In some releases of Cython, a function's type holds a descriptor under this name."""
    module: object = kind.__module__
    return module if isinstance(module, str) else "_cython"


def _name_instance(function: Any, home: str) -> tuple[Any, str]:
    """For a ufunc, say, whose type is defined in the module `home`."""
    kind = type(function)
    module = home if home.startswith("numba") else getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", kind.__name__)
    return module or ("scipy" if kind is np.ufunc and name not in vars(np) else home), name


def _name_builtin(function: Any) -> tuple[tuple[Any, str], Any]:
    receiver = function.__self__
    kind = type(receiver)
    if receiver is None or issubclass(kind, (ModuleType, type)):
        return (getattr(function, "__module__", None), function.__qualname__), None
    if kind is np.ufunc:
        return ("numpy", f"{receiver.__name__}.{function.__name__}"), None
    if issubclass(kind, (np.ndarray, np.generic)):
        return ("numpy", f"ndarray.{function.__name__}"), receiver
    return (kind.__module__, f"{kind.__name__}.{function.__name__}"), receiver


def _describe(module: str, name: str, function: Any, receiver: Any) -> Callee:
    package, short = module.partition(".")[0], name.rpartition(".")[2]
    file = getattr(sys.modules.get(module), "__file__", None)
    is_programs = package in ("__main__", "None") or (str(file).endswith(".py") and is_users_file(file))
    if is_programs or package in _OWN_ADAPTERS:
        return PLAIN
    if package in sys.stdlib_module_names:
        return _describe_standard(package, name)
    if package == "numpy" and short in _READERS:
        return _READS
    if package == "numpy":
        namespace = [part for part in module.split(".")[1:2] if part in _NUMPY_NAMESPACES]
        full = ".".join([package, *namespace, name])
    else:
        full = f"{package}.{name if package in PYTHON_LIBRARIES else short}"
    is_ufunc = type(function) is np.ufunc
    writes = package == "numpy" and (short in _WRITE_FIRST or (name.startswith("ndarray.") and short in _WRITE_SELF))
    kind = Kind.NUMPY if package == "numpy" or is_ufunc else Kind.LIBRARY
    return Callee(kind, full, _parameters(function, receiver), writes)


def _describe_standard(package: str, name: str) -> Callee:
    if f"{package}.{name}" in _STANDARD_OPS or package in _STANDARD_OP_MODULES:
        return Callee(Kind.BUILTIN, f"{package.lstrip('_')}.{name.rpartition('.')[2]}")
    if package == "builtins":
        return _READS if name in _READERS else _UNPACKS if name in _UNPACKERS else PLAIN
    return _READS if package in _READING_MODULES and name not in _TESTS else PLAIN


def _parameters(function: Any, receiver: Any) -> tuple[str, ...]:
    if type(function) is np.ufunc:
        inputs = ("x",) if function.nin == 1 else tuple(f"x{i + 1}" for i in range(function.nin))
        return (*inputs, "out") if function.nout == 1 else inputs
    bound = type(function) in (BuiltinFunctionType, MethodWrapperType) or function is receiver
    names = ["self"] if bound and receiver is not None else []
    try:
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                break
            names.append(parameter.name)
    except (TypeError, ValueError):  # Written in C, with no signature.
        pass
    return tuple(names)
