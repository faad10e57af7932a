"""The adapter's entry. It imports the rest only once it knows that PyTorch has what that needs."""

from contextlib import ExitStack

import torch

from eagerdbg.errors import EagerdbgError
from eagerdbg.recorder.recorder import Recorder

OLDEST = (2, 10)


def attach(recorder: Recorder, undo: ExitStack) -> None:
    if torch.__version__ < OLDEST:
        raise EagerdbgError(
            f"PyTorch {torch.__version__} is too old to record: it takes {OLDEST[0]}.{OLDEST[1]} or later"
        )
    from eagerdbg.recorder.adapters.pytorch.wiring import connect

    connect(recorder, undo)
