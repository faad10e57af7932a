"""Compiled code stays compiled, and each call of a compiled graph is recorded as one execution."""

import functools
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.guards import never_compiled
from eagerdbg.recorder.adapters.pytorch.members import tensors_in
from eagerdbg.recorder.adapters.pytorch.opaque import make_backward_opaque, run_opaque
from eagerdbg.recorder.adapters.pytorch.presence import active_mode
from eagerdbg.recorder.imports import when_imported
from eagerdbg.recorder.patches import replace_attribute

_graph_numbers = itertools.count()  # Dynamo keeps its graphs for longer than a recording lasts.


def follow_compilation(eager: bool, undo: ExitStack) -> None:
    def patch(dynamo: ModuleType) -> None:
        if eager:
            undo.enter_context(dynamo.set_stance("force_eager"))
        original = dynamo.output_graph.OutputGraph.call_user_compiler

        @functools.wraps(original)
        def compile_as_region(*args: Any, **kwargs: Any) -> Any:
            return _as_region(original(*args, **kwargs), f"compiled-{next(_graph_numbers)}")

        replace_attribute(dynamo.output_graph.OutputGraph, "call_user_compiler", compile_as_region, undo)

    when_imported("torch._dynamo", patch, undo)


def _as_region(compiled: Callable[..., Any], graph_id: str) -> Callable[..., Any]:
    @never_compiled
    def region(*args: Any) -> Any:
        first_node = torch._C._autograd._get_sequence_nr()
        result = run_opaque("torch.compile", graph_id, compiled, args)
        if active_mode():
            for node in {tensor.grad_fn for tensor in tensors_in(result)} - {None}:
                if type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= first_node:
                    make_backward_opaque(node, "torch.compile_backward", graph_id)
        return result

    # Callers look for marks such as `_boxed_call`. Dynamo's own would lead it straight to the inner function.
    marks = {} if isinstance(compiled, torch.nn.Module) else getattr(compiled, "__dict__", {})
    vars(region).update({name: mark for name, mark in marks.items() if not name.startswith(("_torchdynamo", "__"))})
    return region
