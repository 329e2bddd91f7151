from collections import Counter

import pytest

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("process_on_nodes", [[2, 1], [1, 2]])
def test_an_uneven_pool_gives_each_node_its_own_count(cluster, process_on_nodes):
    ranks, world_sizes, local_sizes, nodes = zip(
        *cluster.ask("uneven_pool", process_on_nodes), strict=True
    )
    assert (ranks, world_sizes) == ((0, 1, 2), (3, 3, 3))
    counts = Counter(nodes)
    assert sorted(counts.values()) == [1, 2]
    assert list(nodes) == list(counts.elements())  # a node's ranks are adjacent
    assert list(local_sizes) == [counts[node] for node in nodes]


@pytest.mark.parametrize(
    ("process_on_nodes", "wanted", "available"),
    [([3], "3", "2"), ([2, 2, 1], "5", "4")],
    ids=["no node is large enough", "the cluster is too small"],
)
def test_a_pool_that_does_not_fit_fails_in_seconds(cluster, process_on_nodes, wanted, available):
    message, seconds = cluster.ask("refusal", process_on_nodes)
    assert seconds < 15
    assert wanted in message and available in message
    assert cluster.ask("leftovers") == []
