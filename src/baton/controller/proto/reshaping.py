"""Functions that give a `DataProto` other rows: padding, folding, collating and gathering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from baton.controller.proto.batch import DataProto, DataProtoItem
from baton.controller.worker import MismatchError


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """Repeat leading rows until `size_divisor` divides the length. Also returns how many."""
    if size_divisor < 1:
        raise ValueError(f"size_divisor is {size_divisor}. Give 1 or more.")
    pad_size = -len(data) % size_divisor
    return (data[np.arange(len(data) + pad_size) % len(data)] if pad_size else data), pad_size


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    return data[:-pad_size] if pad_size else data


def fold_batch_dim(data: DataProto, new_batch_size: int) -> DataProto:
    """Columns of shape (rows, ...) become (new_batch_size, rows / new_batch_size, ...)."""
    if new_batch_size < 1 or len(data) % new_batch_size:
        raise MismatchError(
            f"{len(data)} rows do not fold into {new_batch_size}. Give a size that divides them."
        )
    sizes = (new_batch_size, len(data) // new_batch_size)
    return data._mapped(lambda _, column: column.reshape(*sizes, *column.shape[1:]))


def unfold_batch_dim(data: DataProto, batch_dims: int = 2) -> DataProto:
    """Each column's first `batch_dims` dimensions become one."""

    def unfolded(key: str, column: Any) -> Any:
        if not 1 <= batch_dims <= column.ndim:
            raise MismatchError(
                f"{key!r} has the shape {tuple(column.shape)}, so batch_dims cannot be "
                f"{batch_dims}. Unfold only what fold_batch_dim has made."
            )
        return column.reshape(np.prod(column.shape[:batch_dims]), *column.shape[batch_dims:])

    return data._mapped(unfolded)


def collate_fn(x: Sequence[DataProtoItem]) -> DataProto:
    """The batch of these rows, without their `meta_info`, for a `DataLoader` over a DataProto."""
    batch = None if x[0].batch is None else torch.stack([item.batch for item in x]).contiguous()
    arrays: dict[str, Any] = {
        key: [item.non_tensor_batch[key] for item in x] for key in x[0].non_tensor_batch
    }
    return DataProto(batch, arrays)


def all_gather_data_proto(data: DataProto, process_group: Any) -> None:
    """Give `data` the rows of all the group's ranks, in place. Every rank must call it.

    The rows travel through host memory, and the ranks may have different numbers of them.
    """
    parts: list[Any] = [None] * torch.distributed.get_world_size(process_group)
    own = data.select(meta_info_keys=[]).to("cpu")
    torch.distributed.all_gather_object(parts, own, process_group)
    whole = DataProto.concat(parts)
    if data.batch is not None and whole.batch is not None:
        whole.batch.clear_device_()
        for key, tensor in data.batch.items():
            whole.batch[key] = whole.batch[key].to(tensor.device)
    data.batch, data.non_tensor_batch = whole.batch, whole.non_tensor_batch
