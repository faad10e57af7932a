"""The column algorithms, against plain Python."""

from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from eagerdbg.analysis.diff.keys import encode, is_among, pair_up, split_at, sum_by_group

KEYS = st.lists(st.sampled_from([0, 1, 2, 3, 2**63, 2**64 - 1, 2**64 - 2]), max_size=12)
seeded = settings(derandomize=True, database=None, deadline=None)


def column(keys):
    return np.array(keys, np.uint64)


def numbered(keys):
    return {(key, keys[:at].count(key)): at for at, key in enumerate(keys)}


@seeded
@given(KEYS, KEYS, st.booleans())
def test_nth_occurrences_pair_up(ours, theirs, evenly):
    first, second = numbered(ours), numbered(theirs)
    even = {key for key, count in Counter(ours).items() if count == theirs.count(key)}
    expected = {(first[each], second[each]) for each in first if each in second and (not evenly or each[0] in even)}
    assert set(zip(*pair_up(column(ours), column(theirs), evenly), strict=True)) == expected


@seeded
@given(KEYS, KEYS)
def test_is_among(keys, others):
    assert is_among(column(keys), column(others)).tolist() == [key in others for key in keys]


@seeded
@given(st.lists(KEYS, max_size=4))
def test_sums_of_groups_wrap_around(groups):
    counts = np.array([len(group) for group in groups], int)
    keys = column([key for group in groups for key in group])
    assert sum_by_group(keys, counts).tolist() == [sum(group) % 2**64 for group in groups]


@seeded
@given(st.lists(st.sampled_from([0, 1, 7, 300, 2**20, 2**32 - 1]), max_size=12))
def test_encoding_keeps_every_id(ids):
    with patch("eagerdbg.analysis.bulk.BLOCK_ROWS", 5):
        coded = encode(np.array(ids, np.uint32))
    assert coded.values.tolist() == sorted(set(ids))
    assert coded[:].tolist() == ids


@seeded
@given(st.lists(st.integers(0, 6), max_size=12), st.sets(st.integers(0, 6)), st.booleans())
def test_a_split_keeps_steps_whole_and_their_nodes_in_order(steps, cuts, rising):
    steps, cuts = sorted(steps) if rising else steps, sorted(cuts)
    nodes = sorted(range(len(steps)), key=steps.__getitem__)
    expected = [[node for node in nodes if low <= steps[node] < high] for low, high in pairwise([0, *cuts, 7])]
    assert [part.tolist() for part in split_at(np.array(steps, int), np.array(cuts, int))] == expected
