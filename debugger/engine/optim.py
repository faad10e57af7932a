"""Optimizers. Their updates are ordinary ops, and follow PyTorch's formulas."""

from collections.abc import Iterable, Mapping
from typing import Any

from eagerdbg.engine import observe
from eagerdbg.engine.context import changed, context
from eagerdbg.engine.eager import Tensor, apply
from eagerdbg.engine.errors import EngineError, user_place


class Optimizer:
    """Takes parameters, or a dict of them. One without a name gets its key, or its position."""

    def __init__(self, parameters: Iterable[Tensor] | Mapping[str, Tensor], lr: float, weight_decay: float) -> None:
        named = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters)
        self.parameters: list[Tensor] = []
        self.lr, self.weight_decay = lr, weight_decay
        self.state: dict[Tensor, Any] = {}
        for key, each in named:
            if not isinstance(each, Tensor) or not each.is_parameter:
                raise EngineError(f"{user_place()}: parameter {key!r} was not made by engine.parameter")
            each.name = each.name or (key if isinstance(key, str) else f"parameter{key}")
            each.has_optimizer = True
            self.parameters.append(each)
        self.parameters = list(dict.fromkeys(self.parameters))  # Tied weights are updated once.

    def zero_grad(self) -> None:
        for each in self.parameters:
            each.grad = None

    def step(self) -> None:
        watching = observe.observer
        if watching:
            watching.on_update(self, [each.as_parameter() for each in self.parameters])
        with changed(context, taping=False, phase="optimizer"):
            for each in self.parameters:
                if each.grad is not None:
                    gradient = each.grad + float(self.weight_decay) * each if self.weight_decay else each.grad
                    each.assign(apply("add_scaled", each, self._direction(each, gradient), -float(self.lr)))
        if watching:
            watching.on_update_end(self, [each.as_parameter() for each in self.parameters])

    def _direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        raise NotImplementedError


class SGD(Optimizer):
    def __init__(
        self,
        parameters: Iterable[Tensor] | Mapping[str, Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        self.momentum = momentum

    def _direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if self.momentum:
            velocity = self.state.get(parameter)
            gradient = Tensor(gradient.cell) if velocity is None else float(self.momentum) * velocity + gradient
            self.state[parameter] = gradient
        return gradient


class Adam(Optimizer):
    def __init__(
        self,
        parameters: Iterable[Tensor] | Mapping[str, Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        if not all(0 <= beta < 1 for beta in betas):
            raise EngineError(f"{user_place()}: betas must be at least 0 and below 1, not {betas}")
        self.betas, self.eps = betas, eps

    def _direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        first, second = map(float, self.betas)
        steps, mean, square = self.state.get(parameter, (0, 0.0, 0.0))
        steps += 1
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        self.state[parameter] = (steps, mean, square)
        spread = square.sqrt() / (1 - second**steps) ** 0.5 + float(self.eps)
        direction: Tensor = mean / (1 - first**steps) / spread
        return direction
