import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamds.order.lanes import Cut
from streamds.order.lattice import endless_lattice, exact_lattice

QUOTAS = st.lists(st.integers(0, 900), min_size=1, max_size=12).filter(any).map(tuple)


@given(QUOTAS, st.integers(1, 64), st.integers(1, 9), st.booleans())
def test_lanes_draw_each_quota_once_between_them(quotas, lanes, unit, whole_units):
    drawn = [[] for _ in quotas]
    for lane in range(lanes):
        lattice, before = exact_lattice(quotas, lane, Cut(lanes, unit, whole_units))
        counts = np.bincount(lattice.turns(0, lattice.length), minlength=len(quotas))
        assert lattice.counts_before(lattice.length).tolist() == counts.tolist()
        for task, count in enumerate(counts):
            drawn[task] += range(before[task], before[task] + count)
    assert list(map(sorted, drawn)) == [list(range(quota)) for quota in quotas]


@given(QUOTAS, st.sampled_from([1, 2, 3, 8, 12, 13, 32, 48, 64]), st.integers(0, 10**9))
def test_a_step_on_fewer_ranks_than_lanes_has_the_shares_and_no_lane_drifts(weights, lanes, draws):
    turns = np.array([endless_lattice(weights, lane, lanes, draws).turns(0, 300) for lane in range(lanes)])
    errors = (turns[:, :, None] == np.arange(len(weights))) - np.array(weights) / sum(weights)
    for ranks in (ranks for ranks in range(1, lanes + 1) if not lanes % ranks):
        assert np.abs(errors.reshape(-1, ranks, 300, len(weights)).sum(axis=1)).max() < (1.001 if ranks == lanes else 2)
    assert np.abs(errors.cumsum(axis=1)).max() < 8


def test_huge_counts_do_not_overflow():
    lattice, _ = exact_lattice((10**15, 3 * 10**15), 5, Cut(8))
    before, turns = lattice.between(10**14, 10**14 + 5000)
    assert (before + np.bincount(turns)).tolist() == lattice.counts_before(10**14 + 5000).tolist()
