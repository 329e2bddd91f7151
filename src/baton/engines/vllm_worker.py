"""What baton adds to each of vLLM's workers: updates in several parts, and their checks."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.platforms import current_platform

import baton.engines.vllm_images  # noqa: F401 (each worker needs its changes to vLLM)
from baton.device.memory import release_memory
from baton.engines.sharing import DeviceTensors, SharedTensors, unpack
from baton.engines.vllm_reload import DirectCopies, random_tensors
from baton.errors import SyncError

# transformers 5 saves Gemma 3's tower without a level that vLLM still has.
_FLAT_TOWER = re.compile(r"\bvision_tower\.(?!vision_model\.)")

# On a CPU, these kernels keep a packed copy of each matrix. That of a tied head would go stale.
_custom_ops._supports_onednn = False
layer_utils._CPU_SGL_GEMM_MAX_WEIGHT_BYTES = 0
# That kernel silently misreads queries with an axis for heads, as DeepSeek's and LFM2's have.
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native


class Updates:
    """The worker extension that loads weights, which vLLM mixes into its worker class.

    vLLM's layerwise reload repacks the weights for its kernels.
    """

    device: torch.device
    model_runner: Any
    vllm_config: Any
    _baton_missing: set[str] | None = None
    _baton_reloading = False

    def baton_begin(self, with_tower: bool) -> None:
        self.baton_finish()
        model = self.model_runner.get_model()
        names = random_tensors(model, with_tower)
        self._baton_reloading = True
        if current_platform.is_cpu():
            # There, experts are packed for their kernel only as it is built, and not on a reload.
            for layer in model.modules():
                if getattr(getattr(layer, "quant_method", None), "moe_kernel", None) is not None:
                    layer.quant_method.moe_kernel = None
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(model)
        # What vLLM derives from other weights, as for latent attention, is gone until the end.
        self._baton_missing = set(map(_unwrapped, names & random_tensors(model, with_tower)))

    def baton_load(self, tensors: SharedTensors | DeviceTensors) -> None:
        if isinstance(tensors, DeviceTensors):
            weights = unpack(_receive(tensors, self.device), tensors.entries)
        else:
            weights = tensors.open()
        if self.vllm_config.model_config.hf_config.model_type == "gemma3":
            weights = [(_FLAT_TOWER.sub(r"\g<0>vision_model.", n), each) for n, each in weights]
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config), torch.no_grad(), DirectCopies(model):
            loaded = model.load_weights(weights)
        if loaded is None or self._baton_missing is None:  # some models do not tell
            self._baton_missing = None
        else:
            self._baton_missing -= set(map(_unwrapped, loaded))

    def baton_finish(self) -> list[str]:
        """Return the names of the parameters and buffers that nothing was loaded into."""
        if self._baton_reloading:
            self._baton_reloading = False
            with set_current_vllm_config(self.vllm_config), torch.no_grad():
                model = self.model_runner.get_model()
                finalize_layerwise_reload(model, self.vllm_config.model_config)
            release_memory(self.device)  # the buckets' copies, before the KV cache comes back
        return list(self._baton_missing or [])

    def baton_try_on_device(self, tensors: DeviceTensors) -> str | None:
        """Return what goes wrong, if anything."""
        try:
            _receive(tensors, self.device)
        except SyncError as error:
            return str(error)
        return None

    def baton_add_adapter(self, request: LoRARequest) -> str | None:
        """Return what goes wrong, if anything. vLLM itself skips layers that it cannot adapt."""
        try:
            if not self.model_runner.add_lora(request):
                return "vLLM has kept an older adapter"
        except (ValueError, RuntimeError) as error:
            return f"vLLM cannot load it ({error})"
        manager = self.model_runner.get_model().lora_manager
        skipped = manager.get_adapter(request.lora_int_id).loras.keys() - manager.modules.keys()
        return f"vLLM would leave out that of {min(skipped)}" if skipped else None


def _receive(tensors: DeviceTensors, device: torch.device) -> Tensor:
    """The first rank is on the sender's device, and passes the bytes on to the others."""
    group, fault = get_tp_group(), None
    try:
        if group.is_first_rank:
            data = tensors.copy(device)
    except (RuntimeError, OSError, SyncError) as error:  # or the others would wait for ever
        fault = f"{type(error).__name__}: {error}"
    if fault := group.broadcast_object(fault):
        raise SyncError(fault)
    if group.is_first_rank:
        return group.broadcast(data)
    data = group.broadcast(torch.empty(tensors.size, dtype=torch.uint8, device=device))
    tensors.check(data)
    return data


def _unwrapped(name: str) -> str:
    """A parameter's name as it is without vLLM's LoRA layers."""
    return name.replace(".base_layer.", ".")
