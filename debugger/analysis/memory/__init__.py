"""The peak of a run's memory, what is alive at it, and what stays alive for longer than it should."""

from eagerdbg.analysis.memory.findings import (
    Buffer,
    DeviceMemory,
    GrowingGraph,
    MemoryReport,
    Pile,
    Pinned,
    Share,
    UnusedGraph,
)
from eagerdbg.analysis.memory.report import memory, memory_run

__all__ = [
    "Buffer",
    "DeviceMemory",
    "GrowingGraph",
    "MemoryReport",
    "Pile",
    "Pinned",
    "Share",
    "UnusedGraph",
    "memory",
    "memory_run",
]
