import inspect

import pytest
from explain_programs import FAULTS, HEALTHY, raising

from eagerdbg.text import to_json


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, record):
    fault = FAULTS[name]
    found = record(fault.program, raises=inspect.getmodule(fault.program) is raising).explain()
    assert found.verdict == "fault"
    cause = found.cause
    assert (cause.file, cause.phase, cause.kind) == (inspect.getfile(fault.program), fault.phase, fault.kind), found
    assert cause.line in fault.lines, found
    assert fault.step in (None, cause.step), found
    assert fault.says in f"{cause.reason} {cause.fix}"
    assert "# cause" in repr(found) and to_json(found)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, record):
    found = record(HEALTHY[name]).explain()
    assert (found.verdict, found.cause) == ("healthy", None), found
