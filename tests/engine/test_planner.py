import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engine.programs import built
from numpy.testing import assert_array_equal

import eagerdbg.engine as E
from eagerdbg.engine.arena import arena_size

ROW = np.arange(16, dtype="float32")


def planner_of(*dims, parents=None):
    planner = E.Planner()
    for id, each in enumerate(dims):
        planner.register(id, E.TensorInfo(E.shape(each)))
    planner.set_parents(parents or {})
    return planner


def play(planner, uses):
    """`+1` is the first use of tensor 1, and `-1` its last."""
    for use in uses.split():
        (planner.notify_first_use if use[0] == "+" else planner.notify_last_use)(int(use[1:]))
    planner.prepare()
    planner.allocate()
    return planner


def test_the_phases_come_in_order():
    planner = planner_of(4)
    assert (planner.is_registered(0), planner.is_registered(99)) == (True, False)
    with pytest.raises(E.PlanError, match="allocate before prepare"):
        planner.allocate()
    planner.prepare()
    with pytest.raises(E.PlanError, match="register tensor 1 after prepare"):
        planner.register(1, E.TensorInfo(E.shape(4)))
    with pytest.raises(E.PlanError, match="before allocate"):
        planner.release_constants()


def test_a_use_count_may_be_supplied_or_repeated_but_not_contradicted():
    planner = planner_of(4)
    planner.set_use_count(0, 2)
    planner.set_use_count(0, 2)
    assert planner.infos[0] == (E.shape(4), None, 2)
    with pytest.raises(E.PlanError, match="2 uses, not 3"):
        planner.set_use_count(0, 3)


def test_the_order_of_uses_is_the_clock_and_nothing_is_placed_until_allocate():
    planner = planner_of(16, 16)
    planner.notify_first_use(0)
    planner.notify_last_use(0)
    assert not planner.lifetimes
    assert play(planner, "+1 -1").arena_bytes == 64
    assert play(planner_of(16, 16), "+0 +1 -0 -1").arena_bytes == 128


def test_setting_parents_replaces_the_map_and_ignores_unregistered_children():
    planner = planner_of(8, 4, 4, parents={1: (0, (0,))})
    planner.set_parents({2: (0, (4,)), 77: (78, (0,))})
    play(planner, "")
    assert set(planner.lifetimes) == {0, 1}
    planner.tensor(0)[:] = range(8)
    assert planner.tensor(2).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("child", "parents", "cause"),
    [
        (E.TensorInfo(E.shape(4)), {1: (0, (1,))}, "out of bounds"),
        (E.TensorInfo(E.shape(2)), {1: (0, (-1,))}, "out of bounds"),
        (E.TensorInfo(E.shape(4)), {1: (0, (0,)), 0: (1, (0,))}, "its own ancestor"),
        (E.TensorInfo(E.shape(4)), {1: (5, (0,))}, "tensor 5 is not registered"),
        (E.TensorInfo(E.shape(4, "int32")), {1: (0, (0,))}, "int32.*float32"),
        (E.TensorInfo(E.shape(4), ROW[:4]), {1: (0, (0,))}, "is a constant"),
    ],
)
def test_an_impossible_child_is_an_error(child, parents, cause):
    planner = planner_of(4, parents=parents)
    planner.register(1, child)
    with pytest.raises(E.PlanError, match=cause):
        planner.prepare()


def test_only_the_direct_parent_has_a_subtensor():
    planner = planner_of(8, 4, 2, 2, parents={1: (0, (0,)), 2: (1, (0,)), 3: (1, (2,)), 9: (1, (0,))})
    assert [planner.is_subtensor_of(*pair) for pair in [(0, 1), (0, 2), (1, 0), (1, 9), (8, 1)]] == [True] + [False] * 4
    assert [planner.are_subtensors_of(1, ids) for ids in ([2, 3], [], [2, 0])] == [True, True, False]


def test_parents_are_described_before_children_in_any_registration_order():
    planner = play(planner_of((1, 1), (2, 2), (3, 4), parents={0: (1, (1, 0)), 1: (2, (1, 2))}), "")
    assert list(planner.descriptors) == [2, 1, 0]
    assert [planner.root_of(id) for id in range(3)] == [2, 2, 2]
    planner.tensor(2).flat = range(12)
    assert planner.tensor(0).item() == 10


def test_a_small_view_keeps_its_big_parent_alive():
    planner = play(planner_of(1024, 1, 1024, parents={1: (0, (0,))}), "+0 +1 -0 +2 -2 -1")
    assert planner.lifetimes[0][:2] == (0, 6)
    assert planner.arena_bytes == 8192


def test_constants_arena_and_scratch_are_separate_pools():
    planner = planner_of(16)
    planner.register(1, E.TensorInfo(E.shape(16), ROW))
    planner.reserve_scratch(256)
    pools = play(planner, "+0 +1 -0 -1").pools
    assert (pools.arena.nbytes, pools.scratch.nbytes, list(pools.constants)) == (64, 256, [1])
    assert not np.shares_memory(pools.arena, pools.scratch)
    assert np.shares_memory(planner.tensor(0), pools.arena)
    assert_array_equal(planner.tensor(1), ROW)


def test_finished_constants_are_released_unless_they_have_several_users():
    planner = E.Planner()
    for id, users in enumerate([1, 2, 1]):
        planner.register(id, E.TensorInfo(E.shape(16), ROW, users))
    play(planner, "")
    planner.mark_finished(0)
    planner.mark_finished(1)
    planner.release_constants()
    assert list(planner.pools.constants) == [1, 2]
    with pytest.raises(E.PlanError, match="released"):
        planner.tensor(0)


def plan(function, *arrays):
    tracker, handle = built(function, *arrays)
    executable = E.Executable(tracker.lower(handle, E.Config(poison=True)))
    np.testing.assert_equal(executable(*arrays), E.run(tracker, handle, *arrays, config=E.Config(planned=False)))
    return executable, executable.schedules[handle]


def test_outputs_start_before_inputs_end_and_results_and_their_views_live_to_the_end():
    def function(x):
        first = E.sin(x)
        second = -first
        return first[:1], E.neg(-second)

    _, schedule = plan(function, ROW)
    assert {root: life[:2] for root, life in schedule.lifetimes.items()} == {1: (1, 8), 2: (2, 5), 4: (4, 6), 5: (5, 8)}
    assert schedule.planner.arena_bytes == 3 * 64
    assert all(schedule.planner.tensor(root).ctypes.data % 64 == 0 for root in schedule.lifetimes)


def test_concat_inputs_are_written_in_place_and_concats_nest():
    _, schedule = plan(lambda x: E.concat([E.concat([-x, x * x], 1), E.sin(x)], 1), ROW.reshape(4, 4))
    assert schedule.planner.are_subtensors_of(3, [1, 2])
    assert schedule.planner.are_subtensors_of(5, [3, 4])
    assert [schedule.planner.descriptors[id].offset for id in (1, 2, 4)] == [0, 16, 32]
    assert schedule.planner.arena_bytes == 3 * 64


@pytest.mark.parametrize(
    "parts",
    [
        lambda x, y: [y, ROW],
        lambda x, y: [y, x],
        lambda x, y: [y, y],
        lambda x, y: [y, (x * x)[2:]],
        lambda x, y: [y, x > 0],
        lambda x, y: [y, E.concat([y, x * x])],
    ],
    ids=["constant", "parameter", "repeated", "view", "other dtype", "already a child"],
)
def test_concat_falls_back_to_copying(parts):
    executable, schedule = plan(lambda x: E.concat(parts(x, -x)), ROW)
    concat = executable.module.entry.instructions[-1].operands[0]
    assert not any(schedule.planner.is_subtensor_of(concat, id) for id in range(concat))


def test_values_held_by_tuples_and_reshapes_of_strided_values_survive_poisoning():
    def function(x):
        held = x.builder.tuple(-x, x.builder.tuple(x * x))
        left = E.sin(x)
        joined = E.concat([left, E.cos(x)], 1)
        noise = ((x + 1) * 2 + 3) * 4
        return noise, held[1][0].T.reshape(-1), held[0][1], left.reshape(-1) * 2, joined

    results = plan(function, ROW.reshape(4, 4))[0](ROW.reshape(4, 4))
    assert_array_equal(results[1], (ROW * ROW).reshape(4, 4).T.ravel())


def test_poison_overwrites_freed_ranges():
    _, schedule = plan(lambda x: (-x).sum(), ROW)
    assert np.isnan(schedule.planner.tensor(1)).all()


def test_a_module_runs_again_and_on_many_threads_without_changing_earlier_results():
    executable, schedule = plan(lambda x: (x + ROW) * 2, ROW)
    assert not schedule.planner.pools.constants
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: executable(ROW * k), range(200)))
    assert_array_equal(results, [(ROW * k + ROW) * 2 for k in range(200)])


def assert_disjoint(buffers, offsets):
    (start, end, size), low = np.array(buffers).T, np.array(offsets)
    real = (start < end) & (size > 0)
    clash = (
        (start[:, None] < end) & (start < end[:, None]) & (low[:, None] < low + size) & (low < (low + size)[:, None])
    )
    assert (clash & real & real[:, None]).sum() == real.sum()
    assert low.min() >= 0


@pytest.mark.parametrize("seed", range(30))
def test_buffers_alive_together_never_overlap_and_offsets_are_aligned_and_deterministic(seed):
    chance = random.Random(seed)
    starts = [chance.randrange(-5, 40) for _ in range(chance.randrange(1, 80))]
    buffers = [
        (start, start + chance.randrange(15), chance.randrange(10 ** chance.choice([1, 3, 12]))) for start in starts
    ]
    options = {"alignment": chance.choice([1, 16]), "effort": chance.choice([0, 0.003])}
    offsets = E.plan_arena(buffers, **options)
    assert_disjoint(buffers, offsets)
    assert all(type(offset) is int and offset % options["alignment"] == 0 for offset in offsets)
    assert offsets == E.plan_arena(iter(buffers), **options)


def tiling(seed, count):
    """Cuts a rectangle into buffers, so that a perfect packing exists."""
    chance, pieces = random.Random(seed), [(0, 1000, 1000)]
    while len(pieces) < count:
        pieces.sort(key=lambda piece: (piece[1] - piece[0]) * piece[2])
        start, end, size = pieces.pop()
        time, part = chance.randint(start, end), chance.randint(0, size)
        pieces += chance.choice(
            [[(start, time, size), (time, end, size)], [(start, end, part), (start, end, size - part)]]
        )
    return pieces


def test_the_search_comes_close_to_a_perfect_packing():
    problems = [tiling(seed, 100) for seed in range(4)]
    single, searched = (
        [arena_size(each, E.plan_arena(each, effort=effort)) for each in problems] for effort in (0, 0.1)
    )
    assert np.mean(searched) <= 1100 < np.mean(single)


def test_too_many_buffers_to_search_are_still_packed_well():
    nested = [(start, 6000 - start, 1 + start % 7) for start in range(3000)]
    offsets = E.plan_arena(nested)
    assert_disjoint(nested, offsets)
    assert arena_size(nested, offsets) == E.max_live(nested)


def test_no_buffers_need_no_offsets():
    assert E.plan_arena([]) == []
    assert E.plan_arena(np.array([[0, 1, 8], [1, 2, 8], [3, 3, 8]])) == [0, 0, 0]


@pytest.mark.parametrize(
    ("bad", "cause"), [((2, 1, 8), "ends first"), ((0, 1, -8), "negative"), ((0, 1), "three integers")]
)
def test_an_ill_formed_buffer_is_named(bad, cause):
    with pytest.raises(E.PlanError, match=f"buffer 1 .*{cause}"):
        E.plan_arena([(0, 1, 1), bad])
