"""`DataProto`: the batch that verl's workers exchange. baton's own stages use typed records.

Nothing in baton imports this module, and its path is in users' pickles.
"""

import builtins
import copy
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from baton.controller.batches import PADDING_KEY, share_out, wants_equal_shares
from baton.errors import suggestion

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
        if self.batch is not None and len(self.batch.batch_size) != 1:
            raise ValueError(
                f"batch has batch_size {list(self.batch.batch_size)}. Give it one batch "
                "dimension: TensorDict(tensors, batch_size=[rows])."
            )
        self.meta_info = {} if self.meta_info is None else self.meta_info
        arrays = self.non_tensor_batch or {}
        self.non_tensor_batch = {key: _as_array(values) for key, values in arrays.items()}
        lengths = {key: len(values) for key, values in self.non_tensor_batch.items()}
        _common_length(lengths | ({} if self.batch is None else {"batch": len(self)}))

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        *,
        auto_padding: bool = False,
    ) -> Self:
        batch = None
        if tensors:
            rows = _common_length({key: value.size(0) for key, value in tensors.items()})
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
    def from_tensordict(cls, tensor_dict: Any, meta_info: Mapping[str, Any] | None = None) -> Self:
        """A `NonTensorStack` becomes an array, and a `NonTensorData` an entry of `meta_info`."""
        entries = dict(tensor_dict.items())
        arrays = {k: v.tolist() for k, v in entries.items() if isinstance(v, NonTensorStack)}
        info = {k: v.data for k, v in entries.items() if isinstance(v, NonTensorData)}
        batch = tensor_dict.exclude(*arrays, *info)
        return cls(batch if batch.keys() else None, arrays, dict(meta_info or {}) | info)

    def to_tensordict(self) -> Any:
        result = TensorDict({}, [len(self)]) if self.batch is None else self.batch.copy()
        keys = [*result.keys(), *self.non_tensor_batch, *self.meta_info]
        if twice := sorted({key for key in keys if keys.count(key) > 1}):
            raise ValueError(f"{twice} would be two entries of one TensorDict. Rename one.")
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
        _require_keys(batch_keys or [], self._tensors(), "batch")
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
            _require_keys(keys, source, name)
        tensors, arrays, info = ({k: source.pop(k) for k in keys} for _, source, keys in wanted)
        return self.from_dict(tensors, arrays, info)

    def rename(self, old_keys: str | Sequence[str], new_keys: str | Sequence[str]) -> Self:
        """Rename tensors, in place."""
        old, new = ([keys] if isinstance(keys, str) else keys for keys in (old_keys, new_keys))
        _require_keys(old, self._tensors(), "batch")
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
        _common_length({name: len(side) for name, side in filled.items()})
        _require_agreement(self._tensors(), other._tensors(), "batch")
        _require_agreement(self.non_tensor_batch, other.non_tensor_batch, "non_tensor_batch")
        _require_agreement(self.meta_info, other.meta_info, "meta_info")
        if other.batch is not None:
            self.batch = (
                other.batch.copy() if self.batch is None else self.batch.update(other.batch)
            )
        self.non_tensor_batch.update(other.non_tensor_batch)
        self.meta_info.update(other.meta_info)
        return self

    def __getstate__(self) -> dict[str, Any]:
        batch = None if self.batch is None else self.batch.apply(_compact, filter_empty=False)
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
        return type(self)(*self._rows(_as_indices(idxs, len(self))))

    def _rows(self, index: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        arrays = {key: values[index] for key, values in self.non_tensor_batch.items()}
        rows = torch.from_numpy(index) if isinstance(index, np.ndarray) else index
        batch = None if self.batch is None else self.batch[rows]  # a view for an int or a slice
        return batch, arrays, dict(self.meta_info)

    def reorder(self, indices: Any) -> None:
        self.batch, self.non_tensor_batch, _ = self._rows(_as_indices(indices, len(self)))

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
            _merge_meta_info([part.meta_info for part in data]),
        )

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> "DataProto":
        """Rows a, b become a, a, b, b, or without `interleave` a, b, a, b."""
        spread: Any = np.repeat if interleave else np.tile
        return self.select_idxs(spread(np.arange(len(self)), repeat_times))

    def sample_level_repeat(self, repeat_times: Any) -> "DataProto":
        """Row i, `repeat_times[i]` times."""
        _common_length({"the batch": len(self), "repeat_times": len(repeat_times)})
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


def _as_array(values: Iterable[Any]) -> np.ndarray:
    """One object a row. `np.array` would add a dimension when rows happen to be equally long."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"A column needs one entry a row, not {values!r}. Give a list or an array, or put a "
            "value for the whole batch in meta_info."
        )
    return values if isinstance(values, np.ndarray) else np.fromiter(values, dtype=object)


def _as_indices(selection: Any, rows: int) -> np.ndarray:
    """Row numbers from 0, for a list, array or tensor of indices or of booleans."""
    if isinstance(selection, torch.Tensor):
        selection = selection.cpu().numpy()
    if np.ndim(selection) != 1:
        raise TypeError(
            f"Cannot select rows by {selection!r}. Give an int, a slice, a list of indices or a "
            "mask; columns are in `batch` and `non_tensor_batch`."
        )
    # NumPy takes an empty list for one of floats.
    return np.arange(rows)[np.asarray(selection, dtype=None if len(selection) else int)]


def _common_length(lengths: Mapping[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The numbers of rows differ: {lengths}. Give each one entry a row.")
    return next(iter(lengths.values()), 0)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view pickles with its whole storage, so copy one that is smaller than its storage."""
    values = tensor.values() if tensor.layout == torch.jagged else tensor
    if values.is_nested or values.layout != torch.strided:
        return tensor
    return tensor.clone() if values.untyped_storage().nbytes() > values.nbytes else tensor


def _require_keys(keys: Iterable[str], source: Mapping[str, Any], where: str) -> None:
    known = list(source.keys())
    for key in keys:
        if key not in known:
            raise KeyError(f"{where} has no {key!r}, only {known}.{suggestion(str(key), known)}")


def _require_agreement(a: Mapping[str, Any], b: Mapping[str, Any], where: str) -> None:
    for key in set(a.keys()) & set(b.keys()):
        if not _same(a[key], b[key]):
            raise ValueError(
                f"The batches hold different values in {where}[{key!r}]. Remove or rename the key "
                "in one of them. Numbers that differ by rank belong in meta_info['metrics']."
            )


def _same(a: Any, b: Any) -> bool:
    """Equality through containers, arrays and tensors, under which NaN equals NaN."""
    if a is b:
        return True
    if isinstance(a, Mapping | TensorDictBase) and isinstance(b, Mapping | TensorDictBase):
        return set(a.keys()) == set(b.keys()) and all(_same(v, b[k]) for k, v in a.items())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if a.is_nested or b.is_nested:
            return _same(a.unbind(), b.unbind())
        b = b.to(a.device)
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and _same(a.tolist(), b.tolist())
    if isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray):
        return False
    return bool(a == b or (a != a and b != b))


def _merge_meta_info(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Keys must agree, except for `metrics`, whose values are gathered into lists."""
    merged: dict[str, Any] = {}
    metrics: dict[str, list[Any]] = {}
    for info in infos:
        rest = dict(info)
        reports = rest.pop("metrics", None) or []
        _require_agreement(merged, rest, "meta_info")
        merged |= rest
        for report in reports if isinstance(reports, list) else [reports]:
            for name, value in report.items():
                metrics.setdefault(name, []).append(value)
    return merged | ({"metrics": metrics} if any("metrics" in info for info in infos) else {})
