import inspect

import pytest
from explain_programs import FAULTS, HEALTHY, raising

from eagerdbg.text import to_json

# An accelerator's summaries have no counts, and few of its ops have capsules.
UNKNOWN_ON_AN_ACCELERATOR = {
    "a_computed_infinity_is_chosen_beside_written_ones",
    "computed_infinities_are_replaced_by_written_ones",
    "just_the_spoiled_prediction_is_left_out",
    "the_mean_of_maps_that_lack_the_same_places_is_saved",
}
NEEDS_SHARED_MEMORY = {"buffer_filled_through_numpy"}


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


@pytest.mark.parametrize("name", [name for name in [*FAULTS, *HEALTHY] if name not in NEEDS_SHARED_MEMORY])
def test_on_an_accelerator(name, record):
    fault = FAULTS.get(name)
    program = fault.program if fault else HEALTHY[name]
    found = record(program, raises=bool(fault) and inspect.getmodule(program) is raising, deferred=True).explain()
    expected = "unknown" if name in UNKNOWN_ON_AN_ACCELERATOR else "fault" if fault else "healthy"
    assert found.verdict == expected, found
    if expected == "fault":
        assert (found.cause.phase, found.cause.kind) == (fault.phase, fault.kind), found
        assert found.cause.line in fault.lines, found
