"""Rank 1 goes wrong while rank 0 waits for it, and the driver must name rank 1."""

import asyncio
import threading

import psutil
import pytest
from liveness import is_running

from baton.controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from baton.errors import WorkerError
from controller.workers import AsyncFaulty, Faulty, Mixed, Total

# Far below the default deadline, so that a test fails if the driver waits for rank 0.
pytestmark = pytest.mark.timeout(120)


def blocking(group, method, *args):
    return getattr(group, method)(*args)


def awaited(group, method, *args):
    return asyncio.run(group.call(method, *args))


def blamed(call, *args, match):
    with pytest.raises(WorkerError, match=match) as raised:
        call(*args)
    assert raised.value.rank == 1
    assert str(raised.value).startswith("Rank 1 of ") and "127.0.0.1" in str(raised.value)
    return raised.value


@pytest.fixture(scope="module")
def shared(cluster):
    pool = RayResourcePool([2], use_gpu=False)
    yield RayWorkerGroup(pool, RayClassWithInitArgs(AsyncFaulty))
    pool.release()


@pytest.fixture
def joined(shared):
    """`shared`, with a new process group. A test must leave neither rank stuck in it."""
    shared.stop_by_hand()
    shared.init_process_group()
    return shared


def free_rank_zero(group):
    asyncio.run(group.call_rank(1, "reduce"))


@pytest.mark.parametrize("call", [blocking, awaited])
@pytest.mark.parametrize("fault", ["raise", "huge"])
def test_a_rank_that_raises_is_named_while_the_other_waits(joined, call, fault):
    error = blamed(call, joined, "reduce", fault, match="raised in reduce: ValueError: bad batch")
    assert isinstance(error, ValueError) and type(error.cause) is ValueError
    assert "workers.py" in str(error) and "actor.py" not in str(error)
    free_rank_zero(joined)


@pytest.mark.parametrize(
    ("fault", "text"), [("unpicklable", "holds a lock"), ("unloadable", "this and that")]
)
def test_an_error_that_cannot_travel_still_tells_its_text(shared, fault, text):
    error = blamed(shared.execute_all_sync, "strike", fault, match=f"raised in strike: .*{text}")
    assert error.cause is None


def test_the_earliest_error_is_the_cause(shared):
    refs = shared.fail_in_turn()
    shared.to_all()  # both have failed by now
    assert blamed(shared.resolve, refs, match="fail_in_turn: KeyError").cause.args == (1,)


def test_an_error_reaches_the_group_that_takes_the_result(shared):
    with pytest.raises(KeyError, match="fail_in_turn"):
        shared.to_all(Total(shared.fail_in_turn()))
    assert shared.add([0, 0], [0, 1]) == [0, 1]


def test_an_argument_that_cannot_be_sent_does_not_block_later_calls(shared):
    with pytest.raises(TypeError):
        shared.as_given([1, threading.Lock()])
    assert shared.as_given([1, 2]) == [1, 2]


def test_a_broken_connection_is_not_taken_for_the_cause(joined):
    blamed(joined.reduce, "hang up and fail", match="ValueError: bad batch")


def test_a_rank_that_is_lost_before_ray_knows_is_named(joined):
    process = psutil.Process(joined.pid()[1])
    try:
        blamed(awaited, joined, "reduce", "hang up and freeze", match="is lost in reduce")
    finally:
        process.resume()


def test_an_exit_on_an_event_loop_is_no_hang(shared):
    blamed(shared.execute_all_sync, "strike", "exit", match=r"SystemExit\(3\)")


def test_a_rank_that_dies_in_a_collective_is_named(make_group):
    group = make_group(2, Faulty)
    group.init_process_group()
    assert blamed(blocking, group, "reduce", "kill", match="died in reduce").cause is None
    blamed(awaited, group, "to_all", match="died in to_all")
    blamed(group.execute_rank_zero_sync, "reduce", match="died")


@pytest.mark.cluster
def test_a_constructor_that_raises_fails_the_group_and_frees_the_pool(make_pool, make_group):
    pool = make_pool([2], max_colocate_count=1)
    blamed(make_group, pool, Faulty, "raise", match="raised in __init__: ValueError")
    blamed(make_group, pool, AsyncFaulty, "exit", match="raised in __init__: .*SystemExit")
    assert make_group(pool, Faulty).world_size == 2


def test_a_stall_names_the_rank_that_the_others_wait_for(make_group):
    group = make_group(2, Faulty, timeout_s=2)
    group.init_process_group()
    assert group.reduce("slow") == [3, 3]  # progress moves the deadline
    blamed(group.reduce, "skip", match="stalled in reduce.*not running any call")
    free_rank_zero(group)
    error = blamed(group.reduce, "sleep", match="stalled in reduce.* 2 s")
    assert "in sleep_for_ever" in str(error) and "collectives" in str(error)


@pytest.mark.cluster
def test_stalls_are_seen_on_an_event_loop_too(make_group):
    group = make_group(2, AsyncFaulty, timeout_s=2)
    assert asyncio.run(group.call_rank(1, "strike", "slow")) is None
    assert "in dream" in str(blamed(awaited, group, "dream", match="stalled in dream"))
    process = psutil.Process(group.pid()[1])
    blamed(group.execute_all_sync, "strike", "freeze", match="stalled.*does not answer")
    group.close()
    assert not is_running(process)


def test_a_cancelled_call_leaves_the_group_usable(make_group):
    group = make_group(1, Mixed)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(group.call("wait_at_gate"), 0.2)
        return await group.call("open_gate"), await group.call("note_async", "x")

    assert asyncio.run(main()) == ([None], [0])
