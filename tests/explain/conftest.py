import contextlib
import gc
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import eagerdbg
from eagerdbg.recorder.options import parse_options
from eagerdbg.recorder.recording import Recording

sys.path.insert(0, str(Path(__file__).parent))  # For `explain_programs`.

_ERRORS = (RuntimeError, ValueError, LookupError, ArithmeticError, OSError, TypeError)


@pytest.fixture(scope="module")
def _thawed_afterwards():
    yield
    gc.unfreeze()


@pytest.fixture
def record(tmp_path, _thawed_afterwards):
    """Records a function, and opens its trace. `raises` is for a program that ends in an exception.

    With `deferred`, the CPU stands in for an accelerator.
    """

    def record_program(program, raises=False, deferred=False, **options):
        gc.freeze()  # Hides earlier programs' optimizers, and spares each recording a search of the whole heap.
        torch.manual_seed(0)
        ending = pytest.raises(_ERRORS) if raises else contextlib.nullcontext()
        recording = Recording(tmp_path / "trace", replace(parse_options(**options), defer_on_cpu=deferred))
        with warnings.catch_warnings(), ending, recording:
            warnings.simplefilter("ignore")
            program()
        run, recorder = eagerdbg.open(tmp_path / "trace"), recording.recorder
        # Where the recorder suspects nothing, `run` calls the program healthy without reading its trace.
        if not (raises or recorder.journal.damage.suspected or recorder.has_failed_op):
            assert run.explain().verdict != "fault"
        return run

    return record_program
