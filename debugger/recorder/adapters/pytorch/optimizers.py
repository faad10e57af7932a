"""Finds a program's optimizers, and what they train."""

import gc
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.members import local_tensor, tensors_in

Trained = list[tuple[Any, Any]]  # Parameters with their gradients.


def trained_tensors(optimizer: Any) -> Trained:
    pairs = [
        (local_tensor(parameter), local_tensor(gradient))
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None
    ]
    return [pair for pair in pairs if pair[0] is not None and pair[1] is not None]


def living_optimizers() -> list[Any]:
    """It looks at every object, which takes a tenth of a second."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    return [each for each in gc.get_objects() if type(each) in wanted]


def train_any(optimizers: list[Any], losses: Any) -> bool:
    """Whether one of the optimizers holds a leaf of the losses' graph."""
    held = {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    nodes = [loss.grad_fn for loss in tensors_in(losses) if loss.grad_fn is not None]
    visited = set(nodes)
    for node in nodes:
        if id(getattr(node, "variable", None)) in held:
            return True
        following = {each for each, _ in node.next_functions if each is not None} - visited
        nodes += following
        visited |= following
    return False
