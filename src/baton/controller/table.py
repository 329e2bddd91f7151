"""The half of `DataProto` that works by key: building, converting, selecting and joining."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from baton.controller import columns
from baton.controller.shares import PADDING_KEY

_Keys = Sequence[str] | None


@dataclass(eq=False)
class Table:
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
        self.non_tensor_batch = {key: columns.as_array(values) for key, values in arrays.items()}
        lengths = {key: len(values) for key, values in self.non_tensor_batch.items()}
        columns.common_length(lengths | ({} if self.batch is None else {"batch": len(self)}))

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
            rows = columns.common_length({key: value.size(0) for key, value in tensors.items()})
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
        columns.require_keys(batch_keys or [], self._tensors(), "batch")
        batch = self.batch
        if batch is not None:
            batch = batch.copy() if batch_keys is None else batch.select(*batch_keys)
        arrays = columns.pick(self.non_tensor_batch, non_tensor_batch_keys)
        info = columns.pick(self.meta_info, meta_info_keys)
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
            columns.require_keys(keys, source, name)
        tensors, arrays, info = ({k: source.pop(k) for k in keys} for _, source, keys in wanted)
        return self.from_dict(tensors, arrays, info)

    def rename(self, old_keys: str | Sequence[str], new_keys: str | Sequence[str]) -> Self:
        """Rename tensors, in place."""
        old, new = ([keys] if isinstance(keys, str) else keys for keys in (old_keys, new_keys))
        columns.require_keys(old, self._tensors(), "batch")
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

    def union(self, other: "Table") -> Self:
        """Add the keys of `other`, in place. A key in both must hold equal values."""
        sides: dict[str, Table] = {"this batch": self, "the other": other}
        filled = {k: v for k, v in sides.items() if v.batch is not None or v.non_tensor_batch}
        columns.common_length({name: len(side) for name, side in filled.items()})
        columns.require_agreement(self._tensors(), other._tensors(), "batch")
        columns.require_agreement(self.non_tensor_batch, other.non_tensor_batch, "non_tensor_batch")
        columns.require_agreement(self.meta_info, other.meta_info, "meta_info")
        if other.batch is not None:
            self.batch = (
                other.batch.copy() if self.batch is None else self.batch.update(other.batch)
            )
        self.non_tensor_batch.update(other.non_tensor_batch)
        self.meta_info.update(other.meta_info)
        return self
