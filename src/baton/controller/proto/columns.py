"""Checks and joins of a batch's columns: its tensors, its arrays and its `meta_info`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from baton.controller.worker import MismatchError
from baton.errors import suggestion


def union_tensor_dict(tensor_dict1: Any, tensor_dict2: Any) -> Any:
    """Add the second's keys to the first, and return that. A key in both must hold equal values."""
    sizes = [list(each.batch_size) for each in (tensor_dict1, tensor_dict2)]
    if sizes[0] != sizes[1]:
        raise MismatchError(f"The batch sizes differ: {sizes}. Give both the same rows.")
    require_agreement(tensor_dict1, tensor_dict2, "batch")
    return tensor_dict1.update(tensor_dict2.exclude(*tensor_dict1.keys()))


def union_numpy_dict(
    tensor_dict1: dict[str, np.ndarray], tensor_dict2: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The same for two dicts of arrays."""
    require_agreement(tensor_dict1, tensor_dict2, "non_tensor_batch")
    tensor_dict1.update(tensor_dict2)
    return tensor_dict1


def as_array(values: Iterable[Any]) -> np.ndarray:
    """One object a row. `np.array` would add a dimension when rows happen to be equally long."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"A column needs one entry a row, not {values!r}. Give a list or an array, or put a "
            "value for the whole batch in meta_info."
        )
    return values if isinstance(values, np.ndarray) else np.fromiter(values, dtype=object)


def as_indices(selection: Any, rows: int) -> np.ndarray:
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


def common_length(lengths: Mapping[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        raise MismatchError(f"The numbers of rows differ: {lengths}. Give each one entry a row.")
    return next(iter(lengths.values()), 0)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view pickles with its whole storage, so copy one that is smaller than its storage."""
    values = tensor.values() if tensor.layout == torch.jagged else tensor
    if values.is_nested or values.layout != torch.strided:
        return tensor
    return tensor.clone() if values.untyped_storage().nbytes() > values.nbytes else tensor


def require_keys(keys: Iterable[str], source: Mapping[str, Any], where: str) -> None:
    known = list(source.keys())
    for key in keys:
        if key not in known:
            raise KeyError(f"{where} has no {key!r}, only {known}.{suggestion(str(key), known)}")


def require_agreement(a: Mapping[str, Any], b: Mapping[str, Any], where: str) -> None:
    for key in set(a.keys()) & set(b.keys()):
        if not _same(a[key], b[key]):
            raise MismatchError(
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


def merge_meta_info(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Keys must agree, except for `metrics`, whose values are gathered into lists."""
    merged: dict[str, Any] = {}
    metrics: dict[str, list[Any]] = {}
    for info in infos:
        rest = dict(info)
        reports = rest.pop("metrics", None) or []
        require_agreement(merged, rest, "meta_info")
        merged |= rest
        for report in reports if isinstance(reports, list) else [reports]:
            for name, value in report.items():
                metrics.setdefault(name, []).append(value)
    return merged | ({"metrics": metrics} if any("metrics" in info for info in infos) else {})
