import pytest
import torch
from injection import cpu_hardware, place, plan_of

from baton.errors import ClusterError

CPU = cpu_hardware(torch.float32, 2**34)


def plan_for(base, trainers, **more):
    return plan_of(base | {"cluster": {"runtime": "ray", "trainers": trainers, **more}})


@pytest.mark.parametrize(
    ("nodes", "free", "shard_size"),
    [
        ("aaaa", 2**34, 4),
        ("aabb", 2**34, 2),
        ("aabb", 2**10, 4),  # one node has no room for a copy
        ("aaab", 2**34, 4),
        ("abcd", 2**34, 4),
    ],
)
def test_a_copy_stays_within_a_node_where_nodes_are_equal_and_have_room(
    base, nodes, free, shard_size
):
    ranks = [CPU, CPU, cpu_hardware(torch.float32, free), CPU]
    assert place(plan_for(base, 4), ranks, nodes).shard_size == shard_size


def test_the_users_shard_size_wins(base):
    assert place(plan_for(base, 4, shard_size=1), [CPU] * 4, "aabb").shard_size == 1


def test_ranks_that_would_compute_differently_are_refused(base):
    with pytest.raises(ClusterError, match="float32 on cpu, but rank 1 in bfloat16"):
        place(plan_for(base, 2), [CPU, cpu_hardware(torch.bfloat16, 2**34)], "ab")
