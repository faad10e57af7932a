"""How much a trace says about each tensor."""

from enum import Enum

from eagerdbg.text import parse_choice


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
        return cls(parse_choice("mode", text, [mode.value for mode in cls]))

    @property
    def checks_health(self) -> bool:
        return self not in (Mode.NO_TENSOR, Mode.SHAPE)

    @property
    def profiles(self) -> bool:
        """Whether every tensor gets sign counts, a range, a mean and a digest."""
        return self in (Mode.FULL_HEALTH, Mode.FULL_TENSOR)


DEFAULT_MODE = Mode.CONCISE_HEALTH
