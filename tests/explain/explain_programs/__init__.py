"""Small PyTorch programs, with model-labelled verdicts. `# cause` marks the line that `explain` has to name."""

from explain_programs import data, gradients, growth, healthy, latent, masks, outputs, precision, raising, values
from explain_programs.kit import FAULTS, HEALTHY

__all__ = [
    "FAULTS",
    "HEALTHY",
    "data",
    "gradients",
    "growth",
    "healthy",
    "latent",
    "masks",
    "outputs",
    "precision",
    "raising",
    "values",
]
