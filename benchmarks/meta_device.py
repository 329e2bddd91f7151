"""baton's own passes on torch's meta device, which has shapes and no numbers, and what they count.

A model has one layer here, whose counts are multiplied by the real depth. Triton's launches are
counted from their plans, and a CUDA graph's replay counts what its recording did.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from baton.model import Policy
from baton.model.cost import TokenCost

META = torch.device("meta")
_CACHED = 10 * 2**20  # three such tensors fit the 50 MB of an H100 or the 40 MB of an A100
# These touch only the rows that they are given or return, and not all of their first argument.
_BY_INDEX = ("embedding", "index", "index_select", "gather", "index_copy_", "index_put_")


class MetaPolicy(Policy):
    """The policy of an accelerator with FlashAttention and Triton, in bfloat16."""

    def __init__(self, config):
        self.depth, settings = config.num_hidden_layers, config.to_dict()
        shallow = type(config)(**settings | {"num_hidden_layers": 1, "layer_types": None})
        with META:
            model = AutoModelForCausalLM.from_config(shallow, dtype=torch.bfloat16)
        super().__init__(model)
        assert self.fast
        model.model.embed_tokens.sparse = False  # the meta device has no sparse gradients
        self.layer = model.model.layers[0]
        self.cost = TokenCost.of(config, self.dtype, fast=True)
        each = sum(weight.numel() for weight in self.layer.parameters())
        self.parameters = model.num_parameters() + (self.depth - 1) * each
        self.weights_read = 2 * (self.depth * each + model.lm_head.weight.numel())

    def _check_causal(self, key):
        pass

    def plain_logits(self, tokens):
        return torch.empty(len(tokens), self.vocab_size, device=META)

    def agree(self, first, second):
        return True


@contextmanager
def accelerator_on_meta():
    stand_ins = {
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "baton.model.elementwise.has_fused_norm": lambda _: True,
        # One kernel on a GPU, which reads and writes what this does.
        "torch.nn.functional.rms_norm": lambda states, _, weight, __: states * weight,
        "baton.attention.selection.has_flash_attention": lambda _: True,
        "baton.attention.selection.has_triton_target": lambda _: True,
        "baton.attention.selection.check_tree": lambda *_: None,
        "baton.attention.selection.check_decode": lambda *_: None,
        "baton.attention.triton_plans.launch": lambda *_, **__: None,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        yield


class Traffic(TorchDispatchMode):
    """Counts the bytes that operations read and write: all, and those of the device's memory.

    The latter leaves out the activations within a layer, if small enough to stay in the L2 cache.
    """

    def __init__(self, policy):
        super().__init__()
        self.bytes, self._policy, self._times = np.zeros(2), policy, 1
        self._made = {}  # storages, by their address

    def __enter__(self):
        layer, depth = self._policy.layer, self._policy.depth
        self._hooks = (
            layer.register_forward_pre_hook(lambda *_: setattr(self, "_times", depth)),
            layer.register_forward_hook(lambda *_: setattr(self, "_times", 1)),
        )
        return super().__enter__()

    def __exit__(self, *error):
        for hook in self._hooks:
            hook.remove()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        given, made = _tensors(arguments), _tensors(result)
        stores = {tensor.untyped_storage()._cdata for tensor in given}
        is_view = all(tensor.untyped_storage()._cdata in stores for tensor in made)
        if self._times > 1 and not is_view:
            self._made |= {each._cdata: each for each in map(torch.Tensor.untyped_storage, made)}
        if name in _BY_INDEX:
            given, made = given[1:], 2 * made if not is_view else given[-1:]
        elif "empty" in name or (is_view and not name.endswith("_")):
            return result
        for tensor in given + made:
            is_cached = tensor.untyped_storage()._cdata in self._made and tensor.nbytes <= _CACHED
            self.bytes += self._times * _stored_bytes(tensor) * np.array([1, not is_cached])
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def _stored_bytes(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # a broadcast is read once
