"""Dispatch modes that cut batches by rows, and the future that such a call can return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from baton.controller.futures import Deferred, Ready, fetch, is_ref
from baton.controller.local import LocalWorkerGroup
from baton.controller.shares import (
    Share,
    count_rows,
    is_batch,
    join_shares,
    share_out_all,
    take_share,
    wants_equal_shares,
)

_Collect = Callable[[Any, list[Any]], Any]
_Dispatched = tuple[tuple[list[Any], ...], dict[str, list[Any]], _Collect]


@dataclass(frozen=True)
class _Layout:
    """How one call was cut. A future's length stays a ref until someone needs the result."""

    collectors: Sequence[int]  # the rank that answers for each part
    lengths: Sequence[Any]  # of each batch among the arguments
    equal: bool

    def shares(self, resolve: Callable[[list[Any]], list[Any]]) -> list[Share]:
        known = [length for length in self.lengths if not is_ref(length)]
        pending = [length for length in self.lengths if is_ref(length)]
        lengths = known + (resolve(pending) if pending else [])
        return share_out_all(lengths, len(self.collectors), self.equal)


@dataclass(frozen=True, eq=False)
class DataProtoFuture(Deferred):
    """The batch that a call with `blocking=False` will give.

    Pass it to any group as an argument: the workers fetch it, and the driver never holds it.
    """

    _refs: list[Any]
    _layout: _Layout
    _group: Any = None

    def get(self) -> Any:
        """Wait for the call, and return its batch."""
        resolve = fetch if self._group is None else self._group.resolve
        return join_shares(resolve(self._refs), self._layout.shares(resolve))

    def __reduce__(self) -> tuple[Any, ...]:
        return DataProtoFuture, (self._refs, self._layout)  # a group cannot leave its driver


@dataclass(frozen=True, eq=False)
class _FutureShare(Deferred):
    future: DataProtoFuture
    part: int
    parts: int
    equal: bool

    def get(self) -> Any:
        return take_share(self.future.get(), self.part, self.parts, self.equal)


def make_nd_compute_dataproto_dispatch_fn(mesh_name: str) -> dict[str, Callable[..., Any]]:
    """The mode for workers that declare a `(dp_rank, is_collect)` for the mesh `mesh_name`.

    Ranks with one `dp_rank` get the same rows, and the one with `is_collect` answers for them.
    """

    def dispatch(group: Any, /, *args: Any, **kwargs: Any) -> _Dispatched:
        return _dispatch(group, args, kwargs, *_mesh(group, mesh_name))

    def collect(group: Any, outputs: list[Any]) -> Any:
        return _collect_batch(_Layout(_mesh(group, mesh_name)[1], [], False), group, outputs)

    return {"dispatch_fn": dispatch, "collect_fn": collect}


def _mesh(group: Any, name: str) -> tuple[list[int], list[int]]:
    """Each rank's part, and each part's collecting rank."""
    # Asked once: busy workers would answer late, and so block a call that should not block.
    meshes = vars(group).setdefault("_meshes", {})
    if name not in meshes:
        declared = group.execute_all_sync("_query_dispatch_collect_info", name)
        parts = [part for part, _ in declared]
        collecting = sorted((part, rank) for rank, (part, yes) in enumerate(declared) if yes)
        if [part for part, _ in collecting] != list(range(max(parts) + 1)) or min(parts) < 0:
            raise ValueError(
                f"The ranks declare (dp_rank, is_collect) = {declared} for mesh {name!r}. Number "
                "dp_rank from 0 without gaps, and let exactly one rank of each collect."
            )
        meshes[name] = parts, [rank for _, rank in collecting]
    return meshes[name]


def _dispatch(
    group: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    part_of_rank: Sequence[int],
    collectors: Sequence[int],
    as_metrics: bool = False,
) -> _Dispatched:
    parts = len(collectors)
    batches = [
        v for v in (*args, *kwargs.values()) if is_batch(v) or isinstance(v, DataProtoFuture)
    ]
    # Filler cannot be taken out of a metric again.
    equal = not as_metrics and any(map(_wants_equal_shares, batches))
    lengths = [_length(group, batch) for batch in batches]
    share_out_all([n for n in lengths if isinstance(n, int)], parts, equal)  # refuses early

    def by_rank(value: Any) -> list[Any]:
        if isinstance(value, DataProtoFuture):
            return [_FutureShare(value, part, parts, equal) for part in part_of_rank]
        if is_batch(value):
            return [take_share(value, part, parts, equal) for part in part_of_rank]
        return [value] * len(part_of_rank)

    collect = _collect_metrics if as_metrics else _collect_batch
    return (
        tuple(map(by_rank, args)),
        {key: by_rank(value) for key, value in kwargs.items()},
        partial(collect, _Layout(collectors, lengths, equal)),
    )


def _wants_equal_shares(batch: Any) -> bool:
    return wants_equal_shares(batch) or (isinstance(batch, DataProtoFuture) and batch._layout.equal)


def _length(group: Any, batch: Any) -> Any:
    """The number of rows, or else the future, whose rows must not come to the driver."""
    if not isinstance(batch, DataProtoFuture):
        return count_rows(batch)
    is_here = isinstance(group, LocalWorkerGroup) or isinstance(batch._refs[0], Ready)
    return count_rows(batch.get()) if is_here else batch


def _counted(layout: _Layout, group: Any, outputs: list[Any]) -> _Layout:
    """Have rank 0 count each future's rows."""
    # Ray holds the count back until rank 0 has answered. The future is ready by then, so that
    # waiting for it cannot block an event loop that has yet to produce it.
    after = outputs[0] if is_ref(outputs[0]) else None
    lengths = [
        group.workers[0]._baton_apply.remote(_count, n, after) if isinstance(n, Deferred) else n
        for n in layout.lengths
    ]
    return replace(layout, lengths=lengths)


def _count(future: DataProtoFuture, _after: Any) -> int | None:
    return count_rows(future.get())


def _collect_batch(layout: _Layout, group: Any, outputs: list[Any]) -> Any:
    layout = _counted(layout, group, outputs)
    answers = [outputs[rank] for rank in layout.collectors]
    if is_ref(answers[0]):
        return DataProtoFuture(answers, layout, group)
    return join_shares(answers, layout.shares(group.resolve))


def _collect_metrics(layout: _Layout, group: Any, outputs: list[Any]) -> list[Any]:
    if is_ref(outputs[0]) and any(isinstance(length, Deferred) for length in layout.lengths):
        group.resolve(outputs)  # the list's length is unknown before, and this names a failed rank
    shares = _counted(layout, group, outputs).shares(group.resolve)
    return [out for out, share in zip(outputs, shares, strict=True) if not share.is_all_filler]


def _dispatch_batches(group: Any, /, *args: Any, **kwargs: Any) -> _Dispatched:
    ranks = range(group.world_size)
    return _dispatch(group, args, kwargs, ranks, ranks)


def _dispatch_for_metrics(group: Any, /, *args: Any, **kwargs: Any) -> _Dispatched:
    ranks = range(group.world_size)
    return _dispatch(group, args, kwargs, ranks, ranks, as_metrics=True)


def _concatenate(group: Any, outputs: list[Any]) -> Any:
    return _collect_batch(_Layout(range(len(outputs)), [], False), group, outputs)


def _as_list(group: Any, outputs: list[Any]) -> list[Any]:
    return outputs


# An argument that is no batch goes to every rank, and so does the leading function.
BATCH_MODES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "DP_COMPUTE_PROTO": (_dispatch_batches, _concatenate),
    "DP_COMPUTE_PROTO_WITH_FUNC": (_dispatch_batches, _concatenate),
    "DP_COMPUTE_METRIC": (_dispatch_for_metrics, _as_list),
}
