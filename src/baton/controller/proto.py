"""`DataProto`: the batch that verl's workers exchange. baton's own stages use typed records."""

import builtins
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton.controller import columns
from baton.controller.shares import share_out, wants_equal_shares
from baton.controller.table import Table


@dataclass(eq=False)
class DataProtoItem:
    """One row of a `DataProto`."""

    batch: Any
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]


class DataProto(Table):
    """A `Table` that can be indexed, cut, joined and repeated by rows, and sent to a worker."""

    def __getstate__(self) -> dict[str, Any]:
        batch = (
            None if self.batch is None else self.batch.apply(columns.compact, filter_empty=False)
        )
        return vars(self) | {"batch": batch}

    def save_to_disk(self, filepath: str | os.PathLike[str]) -> None:
        with Path(filepath).open("wb") as file:
            pickle.dump(self, file)

    @staticmethod
    def load_from_disk(filepath: str | os.PathLike[str]) -> "DataProto":
        """The file is a pickle, which can run code: load only files that you trust."""
        with Path(filepath).open("rb") as file:
            return pickle.load(file)

    def __getitem__(self, item: Any) -> Any:
        """A `DataProtoItem` for an int; a `DataProto` for a slice, indices or a mask."""
        if isinstance(item, builtins.slice):
            return self.slice(item.start, item.stop, item.step)
        if isinstance(item, int | np.integer):
            return DataProtoItem(*self._rows(range(len(self))[item]))
        return self.select_idxs(item)

    def slice(
        self, start: int | None = None, end: int | None = None, step: int | None = None
    ) -> "DataProto":
        rows = range(len(self))[start:end:step]
        if rows.step != 1 or not rows:  # torch has no negative steps
            return self.select_idxs(rows)
        return type(self)(*self._rows(builtins.slice(rows.start, rows.stop)))

    def select_idxs(self, idxs: Any) -> "DataProto":
        return type(self)(*self._rows(columns.as_indices(idxs, len(self))))

    def _rows(self, index: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        arrays = {key: values[index] for key, values in self.non_tensor_batch.items()}
        batch = None if self.batch is None else columns.take_rows(self.batch, index)
        return batch, arrays, dict(self.meta_info)

    def reorder(self, indices: Any) -> None:
        self.batch, self.non_tensor_batch, _ = self._rows(columns.as_indices(indices, len(self)))

    def chunk(self, chunks: int) -> list["DataProto"]:
        """Equal parts. With auto padding on, parts that differ by a row are allowed."""
        if chunks < 1 or (len(self) % chunks and not wants_equal_shares(self)):
            raise ValueError(
                f"{len(self)} rows do not make {chunks} equal chunks. Use split(size), or "
                "pad_dataproto_to_divisor first."
            )
        return [self.slice(s.rows.start, s.rows.stop) for s in share_out(len(self), chunks, False)]

    def split(self, split_size: int) -> list["DataProto"]:
        """Parts of `split_size` rows. The last may be shorter."""
        if split_size < 1:
            raise ValueError(f"split_size is {split_size}. Give 1 or more.")
        return [self[start : start + split_size] for start in range(0, len(self), split_size)]

    @staticmethod
    def concat(data: Sequence["DataProto"]) -> "DataProto":
        """`meta_info` must agree, except for `metrics`, whose values are gathered into lists."""
        if not data:
            raise ValueError("There is nothing to concatenate. Give at least one batch.")
        # A rank that kept no rows may not know the columns.
        parts = [part for part in data if len(part)] or data[:1]
        keys = [(set(part._tensors().keys()), set(part.non_tensor_batch)) for part in parts]
        if odd := next((other for other in keys if other != keys[0]), None):
            raise ValueError(f"Cannot join columns {keys[0]} and {odd}. Give all the same keys.")
        first = parts[0]
        return type(first)(
            None if first.batch is None else torch.cat([part.batch for part in parts]),
            {
                key: np.concatenate([part.non_tensor_batch[key] for part in parts])
                for key in first.non_tensor_batch
            },
            columns.merge_meta_info([part.meta_info for part in data]),
        )

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> "DataProto":
        """Rows a, b become a, a, b, b, or without `interleave` a, b, a, b."""
        spread: Any = np.repeat if interleave else np.tile
        return self.select_idxs(spread(np.arange(len(self)), repeat_times))

    def sample_level_repeat(self, repeat_times: Any) -> "DataProto":
        """Row i, `repeat_times[i]` times."""
        columns.common_length({"the batch": len(self), "repeat_times": len(repeat_times)})
        return self.select_idxs(np.repeat(np.arange(len(self)), [int(n) for n in repeat_times]))

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator["DataProto"]:
        """Mini-batches in order, or by `seed` with `dataloader_kwargs={"shuffle": True}`."""
        rows: Any = range(len(self))
        loader = torch.utils.data.DataLoader(
            rows,
            mini_batch_size,
            generator=None if seed is None else torch.Generator().manual_seed(seed),
            **(dataloader_kwargs or {}),
        )
        return (self.select_idxs(indices) for _ in range(epochs) for indices in loader)


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """Repeat leading rows until `size_divisor` divides the length. Also returns how many."""
    if size_divisor < 1:
        raise ValueError(f"size_divisor is {size_divisor}. Give 1 or more.")
    pad_size = -len(data) % size_divisor
    return (data[np.arange(len(data) + pad_size) % len(data)] if pad_size else data), pad_size


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    return data[:-pad_size] if pad_size else data
