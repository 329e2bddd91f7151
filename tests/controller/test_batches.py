import asyncio
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from baton.controller import (
    DataProto,
    DataProtoFuture,
    Dispatch,
    LocalWorkerGroup,
    Worker,
    make_nd_compute_dataproto_dispatch_fn,
    register,
)
from baton.controller.batches import DataProtoConfig
from baton.errors import WorkerError

ROWS, RANKS = st.integers(0, 11), st.integers(1, 5)


class Rows(Worker):
    def __init__(self, mesh=None):
        super().__init__()
        self.got = None
        if mesh:
            self._register_dispatch_collect_info("model", *mesh[self.rank])

    def _repeat(self, data, times):
        """A new batch, which shows nothing of filler but its rows."""
        self.got = len(data), data.meta_info.get("filler_rows", 0)
        x = data.batch["x"].repeat_interleave(times)
        return DataProto.from_dict({"x": x, "rank": torch.full_like(x, self.rank)})

    @register(Dispatch.DP_COMPUTE_PROTO)
    def repeat(self, data, times=1):
        return self._repeat(data, times)

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def repeat_later(self, data, times=1):
        return self._repeat(data, times)

    @register(make_nd_compute_dataproto_dispatch_fn("model"))
    def on_mesh(self, data):
        return self._repeat(data, 1)

    @register(Dispatch.DP_COMPUTE_PROTO_WITH_FUNC)
    def apply(self, function, *batches):
        return function(*batches)

    @register(Dispatch.DP_COMPUTE_METRIC)
    def total(self, data):
        return data.batch["x"].sum().item()


def group(ranks, mesh=None):
    return LocalWorkerGroup(Rows, mesh, world_size=ranks)


def make(rows, **options):
    return DataProto.from_dict({"x": torch.arange(1, rows + 1)}, **options)


def column(data):
    return data.batch["x"].tolist()


def with_metrics(data):
    data.meta_info["metrics"] = {"total": data.batch["x"].sum().item()}
    return data


@given(ROWS, RANKS, st.integers(0, 3))
def test_any_batch_gives_the_result_of_one_rank(rows, ranks, times):
    workers = group(ranks)
    assert column(workers.repeat(make(rows), times=times)) == column(make(rows).repeat(times))
    sizes, fillers = zip(*(worker.got for worker in workers.workers), strict=True)
    assert max(sizes) - min(sizes) <= 1
    assert min(sizes) > 0 or rows == 0
    assert sum(sizes) - sum(fillers) == rows


@given(ROWS, RANKS)
def test_filler_reaches_no_metric(rows, ranks):
    workers, expected = group(ranks), sum(column(make(rows)))
    assert sum(workers.total(make(rows))) == expected
    assert sum(workers.total(make(rows, auto_padding=True))) == expected
    info = workers.apply(with_metrics, make(rows)).meta_info
    assert list(info) == ["metrics"] and sum(info["metrics"]["total"]) == expected


@given(ROWS, RANKS, RANKS, st.integers(0, 2))
def test_futures_pass_between_groups_of_any_sizes(rows, first, second, times):
    future, expected = group(first).repeat_later(make(rows), times), make(rows).repeat(times)
    assert isinstance(future, DataProtoFuture)
    assert column(future.get()) == column(expected)
    assert column(group(second).repeat_later(future, 2).get()) == column(expected.repeat(2))
    assert sum(group(second).total(data=future)) == sum(column(expected))


@pytest.mark.parametrize("switch", ["batch", "config", "environment"])
@pytest.mark.parametrize(
    ("rows", "fillers"), [(1, [0, 1, 1, 1]), (5, [0, 0, 1, 2]), (8, [0, 0, 0, 0])]
)
def test_auto_padding_makes_the_shares_equal(monkeypatch, switch, rows, fillers):
    monkeypatch.setattr(DataProtoConfig, "auto_padding", switch == "config")
    monkeypatch.setenv("VERL_AUTO_PADDING", str(int(switch == "environment")))
    workers, data = group(4), make(rows, auto_padding=switch == "batch")
    for argument in (data, group(3).repeat_later(data)):
        assert column(workers.repeat(argument)) == column(data)
        assert [worker.got for worker in workers.workers] == [(-(-rows // 4), n) for n in fillers]


def test_what_auto_padding_cannot_separate_is_reported():
    data = make(3, auto_padding=True)
    with pytest.raises(ValueError, match="got 2 rows, 1 of them filler, and returned 4"):
        group(2).repeat(data, 2)
    with pytest.warns(UserWarning, match="left out"):
        info = group(2).apply(with_metrics, data).meta_info
    assert info["metrics"] == {"total": [3]} and "filler_rows" not in info


@given(ROWS, RANKS)
def test_a_tensordict_is_a_batch_too(rows, ranks):
    result = group(ranks).apply(lambda data: data, make(rows).batch)
    assert isinstance(result, TensorDict)
    assert result.to_dict().keys() == {"x"} and result["x"].tolist() == column(make(rows))


def test_workers_cannot_change_the_callers_batch():
    def spoil(data):
        data.batch["x"] += 1
        data.meta_info["spoilt"] = True

    data = make(4)
    assert group(2).apply(spoil, data) is None
    assert (column(data), data.meta_info) == ([1, 2, 3, 4], {})


def test_meta_info_alone_goes_to_every_rank():
    request = DataProto(meta_info={"metrics": {"step": 7}})
    assert group(3).apply(lambda data: data, request).meta_info == {"metrics": {"step": [7] * 3}}


@pytest.mark.parametrize(("rows", "ranks"), [(1, [3]), (3, [3, 3, 0])])
def test_a_mesh_gives_equal_data_to_equal_dp_ranks_and_collects_in_their_order(rows, ranks):
    workers = group(4, mesh=[(1, True), (0, False), (1, False), (0, True)])
    result = workers.on_mesh(make(rows))
    assert (column(result), result.batch["rank"].tolist()) == (column(make(rows)), ranks)
    got = [worker.got for worker in workers.workers]
    assert got[:2] == got[2:]


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="exactly one rank of each collect"):
        group(2, mesh=[(0, True), (0, True)]).on_mesh(make(2))
    with pytest.raises(ValueError, match="have 1 and 4 rows"):
        group(2).apply(lambda a, b: a, make(1), make(4))
    with pytest.raises(TypeError, match="DP_COMPUTE_METRIC"):
        group(2).apply(len, make(2))


def test_the_modes_import_nothing_heavy():
    code = "import sys, baton.controller.batches; print({'torch', 'numpy', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.cluster
def test_on_ray_a_future_goes_from_group_to_group_and_not_through_the_driver(make_group, tmp_path):
    def arrive():
        (tmp_path / str(os.getpid())).touch()

    class Tracer:
        """Leaves a file for each process that unpickles it."""

        def __reduce__(self):
            return arrive, ()

    class Source(Worker):
        @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
        async def trace(self, data, fail=False):
            await asyncio.sleep(0.2)  # so that the next call arrives first
            if fail and self.rank == 1:
                raise ValueError("no such row")
            return DataProto(data.batch, {"tracer": [Tracer()] * len(data)})

    class Sink(Worker):
        @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
        def twice(self, data):
            return data.select(non_tensor_batch_keys=[]).repeat(2)

        @register(Dispatch.DP_COMPUTE_METRIC)
        def total(self, data):
            return data.batch["x"].sum().item(), os.getpid()

    source, sink = make_group(2, Source, timeout_s=60), make_group(3, Sink, timeout_s=60)
    for rows in (1, 2, 7):
        future = source.trace(source.trace(make(rows)))
        assert column(sink.twice(future).get()) == column(make(rows).repeat(2))
        totals, pids = zip(*sink.total(future), strict=True)
        assert sum(totals) == sum(column(make(rows)))
    holders = {int(file.name) for file in tmp_path.iterdir()}
    assert holders >= set(pids) and os.getpid() not in holders

    assert column(future.get()) == column(make(7))
    assert (tmp_path / str(os.getpid())).exists()
    broken = source.trace(make(2), fail=True)
    with pytest.raises(WorkerError, match=r"Rank 1 .* trace.*no such row"):
        broken.get()
    with pytest.raises(WorkerError, match="no such row"):
        sink.total(broken)
