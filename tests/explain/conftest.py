import contextlib
import gc
import sys
import warnings
from pathlib import Path

import pytest
import torch

import eagerdbg

sys.path.insert(0, str(Path(__file__).parent))  # For `explain_programs`.


@pytest.fixture(scope="module")
def _quick_collections():
    """Each recording collects and searches the heap, which PyTorch's own objects would make slow."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def record(tmp_path, _quick_collections):
    """Records a function, and opens its trace. `raises` is for a program that ends in an exception."""

    def record_program(program, raises=False, **options):
        gc.collect()  # An earlier program's optimizer would count as this one's.
        torch.manual_seed(0)
        ending = pytest.raises((RuntimeError, ValueError, IndexError, KeyError)) if raises else contextlib.nullcontext()
        with warnings.catch_warnings(), ending, eagerdbg.record(tmp_path / "trace", **options):
            warnings.simplefilter("ignore")
            program()
        return eagerdbg.open(tmp_path / "trace")

    return record_program
