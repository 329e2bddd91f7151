"""Prompts with images as vLLM has them after its own processor, which therefore never runs.

That would expand the placeholders anew, and take any image token for one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.inputs.engine import mm_input
from vllm.multimodal import encoder_budget
from vllm.multimodal.inputs import (
    MultiModalFieldConfig,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.processing import BaseMultiModalProcessor

from baton.records import ImageSpan, Request

ARGUMENTS = {  # of an engine that takes images
    "limit_mm_per_prompt": {"video": 0},
    "mm_device_do_normalize": False,  # the pixels are as the learner's tower gets them
    "mm_processor_cache_gb": 0,
    "skip_mm_profiling": True,
}


def _most_image_tokens(processor: Any, mm_counts: Any, cache: Any) -> dict[str, int]:
    """For the size of the cache of features. An image may be as long as any prompt."""
    model = processor.info.ctx.model_config
    most = getattr(model.hf_config, "mm_tokens_per_image", model.max_model_len)
    return dict.fromkeys(mm_counts, most)


# Images come prepared, so vLLM needs neither a tokenizer nor a trial of its own processor.
BaseMultiModalProcessor.requires_tokenizer = False
encoder_budget.get_mm_max_toks_per_item = _most_image_tokens


def item_of(inputs: Iterable[tuple[str, Tensor]]) -> MultiModalKwargsItem:
    """From what transformers' processor gives for one image."""
    pixels = dict(inputs)
    if "image_grid_thw" in pixels:  # Qwen's patches
        size = "image_grid_thw"
    else:  # the tiles of SmolVLM, which have an axis for the text, or the crops of Gemma 3
        size, is_nested = "num_patches", pixels["pixel_values"].ndim == 5
        pixels = {name: values[0] if is_nested else values for name, values in pixels.items()}
        pixels[size] = torch.tensor([len(pixels["pixel_values"])])
    rows = torch.tensor([len(pixels["pixel_values"])])
    fields = dict.fromkeys(pixels, MultiModalFieldConfig.flat_from_sizes("image", rows))
    fields[size] = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
    return MultiModalKwargsItems.from_hf_inputs(pixels, fields)["image"][0]


def prompt_of(request: Request, items: Mapping[str, MultiModalKwargsItem]) -> Any:
    """An image's digest is its name in vLLM's caches of prefixes and of features."""
    ids = list(request.prompt_ids)
    if not request.images:
        return {"type": "token", "prompt_token_ids": ids}
    digests = [span.image.digest for span in request.images]
    return mm_input(
        ids,
        MultiModalKwargsItems({"image": [items[digest] for digest in digests]}),
        {"image": digests},
        {"image": list(map(_place, request.images))},
    )


def _place(span: ImageSpan) -> PlaceholderRange:
    is_feature = torch.zeros(span.end - span.start, dtype=torch.bool, device="cpu")
    for start, end in span.runs:
        is_feature[start - span.start : end - span.start] = True
    return PlaceholderRange(span.start, len(is_feature), None if is_feature.all() else is_feature)
