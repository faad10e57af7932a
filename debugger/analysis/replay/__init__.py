"""Runs a faulty computation again, as recorded and in float64, and tests its rewrite on the same numbers."""

from eagerdbg.analysis.replay.findings import OpError, Replay, Trial
from eagerdbg.analysis.replay.verdict import replay, replay_run

__all__ = ["OpError", "Replay", "Trial", "replay", "replay_run"]
