"""The class `DataProto`, and one row of it."""

import builtins
import copy
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from baton.controller.batches import PADDING_KEY, share_out, wants_equal_shares
from baton.controller.proto.columns import (
    as_array,
    as_indices,
    common_length,
    compact,
    merge_meta_info,
    require_agreement,
    require_keys,
)
from baton.controller.worker import MismatchError

_Keys = Sequence[str] | None


@dataclass(eq=False)
class DataProtoItem:
    """One row of a `DataProto`."""

    batch: Any
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]


@dataclass(eq=False)
class DataProto:
    """Tensors and NumPy arrays with one entry a row, and `meta_info` for the whole batch."""

    batch: Any = None  # a TensorDict with one batch dimension, or None
    non_tensor_batch: dict[str, np.ndarray] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.meta_info = {} if self.meta_info is None else self.meta_info
        arrays = self.non_tensor_batch or {}
        self.non_tensor_batch = {key: as_array(values) for key, values in arrays.items()}
        self.check_consistency()

    def check_consistency(self) -> None:
        """Raise unless each column has one entry a row, as after changing one in place."""
        if self.batch is not None and len(self.batch.batch_size) != 1:
            raise MismatchError(
                f"batch has batch_size {list(self.batch.batch_size)}. Give it one batch "
                "dimension: TensorDict(tensors, batch_size=[rows])."
            )
        for key, values in self.non_tensor_batch.items():
            if not isinstance(values, np.ndarray):
                raise MismatchError(f"non_tensor_batch[{key!r}] is no NumPy array. Make it one.")
        lengths = {key: len(values) for key, values in self.non_tensor_batch.items()}
        common_length(lengths | ({} if self.batch is None else {"batch": len(self)}))

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        *,
        auto_padding: bool = False,
        num_batch_dims: int = 1,
    ) -> Self:
        _require_one(num_batch_dims)
        batch = None
        if tensors:
            rows = common_length({key: value.size(0) for key, value in tensors.items()})
            batch = TensorDict(dict(tensors), batch_size=[rows])
        info = dict(meta_info or {}) | ({PADDING_KEY: True} if auto_padding else {})
        return cls(batch, dict(non_tensors or {}), info)

    @classmethod
    def from_single_dict(
        cls,
        data: Mapping[str, Any],
        meta_info: Mapping[str, Any] | None = None,
        auto_padding: bool = False,
    ) -> Self:
        tensors = {key: value for key, value in data.items() if isinstance(value, torch.Tensor)}
        others = {key: value for key, value in data.items() if key not in tensors}
        return cls.from_dict(tensors, others, meta_info, auto_padding=auto_padding)

    @classmethod
    def from_tensordict(
        cls, tensor_dict: Any, meta_info: Mapping[str, Any] | None = None, num_batch_dims: int = 1
    ) -> Self:
        """A `NonTensorStack` becomes an array, and a `NonTensorData` an entry of `meta_info`."""
        _require_one(num_batch_dims)
        entries = dict(tensor_dict.items())
        arrays = {k: v.tolist() for k, v in entries.items() if isinstance(v, NonTensorStack)}
        info = {k: v.data for k, v in entries.items() if isinstance(v, NonTensorData)}
        batch = tensor_dict.exclude(*arrays, *info)
        return cls(batch if batch.keys() else None, arrays, dict(meta_info or {}) | info)

    def to_tensordict(self) -> Any:
        result = TensorDict({}, [len(self)]) if self.batch is None else self.batch.copy()
        keys = [*result.keys(), *self.non_tensor_batch, *self.meta_info]
        if twice := sorted({key for key in keys if keys.count(key) > 1}):
            raise MismatchError(f"{twice} would be two entries of one TensorDict. Rename one.")
        for key, values in self.non_tensor_batch.items():
            result[key] = NonTensorStack(*map(NonTensorData, values))
        for key, value in self.meta_info.items():
            result[key] = NonTensorData(value, batch_size=[len(self)])
        return result

    def __len__(self) -> int:
        if self.batch is not None:
            return self.batch.batch_size[0]
        return len(next(iter(self.non_tensor_batch.values()), ()))

    def select(
        self,
        batch_keys: _Keys = None,
        non_tensor_batch_keys: _Keys = None,
        meta_info_keys: _Keys = None,
        deepcopy: bool = False,
    ) -> Self:
        """A batch with these keys alone. None keeps all of its kind."""
        require_keys(batch_keys or [], self._tensors(), "batch")
        batch = self.batch
        if batch is not None:
            batch = batch.copy() if batch_keys is None else batch.select(*batch_keys)
        arrays, info = (
            {key: value for key, value in source.items() if keys is None or key in keys}
            for source, keys in [
                (self.non_tensor_batch, non_tensor_batch_keys),
                (self.meta_info, meta_info_keys),
            ]
        )
        return type(self)(batch, *(copy.deepcopy((arrays, info)) if deepcopy else (arrays, info)))

    def pop(
        self,
        batch_keys: _Keys = None,
        non_tensor_batch_keys: _Keys = None,
        meta_info_keys: _Keys = None,
    ) -> Self:
        """Move these keys into a new batch. None takes none of its kind."""
        wanted: list[tuple[str, Any, Sequence[str]]] = [
            ("batch", self._tensors(), batch_keys or []),
            ("non_tensor_batch", self.non_tensor_batch, non_tensor_batch_keys or []),
            ("meta_info", self.meta_info, meta_info_keys or []),
        ]
        for name, source, keys in wanted:
            require_keys(keys, source, name)
        tensors, arrays, info = ({k: source.pop(k) for k in keys} for _, source, keys in wanted)
        return self.from_dict(tensors, arrays, info)

    def rename(self, old_keys: str | Sequence[str], new_keys: str | Sequence[str]) -> Self:
        """Rename tensors, in place."""
        old, new = ([keys] if isinstance(keys, str) else keys for keys in (old_keys, new_keys))
        require_keys(old, self._tensors(), "batch")
        after = [*(set(self._tensors().keys()) - set(old)), *new]
        if len(old) != len(new) or len(set(after)) < len(after):
            raise ValueError(f"Cannot rename {old} to {new}. Give one unused name for each key.")
        self.batch.update(dict(zip(new, [self.batch.pop(key) for key in old], strict=True)))
        return self

    def _tensors(self) -> Any:
        return {} if self.batch is None else self.batch

    def to(self, device: Any) -> Self:
        if self.batch is not None:
            self.batch = self.batch.to(device)
        return self

    def union(self, other: "DataProto") -> Self:
        """Add the keys of `other`, in place. A key in both must hold equal values."""
        sides: dict[str, DataProto] = {"this batch": self, "the other": other}
        filled = {k: v for k, v in sides.items() if v.batch is not None or v.non_tensor_batch}
        common_length({name: len(side) for name, side in filled.items()})
        require_agreement(self._tensors(), other._tensors(), "batch")
        require_agreement(self.non_tensor_batch, other.non_tensor_batch, "non_tensor_batch")
        require_agreement(self.meta_info, other.meta_info, "meta_info")
        if other.batch is not None:
            self.batch = (
                other.batch.copy() if self.batch is None else self.batch.update(other.batch)
            )
        self.non_tensor_batch.update(other.non_tensor_batch)
        self.meta_info.update(other.meta_info)
        return self

    def __getstate__(self) -> dict[str, Any]:
        batch = None if self.batch is None else self.batch.apply(compact, filter_empty=False)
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
        return type(self)(*self._rows(as_indices(idxs, len(self))))

    def _rows(self, index: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        arrays = {key: values[index] for key, values in self.non_tensor_batch.items()}
        rows = torch.from_numpy(index) if isinstance(index, np.ndarray) else index
        batch = None if self.batch is None else self.batch[rows]  # a view for an int or a slice
        return batch, arrays, dict(self.meta_info)

    def reorder(self, indices: Any) -> None:
        self.batch, self.non_tensor_batch, _ = self._rows(as_indices(indices, len(self)))

    def is_padding_enabled(self) -> bool:
        return wants_equal_shares(self)

    def padding(self, padding_size: int, padding_candidate: str = "") -> None:
        """Append so many copies of the last row, or of the first with "first", in place."""
        if padding_size:
            copied = 0 if padding_candidate == "first" else len(self) - 1
            self.reorder([*range(len(self)), *[copied] * padding_size])

    def chunk(self, chunks: int) -> list["DataProto"]:
        """Equal parts. With auto padding on, parts that differ by a row are allowed."""
        if chunks < 1 or (len(self) % chunks and not wants_equal_shares(self)):
            raise MismatchError(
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
        """Join by rows. `meta_info` must agree, except for `metrics`, which become lists."""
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
            merge_meta_info([part.meta_info for part in data]),
        )

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> "DataProto":
        """Rows a, b become a, a, b, b, or without `interleave` a, b, a, b."""
        spread: Any = np.repeat if interleave else np.tile
        return self.select_idxs(spread(np.arange(len(self)), repeat_times))

    def sample_level_repeat(self, repeat_times: Any) -> "DataProto":
        """Row i, `repeat_times[i]` times."""
        common_length({"the batch": len(self), "repeat_times": len(repeat_times)})
        return self.select_idxs(np.repeat(np.arange(len(self)), [int(n) for n in repeat_times]))

    def unfold_column_chunks(self, n_split: int, split_keys: _Keys = None) -> "DataProto":
        """Each row becomes `n_split`, which share out the columns `split_keys` and repeat the rest.

        Those columns are cut along their second dimension.
        """
        require_keys(split_keys or [], {**self._tensors(), **self.non_tensor_batch}, "The batch")
        repeated = np.repeat(np.arange(len(self)), n_split)

        def unfolded(key: str, column: Any) -> Any:
            if key not in (split_keys or ()):
                return column[repeated]
            if isinstance(column, np.ndarray) and column.ndim == 1:  # a list in each row
                column = np.array(column.tolist(), dtype=object)
            if column.ndim < 2 or column.shape[1] % n_split:
                raise MismatchError(
                    f"{key!r} has the shape {tuple(column.shape)}. Give it a second dimension "
                    f"that {n_split} divides, or leave it out of split_keys."
                )
            return column.reshape(len(repeated), column.shape[1] // n_split, *column.shape[2:])

        return self._mapped(unfolded)

    def _mapped(self, change: Callable[[str, Any], Any]) -> "DataProto":
        """A batch of `change(key, column)` for each tensor and each array."""
        tensors, arrays = (
            {key: change(key, column) for key, column in columns.items()}
            for columns in (self._tensors(), self.non_tensor_batch)
        )
        return self.from_dict(tensors, arrays, self.meta_info)

    def get_data_info(self) -> str:
        """A line for each key, with its shape and type."""
        lines = []
        for title, columns in [
            ("batch", self._tensors()),
            ("non_tensor_batch", self.non_tensor_batch),
        ]:
            lines += [title, *(f"  {k}: {tuple(v.shape)} {v.dtype}" for k, v in columns.items())]
        info = (f"  {key}: {type(value).__name__}" for key, value in self.meta_info.items())
        return "\n".join([*lines, "meta_info", *info])

    def print_size(self, prefix: str = "") -> None:
        """Print the GiB of the tensors and of the arrays, without the objects that those hold."""
        tensors = 0 if self.batch is None else self.batch.bytes()
        arrays = sum(values.nbytes for values in self.non_tensor_batch.values())
        sizes = f"batch: {tensors / 2**30:.3g} GiB, non_tensor_batch: {arrays / 2**30:.3g} GiB"
        print(f"{prefix}, {sizes}" if prefix else sizes)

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


def _require_one(num_batch_dims: int) -> None:
    if num_batch_dims != 1:
        raise MismatchError(
            f"num_batch_dims is {num_batch_dims}, but a DataProto has one batch dimension, as in "
            "verl. Leave it out."
        )
