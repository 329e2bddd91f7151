"""verl's dispatch modes that cut batches by rows, and the future that such a call can return.

Shares differ by at most one row, so filler is needed only for ranks that would get nothing, or
where the user asks for equal shares. Torch is imported only once there is a batch.
"""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from baton.controller.dispatch import (
    Deferred,
    Dispatch,
    LocalRef,
    fetch,
    is_ref,
    register_dispatch_mode,
)
from baton.controller.group import LocalWorkerGroup

_Collect = Callable[[Any, list[Any]], Any]
_Dispatched = tuple[tuple[list[Any], ...], dict[str, list[Any]], _Collect]
FILLER_KEY = "filler_rows"
PADDING_KEY = "_verl_auto_padding"


class DataProtoConfig:
    """`auto_padding = True` asks for equal shares of every batch, as `VERL_AUTO_PADDING=1` does."""

    auto_padding = False
    auto_padding_key = PADDING_KEY  # in a batch's `meta_info`, for that batch alone


@dataclass(frozen=True, slots=True)
class Share:
    """A run of a batch's rows, followed by `filler` copies of the batch's last row."""

    rows: range
    filler: int

    @property
    def is_all_filler(self) -> bool:
        return self.filler > 0 and not self.rows


def share_out(rows: int, parts: int, equal: bool) -> list[Share]:
    size, spare = divmod(rows, parts)
    if equal and spare:
        runs = [range(rows)[part * (size + 1) :][: size + 1] for part in range(parts)]
        return [Share(run, size + 1 - len(run)) for run in runs]
    starts = [part * size + min(part, spare) for part in range(parts + 1)]
    runs = list(map(range, starts, starts[1:]))
    # A rank with nothing to do could not take part in its peers' collectives.
    return [Share(run, int(rows > 0 and not run)) for run in runs]


def _share_out_all(lengths: Sequence[int | None], parts: int, equal: bool) -> list[Share]:
    """The shares that decide what is filler in a call with batches of these lengths."""
    distinct = sorted({length for length in lengths if length is not None}) or [0]
    partitions = [share_out(length, parts, equal) for length in distinct]
    if len(partitions) > 1 and any(share.filler for partition in partitions for share in partition):
        raise ValueError(
            f"The batches of one call have {' and '.join(map(str, distinct))} rows, so {parts} "
            "ranks would need filler in different places. Give them the same number of rows."
        )
    return partitions[0]


def wants_equal_shares(batch: Any) -> bool:
    return (
        DataProtoConfig.auto_padding
        or os.environ.get("VERL_AUTO_PADDING", "").lower() in ("1", "true")
        or (_is_proto(batch) and bool(batch.meta_info.get(PADDING_KEY)))
        or (isinstance(batch, DataProtoFuture) and batch._partition.equal)
    )


def _is_batch(value: Any) -> bool:
    tensordict = sys.modules.get("tensordict")
    return _is_proto(value) or bool(tensordict and isinstance(value, tensordict.TensorDictBase))


def _count_rows(batch: Any) -> int | None:
    """The length, or None for a DataProto of `meta_info` alone, which goes to every rank."""
    if _is_proto(batch) and batch.batch is None and not batch.non_tensor_batch:
        return None
    return len(batch)


def _take_share(batch: Any, part: int, parts: int, equal: bool) -> Any:
    import torch

    rows = _count_rows(batch) or 0
    share = share_out(rows, parts, equal)[part]
    # An index list copies, so that a worker in this process cannot change the caller's rows.
    taken = batch[torch.tensor([*share.rows, *[rows - 1] * share.filler], dtype=torch.long)]
    if share.filler and _is_proto(batch):
        taken.meta_info[FILLER_KEY] = share.filler
    elif share.filler:
        taken.set_non_tensor(FILLER_KEY, share.filler)
    return taken


def _join_shares(outputs: Sequence[Any], shares: Sequence[Share]) -> Any:
    """Concatenate what the ranks returned for their shares, without what came from filler."""
    import torch

    kept = [(out, sh) for out, sh in zip(outputs, shares, strict=True) if not sh.is_all_filler]
    if all(output is None for output, _ in kept):
        return None
    first = kept[0][0]
    if all(_is_batch(out) and _is_proto(out) == _is_proto(first) for out, _ in kept):
        join = first.concat if _is_proto(first) else torch.cat
        return join([_without_filler(output, share) for output, share in kept])
    kinds = ", ".join(type(output).__name__ for output, _ in kept)
    raise TypeError(
        f"The ranks returned {kinds}, which cannot be joined into one batch. Return a DataProto "
        "or a TensorDict from each, or use Dispatch.DP_COMPUTE_METRIC to get a list."
    )


def _without_filler(output: Any, share: Share) -> Any:
    if not share.filler:
        return output
    given, returned = len(share.rows) + share.filler, _count_rows(output)
    if returned not in (given, None):
        raise ValueError(
            f"A rank got {given} rows, {share.filler} of them filler, and returned {returned}, so "
            "which come from filler is unknown. Turn auto padding off: uneven batches need none."
        )
    output = output[: len(share.rows)]
    if not _is_proto(output):
        return output.exclude(FILLER_KEY)
    output.meta_info.pop(FILLER_KEY, None)
    if output.meta_info.pop("metrics", None) is not None:
        warnings.warn(
            "The metrics of a rank that held filler rows are left out. Turn auto padding off to "
            "keep them: uneven batches need none.",
            stacklevel=2,
        )
    return output


def _is_proto(value: Any) -> bool:
    proto = sys.modules.get("baton.controller.proto")  # there is none before that is imported
    return bool(proto and isinstance(value, proto.DataProto))


@dataclass(frozen=True)
class _Partition:
    """How one call was cut. A future's length stays a ref until someone needs the result."""

    collectors: Sequence[int]  # the rank that answers for each part
    lengths: Sequence[Any]  # of each batch among the arguments
    equal: bool

    def shares(self, resolve: Callable[[list[Any]], list[Any]]) -> list[Share]:
        known = [length for length in self.lengths if not is_ref(length)]
        pending = [length for length in self.lengths if is_ref(length)]
        lengths = known + (resolve(pending) if pending else [])
        return _share_out_all(lengths, len(self.collectors), self.equal)


@dataclass(frozen=True, eq=False)
class DataProtoFuture(Deferred):
    """The batch that a call with `blocking=False` will give.

    Pass it to any group as an argument: the workers fetch it, and the driver never holds it.
    """

    _refs: list[Any]
    _partition: _Partition
    _group: Any = None

    def get(self) -> Any:
        """Wait for the call, and return its batch."""
        resolve = fetch if self._group is None else self._group.resolve
        return _join_shares(resolve(self._refs), self._partition.shares(resolve))

    def __reduce__(self) -> tuple[Any, ...]:
        return DataProtoFuture, (self._refs, self._partition)  # a group cannot leave its driver


@dataclass(frozen=True, eq=False)
class _FutureShare(Deferred):
    future: DataProtoFuture
    place: tuple[int, int, bool]  # as `_take_share` takes it

    def get(self) -> Any:
        return _take_share(self.future.get(), *self.place)


def make_nd_compute_dataproto_dispatch_fn(mesh_name: str) -> dict[str, Callable[..., Any]]:
    """The mode for workers that declare a `(dp_rank, is_collect)` for the mesh `mesh_name`.

    Ranks with one `dp_rank` get the same rows, and the one with `is_collect` answers for them.
    """

    def dispatch(group: Any, /, *args: Any, **kwargs: Any) -> _Dispatched:
        return _dispatch(group, args, kwargs, *_mesh(group, mesh_name))

    def collect(group: Any, outputs: list[Any]) -> Any:
        return _collect_batch(_Partition(_mesh(group, mesh_name)[1], [], False), group, outputs)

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
        v for v in (*args, *kwargs.values()) if _is_batch(v) or isinstance(v, DataProtoFuture)
    ]
    # Filler cannot be taken out of a metric again.
    equal = not as_metrics and any(map(wants_equal_shares, batches))
    lengths = [_length(group, batch) for batch in batches]
    _share_out_all([n for n in lengths if isinstance(n, int)], parts, equal)  # refuses early

    def by_rank(value: Any) -> list[Any]:
        if isinstance(value, DataProtoFuture):
            return [_FutureShare(value, (part, parts, equal)) for part in part_of_rank]
        if _is_batch(value):
            return [_take_share(value, part, parts, equal) for part in part_of_rank]
        return [value] * len(part_of_rank)

    collect = _collect_metrics if as_metrics else _collect_batch
    return (
        tuple(map(by_rank, args)),
        {key: by_rank(value) for key, value in kwargs.items()},
        partial(collect, _Partition(collectors, lengths, equal)),
    )


def _length(group: Any, batch: Any) -> Any:
    """The number of rows, or else the future, whose rows must not come to the driver."""
    if not isinstance(batch, DataProtoFuture):
        return _count_rows(batch)
    is_here = isinstance(group, LocalWorkerGroup) or isinstance(batch._refs[0], LocalRef)
    return _count_rows(batch.get()) if is_here else batch


def _counted(partition: _Partition, group: Any, outputs: list[Any]) -> _Partition:
    """Have rank 0 count each future's rows."""
    # Ray holds the count back until rank 0 has answered. The future is ready by then, so that
    # waiting for it cannot block an event loop that has yet to produce it.
    after = outputs[0] if is_ref(outputs[0]) else None
    lengths = [
        group.workers[0]._baton_apply.remote(_count, n, after) if isinstance(n, Deferred) else n
        for n in partition.lengths
    ]
    return replace(partition, lengths=lengths)


def _count(future: DataProtoFuture, _after: Any) -> int | None:
    return _count_rows(future.get())


def _collect_batch(partition: _Partition, group: Any, outputs: list[Any]) -> Any:
    partition = _counted(partition, group, outputs)
    answers = [outputs[rank] for rank in partition.collectors]
    if is_ref(answers[0]):
        return DataProtoFuture(answers, partition, group)
    return _join_shares(answers, partition.shares(group.resolve))


def _collect_metrics(partition: _Partition, group: Any, outputs: list[Any]) -> list[Any]:
    if is_ref(outputs[0]) and any(isinstance(length, Deferred) for length in partition.lengths):
        group.resolve(outputs)  # the list's length is unknown before, and this names a failed rank
    shares = _counted(partition, group, outputs).shares(group.resolve)
    return [out for out, share in zip(outputs, shares, strict=True) if not share.is_all_filler]


def _dispatch_by_rank(as_metrics: bool, group: Any, /, *args: Any, **kwargs: Any) -> _Dispatched:
    ranks = range(group.world_size)
    return _dispatch(group, args, kwargs, ranks, ranks, as_metrics)


def _concatenate(group: Any, outputs: list[Any]) -> Any:
    return _collect_batch(_Partition(range(len(outputs)), [], False), group, outputs)


# An argument that is no batch goes to every rank, and so does the leading function.
for _name in ("DP_COMPUTE_PROTO", "DP_COMPUTE_PROTO_WITH_FUNC"):
    register_dispatch_mode(_name, partial(_dispatch_by_rank, False), _concatenate)
register_dispatch_mode(
    "DP_COMPUTE_METRIC", partial(_dispatch_by_rank, True), Dispatch.ONE_TO_ALL.collect_fn
)
