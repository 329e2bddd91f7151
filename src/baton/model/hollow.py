"""Run a model without its weights, and count the bytes of all else that the pass makes.

Every weight is one number, seen in the weight's shape, and a matrix product is zeros. A model of
any size thus runs in seconds. Unlike on the meta device, its code can still look at values.
"""

import weakref
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel

TOKENS = 61  # in the pass: nearly whole chunks of a scan, and the size of nothing else
_LARGE = 2**20  # numbers in a weight, beyond which nothing is really computed from it
# By name, where the two matrices are among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0}
_PRODUCTS |= {"grouped_mm_fallback": 0}


def hollow_model(kind: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"):
        model = kind._from_config(deepcopy(config), dtype=dtype)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_stand_in(weight), weight.is_floating_point()))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _stand_in(buffer))
    return model.eval()


def _stand_in(like: Tensor) -> Tensor:
    return torch.ones((), dtype=like.dtype).expand(like.shape)


class Tally(TorchDispatchMode):
    """Counts a pass of `TOKENS` tokens through a hollow model.

    A count has three parts: the bytes of tensors with no axis of tokens, with one, and with two.
    What is made from weights alone is left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, np.ndarray] = {}  # of the living storages
        self._unkept: set[int] = set()
        self.alive, self.kept = np.zeros(3), np.zeros(3)
        self.moments: list[np.ndarray] = []  # what was alive after each operation

    def keep(self, tensor: Tensor) -> None:
        """A hook for saved tensors, which counts each once and holds none."""
        if (key := _key(tensor)) in self._unkept:
            self._unkept.remove(key)
            self.kept = self.kept + self._sizes[key]

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        known = set(map(_key, inputs))
        if func.is_view:
            return func(*args, **kwargs)
        if inputs and not any(key in self._sizes for key in known):
            return _of_weights(func, args, kwargs, max(map(Tensor.numel, inputs)))
        if (place := _PRODUCTS.get(func.overloadpacket.__name__)) is None:
            output = func(*args, **kwargs)
        else:
            output = args[place].new_zeros(*args[place].shape[:-1], args[place + 1].shape[-1])
        for tensor in tree_leaves(output):
            key = _key(tensor) if isinstance(tensor, Tensor) else None
            if key and key not in known and key not in self._sizes:
                self._add(key, tensor)
        self.moments.append(self.alive)
        return output

    def _add(self, key: int, tensor: Tensor) -> None:
        axes = sum(size in (TOKENS, TOKENS + 1) for size in tensor.shape)  # one more with a sink
        self._sizes[key] = np.eye(3)[min(axes, 2)] * tensor.untyped_storage().nbytes()
        self._unkept.add(key)
        self.alive = self.alive + self._sizes[key]
        weakref.finalize(tensor.untyped_storage(), self._remove, key)

    def _remove(self, key: int) -> None:
        self._unkept.discard(key)
        self.alive = self.alive - self._sizes.pop(key)


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _of_weights(func: Any, args: Any, kwargs: Any, numbers: int) -> Any:
    if func._schema.is_mutable and 0 in args[0].stride():
        return args[0]
    if numbers <= _LARGE:
        return func(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
    kwargs.pop("device", None)
    return tree_map_only(Tensor, _stand_in, func(*args, **kwargs))
