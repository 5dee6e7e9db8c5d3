import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core.distributed.placement import moves, rank_loads, rebalance_experts


def layout(experts, spares, ranks):
    slots = np.arange(min(max(experts + spares, ranks), experts * ranks))
    return slots % experts, slots * ranks // len(slots)


@settings(max_examples=60)
@given(st.integers(1, 20), st.integers(0, 12), st.integers(1, 7), st.integers(0, 99))
def test_every_expert_stays_somewhere_and_the_moves_lead_there(experts, spares, ranks, seed):
    random = np.random.default_rng(seed)
    (placement, slot_ranks), nodes = layout(experts, spares, ranks), np.arange(ranks) // 2
    for _ in range(3):
        load = np.floor(random.pareto(1, experts) * 5)
        planned = rebalance_experts(load, placement, slot_ranks, nodes)
        assert set(planned) == set(range(experts))
        assert np.isclose(rank_loads(load, planned, slot_ranks).sum(), load.sum())
        moved = placement.copy()
        for source, target in moves(placement, planned, slot_ranks, nodes):
            moved[target] = placement[source]
        assert (moved == planned).all()
        placement = planned


def test_a_hot_expert_gets_the_spares_on_ranks_of_their_own():
    placement, slot_ranks = layout(9, 3, 4)
    load = np.array([1.0] * 8 + [40])
    planned = rebalance_experts(load, placement, slot_ranks, np.zeros(4, int))
    assert slot_ranks[planned == 8].tolist() == [0, 1, 2, 3]
    assert rank_loads(load, planned, slot_ranks).tolist() == [12] * 4


def test_an_even_load_moves_nothing():
    placement, slot_ranks = layout(16, 0, 4)
    assert (
        rebalance_experts(np.full(16, 9.0), placement, slot_ranks, np.zeros(4, int)) == placement
    ).all()


def test_experts_leave_their_node_only_if_that_is_needed():
    (placement, slot_ranks), nodes = layout(8, 0, 4), np.array([0, 1, 0, 1])

    def crossings(load):
        planned = rebalance_experts(np.array(load, float), placement, slot_ranks, nodes)
        assert rank_loads(np.array(load, float), planned, slot_ranks).tolist() == [10] * 4
        pairs = moves(placement, planned, slot_ranks, nodes)
        return sum(
            nodes[slot_ranks[source]] != nodes[slot_ranks[target]] for source, target in pairs
        )

    assert crossings([9, 9, 1, 1, 1, 1, 9, 9]) == 0
    assert crossings([9, 9, 1, 1, 9, 9, 1, 1]) == 4


@pytest.mark.parametrize("nodes", [[0, 0, 1, 1], [0, 1, 0, 1]])
def test_a_spare_copy_stays_on_its_experts_node(nodes):
    # Experts 0 and 3 are hot, and 4 and 5 each have a copy to spare.
    placement, slot_ranks = np.array([0, 4, 1, 4, 2, 5, 3, 5]), np.arange(8) // 2
    load, nodes = np.array([20.0, 1, 1, 20, 1, 1]), np.array(nodes)
    planned = rebalance_experts(load, placement, slot_ranks, nodes)
    assert rank_loads(load, planned, slot_ranks).tolist() == [11] * 4
    pairs = nodes[slot_ranks[moves(placement, planned, slot_ranks, nodes)]]
    assert len(pairs) == 2 and (pairs[:, 0] == pairs[:, 1]).all()


def test_a_copy_comes_from_the_nearest_holder():
    old, new = np.array([0, 1, 0, 1]), np.array([0, 1, 0, 0])
    assert moves(old, new, np.arange(4), nodes=np.array([0, 0, 1, 1])) == [(2, 3)]
