"""What baton adds to each of vLLM's workers: updates in several parts."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.platforms import current_platform

from baton.engines.weights import SharedTensors

# On a CPU, these kernels keep a packed copy of each matrix. That of a tied head would go stale.
_custom_ops._supports_onednn = False
layer_utils._CPU_SGL_GEMM_MAX_WEIGHT_BYTES = 0


class Updates:
    """The worker extension that loads weights, which vLLM mixes into its worker class.

    vLLM's layerwise reload repacks the weights for its kernels.
    """

    model_runner: Any
    vllm_config: Any
    _baton_missing: set[str] | None = None
    _baton_reloading = False

    def baton_begin(self) -> None:
        self.baton_finish()
        model = self.model_runner.get_model()
        self._baton_missing = {name for name, _ in model.named_parameters()}
        self._baton_reloading = True
        if current_platform.is_cpu():
            # There, experts are packed for their kernel only as it is built, and not on a reload.
            for layer in model.modules():
                if getattr(getattr(layer, "quant_method", None), "moe_kernel", None) is not None:
                    layer.quant_method.moe_kernel = None
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(model)

    def baton_load(self, tensors: SharedTensors) -> None:
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            loaded = self.model_runner.get_model().load_weights(tensors.open())
        if loaded is None or self._baton_missing is None:  # some models do not tell
            self._baton_missing = None
        else:
            self._baton_missing -= loaded

    def baton_finish(self) -> list[str]:
        """Return the names of the parameters that nothing was loaded into."""
        if self._baton_reloading:
            self._baton_reloading = False
            with set_current_vllm_config(self.vllm_config), torch.no_grad():
                model = self.model_runner.get_model()
                finalize_layerwise_reload(model, self.vllm_config.model_config)
        return list(self._baton_missing or [])
