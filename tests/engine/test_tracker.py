import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engine.programs import built, ops

import eagerdbg.engine as E

SCALAR, ONE = E.shape(), np.float32(1)


@pytest.fixture
def nested(tracker):
    """main(x) = middle(x) + leaf(x), with `leaf` pinned at two versions, beside a computation that nobody calls."""
    built(E.exp, ONE, tracker=tracker, name="unrelated")
    leaf = E.Builder(tracker, "leaf")
    doubled = leaf.parameter(0, SCALAR) * 2
    early = leaf.build()
    doubled + 100
    late = leaf.build()
    middle = built(lambda x: x.builder.call(early, x), ONE, tracker=tracker, name="middle")[1]
    return built(lambda x: x.builder.call(middle, x) + x.builder.call(late, x), ONE, tracker=tracker, name="main")[1]


def test_handles_count_from_one_names_may_repeat_and_printing_lists_them(tracker):
    assert [tracker.new_computation(name) for name in "aab"] == [1, 2, 3]
    assert str(tracker) == "1 v0 a\n2 v0 a\n3 v0 b"
    assert tracker.resolve(2).name == "a"


@pytest.mark.parametrize("method", ["resolve", "snapshot", "lower"])
def test_an_unknown_handle_is_quoted(tracker, method):
    with pytest.raises(E.ComputationNotFound, match="handle 42"):
        getattr(tracker, method)(42)


def test_a_version_means_the_same_prefix_for_ever(tracker, b):
    x = b.parameter(0, SCALAR)
    squared = x * x
    early = b.build()
    squared + b.parameter(1, SCALAR)
    b.set_result(x)
    assert (early.version, b.build().version) == (2, 5)
    assert tracker.version_at(squared) == early
    assert E.run(tracker, early, 3) == E.run(tracker, early, 3, 4) == 9
    with pytest.raises(E.ComputationNotFound, match="no version 6"):
        tracker.lower(E.VersionedHandle(1, 6))


def test_a_caller_pins_its_callee_so_even_a_call_of_itself_ends(tracker, b):
    x = b.parameter(0, SCALAR)
    b.call(1, x * 2) + 1
    assert E.run(tracker, b.build(), 5) == 21
    assert E.run(tracker, tracker.load(tracker.snapshot(1)), 5) == 21


def test_a_snapshot_embeds_what_the_entry_reaches_and_nothing_else(tracker, nested):
    snapshot = tracker.snapshot(nested.handle)
    assert (snapshot.entry.name, len(snapshot.entry.instructions)) == ("main", nested.version)
    assert sorted(each.name for each in snapshot.embedded) == ["leaf", "middle"]


def test_a_snapshot_leaves_out_what_only_a_later_version_of_a_callee_calls(tracker, b):
    x = b.parameter(0, SCALAR)
    caller = built(lambda y: y.builder.call(b.build(), y), ONE, tracker=tracker)[1]
    b.call(built(E.exp, ONE, tracker=tracker, name="later")[1], x)
    assert [each.name for each in tracker.snapshot(caller.handle).embedded] == ["main"]


def test_a_snapshot_keeps_constants_bit_for_bit_with_metadata_and_sharding(tracker, b):
    bits = np.uint32([[0x7FC00123, 0x80000000], [1, 0xFF800000]])
    with b.metadata("Const", "odd bits", "modèle one.py", 3), b.sharding(E.Sharding(("a", "b"), (2, 1))):
        b.constant(bits.view("float32").T)
    other = E.Tracker()
    loaded = other.load(tracker.snapshot(1).SerializeToString())
    assert E.run(other, loaded).view("uint32").tolist() == bits.T.tolist()
    assert other.instructions(loaded)[0][:6] == tracker.instructions(1)[0][:6]


def test_loading_makes_independent_copies_whatever_the_embedded_order(tracker, nested):
    snapshot = tracker.snapshot(nested.handle)
    first = tracker.load(snapshot)
    snapshot.embedded.reverse()
    second = tracker.load(snapshot)
    handles = [{each.id.handle for each in tracker.lower(entry).programs} for entry in (nested, first, second)]
    assert handles == [{2, 3, 4}, {5, 6, 7}, {8, 9, 10}]
    assert [E.run(tracker, entry, 3) for entry in (nested, first, second)] == [112] * 3


def close_a_cycle(snapshot):
    callee = snapshot.embedded[1].instructions[1].callees[0]
    callee.handle, callee.version = snapshot.entry.handle, len(snapshot.entry.instructions)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: s.embedded.append(s.embedded[0]), r"computation 2 \('leaf'\) twice"),
        (lambda s: s.embedded.append(s.entry), "'main'.* twice"),
        (lambda s: s.embedded.pop(0), "'middle'.*instruction 1: it calls computation 2, which is missing"),
        (lambda s: s.embedded[0].instructions.pop(), "version 5 of computation 2"),
        (close_a_cycle, "closes a cycle"),
        (lambda s: s.ClearField("entry"), "no entry"),
        (lambda s: s.entry.instructions[3].operands.append(3), "instruction 3: .* not an earlier one"),
        (lambda s: s.entry.instructions[3].shape.dims.append(2), r"add gives float32\[\], not float32\[2\]"),
        (lambda s: setattr(s.entry.instructions[3], "op", "eval"), "no op 'eval'"),
        (lambda s: setattr(s.entry.instructions[0].shape, "dtype", "object"), "not a dtype"),
        (lambda s: setattr(s.embedded[0].instructions[1], "literal", b"x"), "1 bytes do not make a constant"),
    ],
)
def test_an_ill_formed_snapshot_is_rejected_and_changes_nothing(tracker, nested, damage, cause):
    snapshot, before = tracker.snapshot(nested.handle), str(tracker)
    damage(snapshot)
    with pytest.raises(E.SnapshotError, match=cause):
        tracker.load(snapshot)
    assert str(tracker) == before
    assert tracker.new_computation("next") == 5


def test_damaged_bytes_either_load_or_give_a_snapshot_error(tracker, b, nested):
    with b.metadata(source_file="m"), b.sharding("d"):
        b.call(nested, b.parameter(0, E.shape((2, 2)))[::-1].T.var(0).astype("float16").astype("float32").sum())
    data, chance, refused = tracker.snapshot(b.build()).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.choice([0, 1, 2, 3, chance.randrange(256)])
        try:
            E.Tracker().load(bytes(damaged))
        except E.SnapshotError:
            refused += 1
    assert refused > 300


def test_lowering_gives_each_version_once_with_callees_first(tracker, nested):
    config = E.Config(planned=False)
    twice = built(lambda x: x.builder.call(nested, x.builder.call(nested, x)), ONE, tracker=tracker, name="twice")[1]
    module = tracker.lower(twice, config)
    assert [each.name for each in module.programs] == ["leaf", "middle", "leaf", "main", "twice"]
    assert len({each.graph_id for each in module.programs}) == 5
    assert module.config is config
    assert module.entry.id == twice


def test_unreachable_ops_stay_unless_dropped_and_parameters_always_stay(tracker, b, nested):
    x = b.parameter(0, SCALAR)
    b.call(nested, x)
    result = -x
    b.parameter(1, SCALAR)
    b.set_result(result)
    whole, pruned = tracker.lower(b.build()), tracker.lower(b.build(), include_unreachable=False)
    assert "call" in [each.op for each in whole.entry.instructions]
    assert [each.op for each in pruned.entry.instructions] == ["parameter", "neg", "parameter", "result"]
    assert len(pruned.programs) == 1
    assert pruned.entry.signature == whole.entry.signature
    assert E.Executable(pruned)(2, 0) == E.Executable(whole)(2, 0) == -2


def test_threads_get_distinct_handles_and_see_whole_versions(tracker, b):
    def append(x):
        for _ in range(1500):
            x = x + one

    def read(_):
        other = E.Tracker()
        copy, module = other.load(tracker.snapshot(1)), tracker.lower(1, E.Config(planned=False))
        assert E.run(other, copy) == len(ops(other, copy)) + 1
        assert E.Executable(module)() == module.entry.id.version
        return [tracker.new_computation("c") for _ in range(200)]

    one, interval = b.constant(1), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as pool:
            writer = pool.submit(append, one)
            handles = [handle for each in pool.map(read, range(8)) for handle in each]
            writer.result()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(handles) == list(range(2, 1602))
