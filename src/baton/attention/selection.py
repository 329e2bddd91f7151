"""Choose a model's attention kernels, among those that have passed their check."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch

from baton.attention import flash, paged
from baton.attention.checks import MismatchError, check_decode, check_filling, check_tree
from baton.attention.interface import DecodePlan, LayerShape, Run, TreePlan
from baton.attention.recurrent import compiled
from baton.attention.recurrent.checks import check_segments, check_steps
from baton.attention.recurrent.chunked import ChunkedSegments, GatheredSteps
from baton.attention.recurrent.interface import RecurrentShape, SegmentPlan, StepPlan
from baton.attention.tiles import GatheredDecode, TiledTree
from baton.device.kernels import has_flash_attention, has_triton_target

logger = logging.getLogger(__name__)

_CLASSES = {
    "FlashAttention": ("flash", "FlashTree"),
    "Triton's tree attention": ("triton_plans", "TritonTree"),
    "Triton's paged decoding": ("triton_plans", "TritonDecode"),
    "The compiled paged decoding": ("paged", "CompiledDecode"),
    "The compiled recurrence": ("recurrent.compiled", "CompiledSegments"),
    "The compiled recurrent step": ("recurrent.compiled", "CompiledSteps"),
    "Triton's recurrent step": ("recurrent.triton_steps", "TritonSteps"),
    "flash-linear-attention": ("recurrent.libraries", "FlaSegments"),
    "causal-conv1d": ("recurrent.libraries", "CausalConv1dSegments"),
}
_INTERPRETED = (
    "With model.kernels=triton a CPU runs Triton's interpreter, which is far too slow for a real "
    "model. Remove the setting, unless this is a test."
)
_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}
_said: set[str] = set()


@dataclass(frozen=True)
class Kernels:
    """The back ends for a model's `layers` on a device. `setting` is `model.kernels`."""

    setting: str
    device: torch.device
    layers: tuple[LayerShape, ...]
    recurrent: tuple[tuple[RecurrentShape, torch.dtype], ...] = ()
    has_gradients: bool = True

    def tree(self, runs: Sequence[Run]) -> TreePlan:
        runs = [run for run in runs if run.queries]
        return next(kind for kind in self.trees if kind.suits(runs))(runs, self.device)

    @cached_property
    def trees(self) -> list[type[TreePlan]]:
        """In order of preference. torch's own come first, where they fit."""
        names = []
        fits = has_flash_attention(self.device) and all(map(flash.supports, self.layers))
        if fits and self.setting != "triton":
            names.append("FlashAttention")
        if self._wants_triton:
            if self.device.type == "cpu":
                _say_once("interpreter", _INTERPRETED)
            names.append("Triton's tree attention")
        check = check_tree if self.has_gradients else check_filling
        proven = (_proven(name, check, self.device, self.layers) for name in names)
        return [*filter(None, proven), TiledTree]

    @cached_property
    def decode(self) -> type[DecodePlan]:
        if self._wants_triton:
            name = "Triton's paged decoding"
        elif self.setting == "auto" and self.device.type == "cpu" and paged.library():
            name = "The compiled paged decoding"
        else:
            return GatheredDecode
        return _proven(name, check_decode, self.device, self.layers) or GatheredDecode

    @cached_property
    def segments(self) -> type[SegmentPlan]:
        if self._compiles_recurrences:
            names = ["The compiled recurrence"]
        elif self.setting != "torch" and has_triton_target(self.device):
            scans = any(shape.heads and dtype.itemsize == 2 for shape, dtype in self.recurrent)
            names = ["causal-conv1d", *["flash-linear-attention"] * scans]
        else:
            names = []
        # Each library serves one of the two operations, so they combine.
        proven = (_proven(name, check_segments, self.device, self.recurrent) for name in names)
        return type("Segments", tuple(filter(None, proven)) or (ChunkedSegments,), {})

    @cached_property
    def steps(self) -> type[StepPlan]:
        if self._wants_triton:
            name = "Triton's recurrent step"
        elif self._compiles_recurrences:
            name = "The compiled recurrent step"
        else:
            return GatheredSteps
        return _proven(name, check_steps, self.device, self.recurrent) or GatheredSteps

    @property
    def _compiles_recurrences(self) -> bool:
        return self.setting == "auto" and self.device.type == "cpu" and bool(compiled.library())

    @property
    def _wants_triton(self) -> bool:
        is_default = self.setting == "auto" and has_triton_target(self.device)
        return is_default or self.setting == "triton"


@cache
def _proven(
    name: str, check: Callable[..., None], device: torch.device, layers: tuple[Any, ...]
) -> Any:
    """The back end, or None if it fails on any kind of layer."""
    module, attribute = _CLASSES[name]
    kinds = {_kind(layer): layer for layer in layers}
    try:
        plan = getattr(import_module(f"baton.attention.{module}"), attribute)
        for layer in kinds.values():
            check(plan, layer, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler fails in many ways, and all mean the same here
        logger.debug("%s has failed its check.", name, exc_info=True)
        _say_once(name, f"{name} is not used, so attention is slower: {_cause(error)}.")
        return None
    return plan


def _kind(layer: Any) -> Any:
    """Some models scale each layer's scores differently, which makes no other kernel."""
    is_scored = isinstance(layer, LayerShape)
    return layer._replace(scoring=layer.scoring._replace(scale=1)) if is_scored else layer


def _say_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        logger.warning("%s", message)


def _cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        return f"{_PACKAGES.get(package, package)} is not installed. Install it, or set model.kernels=torch"
    last = (str(error).strip() or repr(error)).splitlines()[-1].rstrip(".")
    return last if isinstance(error, MismatchError) else f"it failed with {last}"
