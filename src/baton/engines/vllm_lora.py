"""A LoRA adapter in vLLM's own LoRA layers, which leave the base's weights as they are."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save_file
from torch import Tensor
from vllm import EngineArgs, LLMEngine
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.interfaces import supports_lora
from vllm.platforms import current_platform

from baton.config.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from baton.engines.adapters import AdapterLayout
from baton.errors import SyncError

# Of other layers, vLLM may reorder the weights as it loads them, or read them past the adapter.
_PLAIN_LAYERS = {f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")}
_REORDERS_HEADS = ("llama4", "k2_horizon")  # model types, by their beginnings
_ID = 1


def lora_arguments(layout: AdapterLayout) -> dict[str, Any]:
    """What `EngineArgs` needs for this adapter, if `why_not` has no objection."""
    return {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in get_args(MaxLoRARanks) if rank >= layout.rank),
        "lora_target_modules": sorted(_kinds(layout)),
    }


def why_not(layout: AdapterLayout, arguments: dict[str, Any]) -> str | None:
    """Why an engine with these arguments cannot take the adapter, as far as shows beforehand."""
    if layout.rank > (most := max(get_args(MaxLoRARanks))):
        return f"its rank is above {most}"
    if others := sorted(_kinds(layout) - _PLAIN_LAYERS):
        return f"it adapts {', '.join(others)}, which model.lora_targets could leave out"
    if arguments["dtype"] == "float32" and not current_platform.is_cpu():
        return "its LoRA kernels do not take float32"
    config = EngineArgs(**arguments).create_model_config()
    if getattr(config.hf_text_config, "attention_k_eq_v", False) and "k_proj" in _kinds(layout):
        return "it adapts k_proj, which also gives this model's values"
    if config.is_moe and current_platform.is_cpu():
        return "beside LoRA layers, its experts run on a GPU only"
    model, name = config.registry.resolve_model_cls(config.architectures, model_config=config)
    if not supports_lora(model) or config.hf_text_config.model_type.startswith(_REORDERS_HEADS):
        return f"its {name} has no LoRA layers that fit"
    return None


class VllmAdapter:
    """The one adapter of an engine that was started with `lora_arguments`."""

    def __init__(self, engine: LLMEngine, layout: AdapterLayout) -> None:
        self._engine, self._layout = engine, layout
        self.request: LoRARequest | None = None  # for each generation to name

    def fault(self) -> str | None:
        """Load an adapter of zeros, and tell what vLLM would leave out of it."""
        try:
            self.load(
                (f"{layer}.lora_{part}", torch.zeros(shape))
                for layer in self._layout.shapes
                for part, shape in self._layout.factor_shapes(layer).items()
            )
        except SyncError as error:
            return str(error)
        finally:
            self._remove()
        return None

    def load(self, factors: Iterable[tuple[str, Tensor]]) -> None:
        """The factors are named `LAYER.lora_A` and `LAYER.lora_B`."""
        self._remove()
        layout = self._layout
        config = {"r": layout.rank, "lora_alpha": layout.alpha, "target_modules": [*_kinds(layout)]}
        tensors = {f"base_model.model.{name}.weight": values.clone() for name, values in factors}
        # vLLM reads an adapter from files alone, and only once.
        with tempfile.TemporaryDirectory(prefix="baton-adapter-") as folder:
            Path(folder, ADAPTER_CONFIG).write_text(json.dumps(config))
            save_file(tensors, Path(folder, ADAPTER_WEIGHTS))
            request = LoRARequest("baton", _ID, folder)
            # Not `add_lora`: an error in one of several ranks would end the engine.
            faults = self._engine.collective_rpc("baton_add_adapter", args=(request,))
        if fault := next(filter(None, faults), None):
            raise SyncError(fault)
        self.request = request

    def _remove(self) -> None:
        self.request = None
        self._engine.remove_lora(_ID)


def _kinds(layout: AdapterLayout) -> set[str]:
    return {layer.rpartition(".")[2] for layer in layout.shapes}
