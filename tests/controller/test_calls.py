"""What a call does, alike in process and on Ray."""

import asyncio

import pytest

from baton.controller import Dispatch, Execute, LocalWorkerGroup, register, register_dispatch_mode
from baton.controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from baton.controller.runtime import open_runtime
from controller.workers import Mixed, Plain, Total


@pytest.fixture(scope="module", params=["local", "thread", "ray"])
def groups(request):
    if request.param == "local":
        with LocalWorkerGroup(Plain, 100, world_size=2) as plain:
            yield plain, LocalWorkerGroup(Mixed, base=100, world_size=2)
        return
    if request.param == "thread":
        with open_runtime("local") as runtime:
            yield [runtime.group(runtime.pool(2), cls, 100) for cls in (Plain, Mixed)]
        return
    request.getfixturevalue("cluster")
    pool = RayResourcePool([2], use_gpu=False)
    recipes = RayClassWithInitArgs(Plain, 100), RayClassWithInitArgs(Mixed, base=100)
    yield [RayWorkerGroup(pool, recipe, timeout_s=30) for recipe in recipes]
    pool.release()


@pytest.fixture(params=[0, 1], ids=["plain", "mixed"])
def group(groups, request):
    return groups[request.param]


def test_one_to_all_sends_a_list_of_world_size_whole(group):
    assert group.to_all(["a", "b"]) == [(0, ["a", "b"]), (1, ["a", "b"])]
    assert group.to_all(value=["a", "b"]) == [(0, ["a", "b"]), (1, ["a", "b"])]
    assert group.to_all() == [(0, None), (1, None)]


def test_execute_all_spreads_only_when_every_argument_is_a_list_by_rank(group):
    assert group.execute_all_sync("unregistered", [1, 2], k=[3, 4]) == [
        (0, [1], {"k": 3}),
        (1, [2], {"k": 4}),
    ]
    assert group.execute_all_sync("unregistered", [1, 2], k=3)[1] == (1, [[1, 2]], {"k": 3})
    assert group.as_given([1, 2]) == [1, 2]
    assert group.as_given([1, 2, 3]) == [[1, 2, 3]] * 2


def test_dp_compute_gives_each_rank_its_item(group):
    assert group.add([1, 2], y=(10, 20)) == [111, 122]
    with pytest.raises(ValueError, match=r"list of 2 items.*'y' has 3"):
        group.add([1, 2], y=[1, 2, 3])


def test_rank_zero_runs_alone(group):
    assert group.first([1, 2]) == (0, [1, 2])
    assert group.first_as_given([1, 2]) == [1, 2]
    assert group.execute_rank_zero_sync("unregistered", [1, 2]) == (0, [[1, 2]], {})
    assert group.resolve([group.execute_rank_zero("to_all")]) == [(0, None)]


def test_custom_modes(group):
    assert group.total([1, 2, 3, 4, 5]) == 15
    assert group.dealt([1, 2, 3]) == (3, [[1, 3], [2]])


def test_results_pass_from_group_to_group(groups, group):
    refs = groups[0].later(10)
    assert group.add(refs, [0, 0]) == [110, 111]
    assert group.to_all(Total(refs)) == [(0, 21), (1, 21)]
    assert group.to_all(Total(group.later(1))) == [(0, 3), (1, 3)]
    assert group.type_name(Total(refs)) == ["Total"] * 2
    assert group.resolve([*refs, refs[0]]) == [10, 11, 10]


def test_awaited_calls_use_the_same_modes(group):
    async def main():
        assert await group.call("total", [1, 2, 3]) == 6
        assert await group.call("first", "x") == (0, "x")
        assert group.resolve(await group.call("later", 1)) == [1, 2]
        assert await group.call_rank(1, "unregistered", [1, 2], method=3) == (
            1,
            [[1, 2]],
            {"method": 3},
        )
        with pytest.raises(ValueError, match="no rank 2"):
            await group.call_rank(2, "to_all")

    asyncio.run(main())


def test_async_methods_overlap_and_can_be_called_without_a_loop(groups):
    mixed = groups[1]

    async def main():
        return await asyncio.gather(mixed.call("wait_at_gate"), mixed.call("open_gate"))

    assert asyncio.run(main())[0] == [0, 1]
    assert mixed.note_async("x") == [0, 1]


def test_calls_start_in_order_even_when_large_ones_travel_slower(groups):
    mixed, large = groups[1], bytes(2**23)

    async def main():
        await asyncio.gather(
            *(
                mixed.call("note_async" if n % 2 else "note", n, None if n % 3 else large)
                for n in range(12)
            )
        )

    asyncio.run(main())
    assert [seen[-13:] for seen in mixed.note(12)] == [list(range(13))] * 2


def test_a_failed_call_leaves_the_group_usable(group):
    with pytest.raises(TypeError, match="unexpected keyword"):
        group.to_all(wrong=1)
    with pytest.raises(AttributeError, match="absent"):
        group.execute_all_sync("absent")
    assert group.add([0, 0], [0, 1]) == [100, 101]


def test_a_misspelt_method_is_named(group):
    with pytest.raises(AttributeError, match="Did you mean to_all"):
        group.to_al()


def test_workers_know_their_place(group):
    for rank, env in enumerate(group.execute_all_sync("evaluate", lambda w: w.environment)):
        assert (env["RANK"], env["WORLD_SIZE"], env["LOCAL_RANK"]) == (str(rank), "2", "0")
        assert env["RAY_LOCAL_WORLD_SIZE"] == "2"
    assert group.execute_all_sync("__ray_call__", lambda w: w.world_size) == [2, 2]
    assert group.nodes == [group.nodes[0]] * 2
    assert group.pids == group.pid()


def test_senseless_registrations_are_refused():
    with pytest.raises(TypeError, match="with brackets"):
        register(lambda self: None)
    with pytest.raises(ValueError, match="drop all but the first"):
        register(Dispatch.DP_COMPUTE, Execute.RANK_ZERO)
    with pytest.raises(ValueError, match="exists already"):
        register_dispatch_mode("one_to_all", print, print)
