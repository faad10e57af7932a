"""Makes small traces by hand, and takes files apart."""

import numpy as np

from eagerdbg.log.entries import Frame, Site, Spec, Stack, Tensor, Text
from eagerdbg.log.framing import frame, scan
from eagerdbg.log.layout import CHECKED, FORMAT_VERSION, Owner
from eagerdbg.log.writer import Writer
from eagerdbg.protos.debug_event_pb2 import Header
from eagerdbg.trace.processes import open_processes

STACK = Stack(1, None, (Frame(1, "chain.py", 7, "main", Owner.USER),), "")
SPEC = Spec(1, "float32", (2,), (1,), "cpu", 8)


def write_chain(folder, indexes, end=True, op_type="aten.neg.default", stack=STACK, extra=None, **header):
    """One segment. Execution i turns tensor i into tensor i + 1, and each step has two."""
    folder.mkdir(parents=True, exist_ok=True)
    header = {"format_version": FORMAT_VERSION, "mode": "concise-health", "first_index": indexes[0]} | header
    writer = Writer(folder, "chain", Header(**header))
    site = Site(1, op_type, "forward", stack)
    for index in indexes:
        operand, result = (Tensor(each, each + 1, SPEC, CHECKED, 1.0, None) for each in (index, index + 1))
        writer.add_executions([index], [1.0], [index // 2], [site], [Text(1, "{}")], [index], [[operand]], [[result]])
    if end:
        writer.notes.end.executions = indexes[-1] + 1
    if extra:
        extra(writer)
    writer.flush()
    writer.streams.close()
    return folder


def file_of(folder, stream):
    (path,) = folder.glob(f"*.{stream}")
    return path


def payloads_of(path):
    data = path.read_bytes()
    return list(scan(data).payloads(data))


def rewrite(path, payloads):
    path.write_bytes(b"".join(map(frame, payloads)))


def opened(folder, **options):
    (trace,) = open_processes(folder, **options)
    return trace


def assert_same_tables(one, other):
    for table, columns in one.tables.items():
        for name, column in columns.items():
            np.testing.assert_array_equal(column, other.tables[table][name], f"{table}.{name}")
    assert one.losses == other.losses
