"""`grad`: from a function to its gradient, run eagerly or appended to the computation that is being built."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerdbg.engine.context import changed, context
from eagerdbg.engine.eager import Tensor, apply, backpropagate, tensor
from eagerdbg.engine.errors import GradientError, user_place
from eagerdbg.engine.gradients import append_gradients
from eagerdbg.engine.operand import Operand
from eagerdbg.engine.tape import Link, ancestry, downstream
from eagerdbg.engine.tree import tree_leaves, tree_like, tree_map
from eagerdbg.engine.value import Value

Function = Callable[..., Any]


def grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of a scalar function. An argument may be a list, tuple or dict, and its gradient is one too."""
    both = value_and_grad(function, argnums)
    return functools.wraps(function)(lambda *arguments, **named: both(*arguments, **named)[1])


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def differentiated(*given: Any, **named: Any) -> tuple[Any, Any]:
        arguments = list(given)
        if not all(-len(given) <= number < len(given) for number in numbers):
            raise GradientError(f"{user_place()}: argnums is {argnums}, but there are {len(given)} arguments")
        for number in numbers:
            arguments[number] = tree_map(_source, arguments[number])
        chosen = tuple(arguments[number] for number in numbers)
        sources = tree_leaves(chosen)
        with changed(context, taping=True):
            loss = function(*arguments, **named)
        if not isinstance(loss, Operand):
            raise GradientError(f"{user_place()}: the function returned a {type(loss).__name__}, not a tensor")
        if isinstance(loss, Value):
            found: Sequence[Operand] = append_gradients(loss, sources)
        else:
            loss, found = _eagerly(loss, sources)
        gradients = tree_like(chosen, found)
        return loss, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def _source(argument: Any) -> Any:
    """A stand-in for the argument, so that the function's other routes to the same tensor are not counted."""
    source = apply("identity", argument)
    if source.dtype.kind != "f":
        raise GradientError(f"{user_place()}: only floats have gradients, not {source.dtype}")
    if isinstance(source, Tensor) and source.link is None:
        source.link = Link()
    return source


def _eagerly(loss: Any, sources: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    stops = {source.link for source in sources if source.link}
    links = ancestry(loss.link) if loss.link else []
    # The gradients stay differentiable only if something outside may ask; else a training loop would keep every tape.
    nested = context.taping and any(link.step is None and link not in stops for link in links)
    with changed(context, taping=nested):
        found = backpropagate(loss, downstream(links, stops), stops)
    with changed(context, phase="backward"):
        arrived = [found[x.link] if x.link in found else tensor(np.zeros(x.shape, x.dtype)) for x in sources]
    gradients = [Tensor(each.cell, each.link) for each in arrived]  # Two sources may have received the same tensor.
    return loss if nested else Tensor(loss.cell), gradients
