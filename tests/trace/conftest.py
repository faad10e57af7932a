import json
import sys
from pathlib import Path

import pytest
from support import record_source

from eagerdbg.cli.main import main

sys.path.append(str(Path(__file__).parent))

TRAINING = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        shift = 10 if step < 2 else -10
        loss = (model(torch.ones(2, 3)) + shift).log().mean()  # cause
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "eagerdbg"


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a small trace go the way of a large one: through many batches, into files."""
    monkeypatch.setattr("eagerdbg.trace.index.PERSIST_FROM_BYTES", 0)
    monkeypatch.setattr("eagerdbg.trace.batches.CHUNK_BYTES", 4096)
    monkeypatch.setattr("eagerdbg.trace.indexer._NOTES_CHUNK_BYTES", 1)
    monkeypatch.setattr("eagerdbg.trace.store._MAPPED_FROM_BYTES", 1)


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """The folder of a real run of three steps, whose last loss is NaN."""
    return record_source(tmp_path_factory.mktemp("training"), TRAINING, mode="full-health").path


class Outcome:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def rows(self):
        assert self.status != 2, self.err
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def json(self):
        (row,) = self.rows
        return row

    @property
    def error(self):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1)
        return self.err


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(*words):
        capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run
