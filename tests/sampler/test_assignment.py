from hypothesis import given
from hypothesis import strategies as st

from baton.records import Request
from baton.workers.router import assign


def requests(*groups):
    return {
        ticket: Request((1,) * 8, 9, 1.0, 1.0, None, frozenset(), ticket, group=group)
        for ticket, group in enumerate("".join(groups))
    }


def test_whole_groups_go_to_the_least_loaded():
    shares = assign(requests("aa", "bb", "cc"), {"x": 35, "y": 0, "z": 5}, {})
    assert shares == {"y": [0, 1, 4, 5], "z": [2, 3]}


def test_a_group_returns_to_its_cache_unless_that_server_is_gone():
    homes = {}
    assert assign(requests("a", "b"), {"x": 0, "y": 0}, homes) == {"x": [0], "y": [1]}
    assert assign(requests("b"), {"x": 0, "y": 900}, homes) == {"y": [0]}
    assert assign(requests("b"), {"x": 900, "z": 0}, homes) == {"z": [0]}


def test_one_group_still_fills_several_servers():
    assert assign(requests("aaaa"), {"x": 0, "y": 0}, {}) == {"x": [0, 2], "y": [1, 3]}


@given(st.text("abcd", max_size=30), st.lists(st.integers(0, 99), min_size=1, max_size=5))
def test_each_request_goes_to_one_server(groups, loads):
    shares = assign(requests(groups), dict(enumerate(loads)), {})
    assert sorted(t for share in shares.values() for t in share) == list(range(len(groups)))
