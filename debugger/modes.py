"""How much a trace says about each tensor."""

from enum import Enum

from eagerdbg.errors import EagerdbgError


class Mode(Enum):
    NO_TENSOR = "no-tensor"
    SHAPE = "shape"
    CURT_HEALTH = "curt-health"
    CONCISE_HEALTH = "concise-health"
    FULL_HEALTH = "full-health"
    FULL_TENSOR = "full-tensor"

    @classmethod
    def parse(cls, text: str) -> "Mode":
        """Accept our spelling and TensorFlow's, in any letter case."""
        try:
            return cls(text.strip().lower().replace("_", "-"))
        except ValueError:
            choices = ", ".join(mode.value for mode in cls)
            raise EagerdbgError(f"unknown mode {text!r}: choose from {choices}") from None

    @property
    def checks_health(self) -> bool:
        return self not in (Mode.NO_TENSOR, Mode.SHAPE)

    @property
    def profiles(self) -> bool:
        """Whether every tensor gets sign counts, a range, a mean and a digest."""
        return self in (Mode.FULL_HEALTH, Mode.FULL_TENSOR)


DEFAULT_MODE = Mode.CONCISE_HEALTH
