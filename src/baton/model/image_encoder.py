"""From an image to its features, through the model's own processor and tower."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from baton.device.kernels import attention_kernels
from baton.device.memory import upload
from baton.errors import ConfigError
from baton.images import ImageRef
from baton.model.activations import tower_recomputation
from baton.model.linear import use_fast_layers
from baton.model.loading import ModelSource
from baton.model.partial_loading import load_towers
from baton.model.towers import towers, trained_towers
from baton.records import ImageSpan

Features = dict[str, Any]  # those of `_OUTPUTS` that the model's `get_image_features` gives
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 1 on an image's tokens
_OUTPUTS = ("pooler_output", "deepstack_features")
# Of features, on the host. The learner's are one step's, and a sampler may see a whole data set.
_LEARNER_BYTES, _SAMPLER_BYTES = 2**32, 2**28
_KEPT_SIZES = 2**16
_SMALL = 16  # numbers in an input that only describes the image's shape


class ImageEncoder:
    """A frozen tower's features are kept until `clear`, so the learner finds the sampler's.

    Where the model lacks its tower, or FSDP2 has sharded a frozen one, a copy is loaded. Ranks then
    need not encode in step.
    """

    def __init__(
        self, source: ModelSource, model: PreTrainedModel, dtype: torch.dtype, is_sharded: bool
    ) -> None:
        self.source, self._model, self._dtype, self._device = source, model, dtype, model.device
        self.is_trained = bool(trained_towers(model))
        self._is_copy = not self.is_trained and (is_sharded or not towers(model))
        self._shapes: OrderedDict[tuple[int, int], dict[str, Tensor]] = OrderedDict()
        self.clear()

    def clear(self) -> None:
        self._kept: OrderedDict[ImageRef, Features] = OrderedDict()
        self._kept_bytes = 0
        self._prepared: dict[ImageRef, dict[str, Any]] = {}  # between `shapes` and `encode`

    def load(self) -> None:
        """Have the tower before free memory is measured. Only an image needs it to succeed."""
        with suppress(ConfigError):
            self.owner  # noqa: B018

    @cached_property
    def owner(self) -> Any:
        """The module that has `get_image_features`."""
        model = self._model
        if self._is_copy:
            use_fast_layers(model := load_towers(self.source, self._dtype, self._device))
        for module in (model.base_model, model):
            if hasattr(module, "get_image_features"):
                return module
        raise self.refusal("it cannot encode an image apart from its text")

    def serves(self, other: ModelSource) -> bool:
        """Whether another model has this very tower, as a reference and a critic mostly do."""
        is_as_stored = not (self.is_trained or self.source.adapter or other.adapter)
        return is_as_stored and other.files == self.source.files

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"baton cannot give images to the model at {self.source.key}, as {cause}. Name one "
            "that docs/images.md lists."
        )

    def check(self, spans: Iterable[ImageSpan]) -> None:
        """The policy's processor has made the spans, and another model's may not agree."""
        counts = {(s.image.width, s.image.height): sum(b - a for a, b in s.runs) for s in spans}
        for (width, height), count in counts.items():
            if (own := self.source.processor.expansion(width, height).features) != count:
                raise ConfigError(
                    f"An image of {width} x {height} pixels has {count} tokens for the policy, but "
                    f"{own} for the model at {self.source.key}. Set model.processor_kwargs, which "
                    "both get, to the settings in which their processors differ."
                )

    def shapes(self, image: ImageRef) -> dict[str, Tensor]:
        """The processor's outputs that depend on the size alone, such as `image_grid_thw`."""
        if (image.width, image.height) not in self._shapes:
            self._prepared[image] = self._prepare(image)
        self._shapes.move_to_end((image.width, image.height))
        return self._shapes[image.width, image.height]

    def encode(self, image: ImageRef, *, is_sampling: bool) -> Features:
        """A trained tower's are kept for the sampler alone, which clears them with its cache."""
        if self.is_trained and not is_sampling:
            return self._run(image)
        if image in self._kept:
            self._kept.move_to_end(image)
            return tree_map_only(Tensor, lambda t: upload(t, self._device), self._kept[image])
        with torch.inference_mode(False), torch.no_grad():
            features = self._run(image)
            self._kept[image] = tree_map_only(Tensor, Tensor.cpu, features)
        self._kept_bytes += _bytes(features)
        limit = _SAMPLER_BYTES if is_sampling else _LEARNER_BYTES
        while self._kept_bytes > limit and len(self._kept) > 1:
            self._kept_bytes -= _bytes(self._kept.popitem(last=False)[1])
        return features

    @torch.inference_mode(False)  # the learner may get what the sampler has prepared
    def _prepare(self, image: ImageRef) -> dict[str, Any]:
        inputs = self.source.processor.inputs(image)
        self._shapes[image.width, image.height] = {
            name: value
            for name, value in inputs.items()
            if name.startswith("image_") and isinstance(value, Tensor) and value.numel() <= _SMALL
        }
        if len(self._shapes) > _KEPT_SIZES:
            self._shapes.popitem(last=False)
        return inputs

    def _run(self, image: ImageRef) -> Features:
        inputs, owner = self._prepared.pop(image, None) or self._prepare(image), self.owner
        method = type(owner).get_image_features  # the batched path replaces the instance's
        named = inspect.signature(method).parameters.keys() & inputs.keys()
        is_image = inputs["input_ids"] == self.source.processor.token
        self._check_taken(inputs, {*named, *self.shapes(image)}, is_image)
        given = tree_map_only(Tensor, self._on_device, {name: inputs[name] for name in named})
        recomputed = tower_recomputation(self._model) if torch.is_grad_enabled() else nullcontext()
        with attention_kernels(), recomputed:
            output = method(owner, **given, return_dict=True)
        features = {name: output[name] for name in _OUTPUTS if output.get(name) is not None}
        tokens = int(is_image.sum())
        found = sum(t[..., 0].numel() for t in tree_leaves(features.get("pooler_output", [])))
        if found != tokens:
            raise ConfigError(
                f"The processor of the model at {self.source.key} gives an image {tokens} tokens, "
                f"but its tower gives {found} features. Check model.processor_kwargs."
            )
        return features

    def _check_taken(self, inputs: dict[str, Any], taken: set[str], is_image: Tensor) -> None:
        """All that the processor gives and the model reads must reach it."""
        read = inspect.signature(self.owner.forward).parameters.keys() & inputs.keys()
        for name in sorted(read - taken - {"input_ids", "attention_mask"}):
            if name not in TOKEN_TYPES or not torch.equal(inputs[name].bool(), is_image):
                raise self.refusal(f"it needs its processor's {name}")

    def _on_device(self, tensor: Tensor) -> Tensor:
        tensor = upload(tensor, self._device)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def as_rows(features: Any) -> Tensor:
    """One image's, as [tokens, hidden], in whichever way the family nests them."""
    return torch.cat([tensor.flatten(0, -2) for tensor in tree_leaves(features)])


def _bytes(features: Features) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(features))
