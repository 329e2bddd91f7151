"""Images on the batched path, where the model's own forward pass places them.

It gets each one's features from the encoder, in place of pixels that it would encode for each row.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from baton.device.memory import upload
from baton.errors import ConfigError
from baton.images import ImageRef
from baton.model.image_encoder import TOKEN_TYPES, Features, ImageEncoder
from baton.model.towers import towers
from baton.records import Images

# They see their whole prompt at once, or reach an image through cross-attention.
_REFUSED = ("paligemma", "git", "idefics", "mllama")


@dataclass(slots=True)
class RowInputs:
    """What a forward pass takes beside its mask and its cache."""

    arguments: dict[str, Tensor]
    # Once it has run: what each row's images add to the positions of the tokens after them.
    shifts: list[int] = field(default_factory=list)


@contextmanager
def row_inputs(
    policy: Any, keyed: Tensor, images: Sequence[Images], *, is_sampling: bool = False
) -> Iterator[RowInputs]:
    """For one pass over `keyed` ids, [rows, tokens], with each row's images."""
    inputs = RowInputs({"input_ids": keyed}, [0] * len(keyed))
    if not (shown := [span.image for row in images for span in row]):
        yield inputs
        return
    model, encoder = policy.model, policy.encoder
    owner, token = _owner(model, encoder), encoder.source.processor.token
    # The model would want an image for an image token that was sampled, so it is shown another.
    is_image, is_stray = keyed < 0, keyed == token
    ids = keyed.masked_fill(is_stray, policy.probe()[0]).masked_fill(is_image, token)
    named = inspect.signature(owner.forward).parameters
    shapes = list(map(encoder.shapes, shown))
    inputs.arguments = {
        "input_ids": ids,
        "pixel_values": torch.zeros(1, 1, 1, 1, dtype=policy.dtype, device=policy.device),
        **{name: is_image.long() for name in TOKEN_TYPES if name in named},
        **{
            name: upload(torch.cat([each[name] for each in shapes]), policy.device)
            for name in shapes[0].keys() & named.keys()
        },
    }
    calls: list[None] = []

    def features(*_: Any, **__: Any) -> Any:
        calls.append(None)
        return _joined(encoder, shown, is_sampling)

    def restore(_: Any, given: tuple[Tensor]) -> Tensor:
        return given[0].masked_fill(is_stray, token) if given[0].shape == ids.shape else given[0]

    with ExitStack() as stack:
        vars(owner)["get_image_features"] = features
        stack.callback(vars(owner).pop, "get_image_features")
        stack.enter_context(model.get_input_embeddings().register_forward_pre_hook(restore))
        yield inputs
    if (deltas := vars(owner).get("rope_deltas")) is not None:
        # transformers would keep them for whichever sequence comes next.
        inputs.shifts, owner.rope_deltas = deltas.flatten().tolist(), None
    if not calls:
        raise encoder.refusal("it cannot encode an image apart from its text")


def _owner(model: Any, encoder: ImageEncoder) -> Any:
    if model.config.model_type in _REFUSED:
        raise encoder.refusal("its images are no tokens of a causal sequence")
    if not towers(model):
        raise ConfigError(
            f"The model at {encoder.source.key} is loaded without its tower, and so takes no "
            "images on the batched path. Set model.train_tower=true, which loads it whole."
        )
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


def _joined(encoder: ImageEncoder, images: list[ImageRef], is_sampling: bool) -> Any:
    """What `get_image_features` would give for all of them together."""
    once = {each: encoder.encode(each, is_sampling=is_sampling) for each in dict.fromkeys(images)}
    found: list[Features] = [once[image] for image in images]
    output = BaseModelOutputWithPooling(pooler_output=_join([f["pooler_output"] for f in found]))
    if "deepstack_features" in found[0]:
        levels = zip(*(each["deepstack_features"] for each in found), strict=True)
        output.deepstack_features = list(map(_join, levels))
    return output


def _join(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return [tensor for part in parts for tensor in part]
    rows = torch.cat([part.flatten(0, -2) for part in parts])
    return rows[None] if parts[0].ndim == 3 else rows
