"""Which rows of a batch each rank gets, and how the ranks' results become one batch again.

Shares differ by at most one row, so filler is needed only for ranks that would get nothing, or
where the user asks for equal shares. Torch is imported only once there is a batch.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FILLER_KEY = "filler_rows"
PADDING_KEY = "_verl_auto_padding"


class DataProtoConfig:
    """`auto_padding = True` asks for equal shares of every batch, as `VERL_AUTO_PADDING=1` does."""

    auto_padding = False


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


def share_out_all(lengths: Sequence[int | None], parts: int, equal: bool) -> list[Share]:
    """The shares that decide what is filler in a call with batches of these lengths."""
    distinct = sorted({length for length in lengths if length is not None}) or [0]
    layouts = [share_out(length, parts, equal) for length in distinct]
    if len(layouts) > 1 and any(share.filler for layout in layouts for share in layout):
        raise ValueError(
            f"The batches of one call have {' and '.join(map(str, distinct))} rows, so {parts} "
            "ranks would need filler in different places. Give them the same number of rows."
        )
    return layouts[0]


def wants_equal_shares(batch: Any) -> bool:
    return (
        DataProtoConfig.auto_padding
        or os.environ.get("VERL_AUTO_PADDING", "").lower() in ("1", "true")
        or (_is_proto(batch) and bool(batch.meta_info.get(PADDING_KEY)))
    )


def is_batch(value: Any) -> bool:
    proto, tensordict = sys.modules.get("baton.controller.proto"), sys.modules.get("tensordict")
    return bool(proto and isinstance(value, proto.DataProto)) or bool(
        tensordict and isinstance(value, tensordict.TensorDictBase)
    )


def count_rows(batch: Any) -> int | None:
    """None for a DataProto that holds `meta_info` alone, which goes to every rank."""
    if _is_proto(batch) and batch.batch is None and not batch.non_tensor_batch:
        return None
    return len(batch)


def take_share(batch: Any, part: int, parts: int, equal: bool) -> Any:
    import torch

    rows = count_rows(batch) or 0
    share = share_out(rows, parts, equal)[part]
    # An index list copies, so that a worker in this process cannot change the caller's rows.
    taken = batch[torch.tensor([*share.rows, *[rows - 1] * share.filler], dtype=torch.long)]
    if share.filler and _is_proto(batch):
        taken.meta_info[FILLER_KEY] = share.filler
    elif share.filler:
        taken.set_non_tensor(FILLER_KEY, share.filler)
    return taken


def join_shares(outputs: Sequence[Any], shares: Sequence[Share]) -> Any:
    """Concatenate what the ranks returned for their shares, without what came from filler."""
    import torch

    from baton.controller.proto import DataProto

    kept = [(out, sh) for out, sh in zip(outputs, shares, strict=True) if not sh.is_all_filler]
    if all(output is None for output, _ in kept):
        return None
    if all(isinstance(output, DataProto) for output, _ in kept):
        return DataProto.concat([_without_filler(output, share) for output, share in kept])
    if all(is_batch(output) and not _is_proto(output) for output, _ in kept):
        return torch.cat([_without_filler(output, share) for output, share in kept])
    kinds = ", ".join(type(output).__name__ for output, _ in kept)
    raise TypeError(
        f"The ranks returned {kinds}, which cannot be joined into one batch. Return a DataProto "
        "or a TensorDict from each, or use Dispatch.DP_COMPUTE_METRIC to get a list."
    )


def _without_filler(output: Any, share: Share) -> Any:
    if not share.filler:
        return output
    given, returned = len(share.rows) + share.filler, count_rows(output)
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


def _is_proto(batch: Any) -> bool:
    return hasattr(batch, "non_tensor_batch")
