"""State dicts as JSON, so that reading one runs no code. Other types are `{"$tag": ...}`."""

import math
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import CheckpointError


class TensorTable(dict[str, Tensor]):
    """Tensors by the path at which each was first met."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def add(self, path: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            while path in self:  # the keys 1 and "1"
                path += "'"
            self[path], self._names[id(tensor)] = tensor, path
        return self._names[id(tensor)]


def encode(value: Any, path: str, table: TensorTable | None = None) -> Any:
    """Tensors go into `table`, or without one into the JSON itself."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", table) for index, item in enumerate(items)]

    match value:
        case np.generic() if value.dtype.kind in "biufU" and value.dtype.char != "g":  # longdouble
            return encode(value.item(), path)
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Tensor() if table is not None:
            return {"$tensor": table.add(path, value)}
        case Tensor():
            return {"$small_tensor": encode(value.cpu().numpy(), path)}
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"$array": [value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]}
        case bytes():
            return {"$bytes": b64encode(value).decode()}
        case list():
            return each(value)
        case tuple():
            return {"$tuple": each(value)}
        case set():
            return {"$set": each(value)}
        case Counter():
            return {"$counter": encode(dict(value), path, table)}
        case Mapping():
            items = {key: encode(item, f"{path}/{key}", table) for key, item in value.items()}
            if all(isinstance(key, str) and not key.startswith("$") for key in items):
                return items
            return {"$dict": [[encode(key, path), item] for key, item in items.items()]}
    raise CheckpointError(
        f"Cannot save {path}, which is of type {type(value).__name__}. A checkpoint holds no "
        "pickles: have state_dict() give tensors, arrays, numbers, text, bytes and containers."
    )


def decode(tree: Any, tensor: Callable[[str], Any]) -> Any:
    """`tensor` gives what stands in for the stored tensor of that name."""
    match tree:
        case list():
            return [decode(item, tensor) for item in tree]
        case {"$tensor": name}:
            return tensor(name)
        case {"$small_tensor": array}:
            return torch.from_numpy(decode(array, tensor))
        case {"$array": [dtype, shape, data]}:
            return np.frombuffer(b64decode(data), dtype).reshape(shape).copy()
        case {"$float": text}:
            return float(text)
        case {"$bytes": data}:
            return b64decode(data)
        case {"$tuple": items}:
            return tuple(decode(items, tensor))
        case {"$set": items}:
            return set(decode(items, tensor))
        case {"$counter": counts}:
            return Counter(decode(counts, tensor))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensor))
        case dict():
            return {key: decode(item, tensor) for key, item in tree.items()}
    return tree
