"""The loss, the gradients and the activations of each step, for the run and for each module.

In every series NaN means that nothing was measured in that step, and infinity that what was measured was not finite.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eagerdbg.analysis.bulk import Lookup
from eagerdbg.analysis.parameters import module_of
from eagerdbg.log.layout import HAS_GRADIENTS, HAS_LOSS, NAN, NONFINITE, POS_INF, SKIPPED, Role
from eagerdbg.trace.columns import Column, take_rows
from eagerdbg.trace.trace import Trace

RUN = ""  # The name of the module that holds all others.
_CHUNK_OPS = 1 << 19


class Trend(NamedTuple):
    steps: Column
    loss: Column
    gradient: Column


class Samples(NamedTuple):
    steps: Column  # Positions in `History.steps`.
    modules: Column  # Positions in `History.modules`.
    values: Column


@dataclass(frozen=True)
class History:
    steps: Column
    loss: Column
    run_gradient: Column
    modules: list[str]  # Each is followed by those inside it.
    ends: list[int]  # For each module, the position after the last of those inside it.
    gradients: Samples  # The square of each parameter's gradient norm.
    activations: Samples  # The root mean square of each output of a layer.

    def gradient(self, module: int) -> Column:
        """The norm of all the gradients in the module."""
        return self.run_gradient if module == 0 else np.sqrt(self._over_steps(self.gradients, module, np.add))

    def activation(self, module: int) -> Column:
        """The largest output of any layer in the module."""
        return self._over_steps(self.activations, module, np.maximum)

    def at_step(self, step: int) -> tuple[list[float], list[float]]:
        """The gradient and the activation of every module."""
        squares = self._over_modules(self.gradients, step, np.add)
        gradients = [float(self.run_gradient[step]), *np.sqrt(squares[1:]).tolist()]
        return gradients, self._over_modules(self.activations, step, np.maximum)

    def _over_steps(self, samples: Samples, module: int, combine: np.ufunc) -> Column:
        inside = (samples.modules >= module) & (samples.modules < self.ends[module])
        return _combined(samples.steps[inside], samples.values[inside], len(self.steps), combine)

    def _over_modules(self, samples: Samples, step: int, combine: np.ufunc) -> list[float]:
        here = samples.steps == step
        own = _combined(samples.modules[here], samples.values[here], len(self.modules), combine)
        parts = (own[start:end][~np.isnan(own[start:end])] for start, end in enumerate(self.ends))
        return [float(combine.reduce(part)) if len(part) else np.nan for part in parts]


def _combined(keys: Column, values: Column, count: int, combine: np.ufunc) -> Column:
    result = np.zeros(count)
    with np.errstate(over="ignore"):
        combine.at(result, keys, values)
    return np.where(np.bincount(keys, minlength=count) > 0, result, np.nan)


def trend_of(trace: Trace) -> Trend:
    """It reads no more than the table of steps."""
    table = trace.tables["steps"]
    return _trend(trace, np.unique(table["step"][table["flags"] != 0]))


def _trend(trace: Trace, steps: Column) -> Trend:
    table = trace.tables["steps"]

    def per_step(column: str, measured: int, spoiled: int = 0) -> Column:
        series, rows = np.full(len(steps), np.nan), np.flatnonzero(table["flags"] & (measured | spoiled))
        finite = np.isfinite(table[column][rows]) & (table["flags"][rows] & spoiled == 0)
        series[steps.searchsorted(table["step"][rows])] = np.where(finite, table[column][rows], np.inf)
        return series

    return Trend(steps, per_step("loss", HAS_LOSS), per_step("gradient_norm", HAS_GRADIENTS, SKIPPED))


def history_of(trace: Trace) -> History:
    ran, noted = trace.ops["step"][trace.step_starts], trend_of(trace).steps
    # What runs after the last update of a training run is not another step.
    steps = np.union1d(ran[:-1], noted if len(noted) else ran[-1:])
    layers, owners = _layers(trace), _parameter_owners(trace)
    modules = _tree([*layers.values(), *owners.values()])
    positions = {name: position for position, name in enumerate(modules)}
    gradients = _gradients(trace, steps, {name: positions[owner] for name, owner in owners.items()})
    activations = _activations(trace, steps, {site: positions[layer] for site, layer in layers.items()})
    return History(*_trend(trace, steps), modules, _ends(modules), gradients, activations)


def _layers(trace: Trace) -> dict[int, str]:
    """By site, the forward ops of the modules that call no other. The rest make masks and do bookkeeping."""
    names = {stack.id: stack.module for stack in trace.notes.stacks}
    callers = {names.get(stack.outer) for stack in trace.notes.stacks if stack.module != names.get(stack.outer)}
    forward = {site.id: names.get(site.stack, RUN) for site in trace.notes.sites if site.phase == "forward"}
    layers = {site: name for site, name in forward.items() if name != RUN and name not in callers}
    return layers or dict.fromkeys(forward, RUN)


def _parameter_owners(trace: Trace) -> dict[int, str]:
    """By the id of a parameter's name, its module."""
    marks = trace.tables["marks"]
    names = np.unique(marks["name"][marks["role"] == Role.GRADIENT]).tolist()
    return {name: module_of(trace.catalog.text(name)) for name in names}


def _tree(names: list[str]) -> list[str]:
    """The modules and their ancestors, with siblings in the order in which they first ran."""
    order: dict[str, int] = {}
    for name in dict.fromkeys(names):
        for path in _paths(name):
            order.setdefault(path, len(order))
    return [RUN, *sorted(order, key=lambda name: [order[path] for path in _paths(name)])]


def _paths(name: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    return [name[: end.start()] for end in re.finditer(r"(?<=.)(\.|\Z)", name, re.DOTALL)]


def depth_of(name: str) -> int:
    return len(_paths(name))


def _ends(modules: list[str]) -> list[int]:
    ends, unclosed = [len(modules)] * len(modules), list[int]()
    for position, name in enumerate(modules):
        while len(unclosed) > depth_of(name):
            ends[unclosed.pop()] = position
        unclosed.append(position)
    return ends


def _samples(steps: Column, sample_steps: Column, modules: Column, values: Column) -> Samples:
    kept = ~np.isnan(values) & np.isin(sample_steps, steps)
    return Samples(
        steps.searchsorted(sample_steps[kept]).astype(np.int32), modules[kept].astype(np.int32), values[kept]
    )


def _gradients(trace: Trace, steps: Column, owners: dict[int, int]) -> Samples:
    marks = trace.tables["marks"]
    rows = np.flatnonzero(marks["role"] == Role.GRADIENT)
    tensors = trace.tensor_rows(marks["id"][rows])
    rows, tensors = rows[tensors >= 0], tensors[tensors >= 0]
    with np.errstate(over="ignore"):
        squares = np.where(trace.tensors["flags"][tensors] & NONFINITE, np.inf, trace.tensors["norm"][tensors] ** 2)
    return _samples(steps, marks["step"][rows], Lookup(owners, -1)[marks["name"][rows]], squares)


def _activations(trace: Trace, steps: Column, layers: dict[int, int]) -> Samples:
    layer_of, parts = Lookup(layers, -1), []
    sizes = Lookup({number: spec.size for number, spec in trace.catalog.specs.items() if "float" in spec.dtype})
    for start in range(0, max(len(trace), 1), _CHUNK_OPS):
        ops = take_rows(trace.ops, slice(start, start + _CHUNK_OPS))
        modules = layer_of[ops["site"]]
        calls = np.cumsum(np.diff(modules, prepend=-1) != 0)  # Consecutive ops of one module are one call of it.
        rows = np.flatnonzero((modules >= 0) & (ops["outputs"] > 0))
        values = _root_mean_squares(trace, trace.tensor_rows(ops["first_output"][rows]), sizes)
        rows, values = rows[~np.isnan(values)], values[~np.isnan(values)]
        output = (np.diff(calls[rows], append=-1) != 0) | (modules[rows] == 0)  # A call's last value is its output.
        parts.append(_samples(steps, ops["step"][rows[output]], modules[rows[output]], values[output]))
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


def _root_mean_squares(trace: Trace, tensors: Column, sizes: Lookup) -> Column:
    """With -inf alone a tensor is most likely a mask, whose magnitude means nothing."""
    flags, size = trace.tensors["flags"][tensors], sizes[trace.tensors["spec"][tensors]]
    is_unknown = (tensors < 0) | (size == 0) | (flags & NONFINITE != 0)
    values = np.where(is_unknown, np.nan, np.abs(trace.tensors["norm"][tensors]) / np.sqrt(np.maximum(size, 1)))
    return np.where(flags & (NAN | POS_INF), np.inf, values)
