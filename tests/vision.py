"""Tiny vision-language models with their processors, and pictures. Nothing here uses baton."""

import copy
import json
import random

import families
import published
import tiny
import torch
import transformers
from families import TEXT
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

FAST = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3")
_QWEN_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "printed": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    | {"min_pixels": 256, "max_pixels": 1600},
}
_SMOL = {
    "tokens": ("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    "printed": "<image>",
    "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    | {"max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}
_CLIP = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_LLAVA = {
    "tokens": ("<image>",),
    "printed": "<image>\\n",
    "images": _CLIP | {"image_processor_type": "CLIPImageProcessor"},
    "processor": {"patch_size": 4, "num_additional_image_tokens": 1}
    | {"vision_feature_select_strategy": "default"},
}
_PINS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
_GEMMA_AUDIO = ("<|audio>", "<audio|>", "<|audio|>")
_GEMMA_TOKENS = ("boi_token", "eoi_token", "image_token")
# By name: the added tokens from id 264 on, what the template prints, and the processor's files.
PROCESSORS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN),
    "idefics3": _SMOL,
    "smolvlm": _SMOL
    | {"images": _SMOL["images"] | {"image_processor_type": "SmolVLMImageProcessor"}},
    "gemma3": {
        "tokens": ("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        "names": _GEMMA_TOKENS,
        "printed": "<start_of_image>",
        "images": {"image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "tokens": ("<|image>", "<image|>", "<|image|>", "<|video|>", *_GEMMA_AUDIO),
        "names": (*_GEMMA_TOKENS, "video_token", "boa_token", "eoa_token", "audio_token"),
        "printed": "<|image|>",
        "images": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4}
        | {"max_soft_tokens": 70},
    },
    "mistral3": {
        "tokens": ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "printed": "[IMG]",
        "images": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4}
        | {"size": {"longest_edge": 16}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "llava": _LLAVA,
    "llava_next": _LLAVA
    | {"images": _CLIP | _PINS | {"image_processor_type": "LlavaNextImageProcessor"}},
    "glm4v": {
        "tokens": ("<|image|>", "<|video|>", "<|begin_of_image|>", "<|end_of_image|>"),
        "printed": "<|begin_of_image|><|image|><|end_of_image|>",
        "images": {"image_processor_type": "Glm4vImageProcessor", "patch_size": 4}
        | {"size": {"shortest_edge": 512, "longest_edge": 3200}},
    },
}
_CLIP_MODEL = published.MODELS["llava_next"][1]
_MODELS = {name: settings for name, (_, settings) in published.MODELS.items()} | {
    "llava": _CLIP_MODEL | {"vision_feature_layer": -1},
    "llava_next": _CLIP_MODEL | _PINS | {"vision_feature_layer": -1},
    "glm4v": {
        "text_config": TEXT | families._axes([2, 3, 3], partial_rotary_factor=0.5),
        "vision_config": families.QWEN_TOWER | {"image_size": 16},
        "image_token_id": 264,
        "video_token_id": 265,
        "image_start_token_id": 266,
        "image_end_token_id": 267,
        "video_start_token_id": 268,
        "video_end_token_id": 269,
    },
}


def template(printed):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ '{printed}' if p.type == 'image' else p.text }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )


def build(name):
    """Windows are shorter than an image, and attention, positions and pixels all matter."""
    settings, sharp = copy.deepcopy(_MODELS[name]), {"initializer_range": 0.1}
    settings["text_config"] |= sharp | {"eos_token_id": tiny.EOS}
    settings["vision_config"] |= sharp | {"patch_size": 4}
    if name.startswith("gemma"):
        layers = ["sliding_attention", "full_attention"] * 2
        settings["text_config"] |= {"sliding_window": 3, "layer_types": layers}
    if name == "gemma4":
        settings["text_config"]["use_bidirectional_attention"] = "vision"
        settings["vision_config"]["position_embedding_size"] = 128
    net = families.build(name, settings | sharp).eval()
    for weight in net.parameters():
        if not weight.any():  # as Gemma 3's projection, which would hide the image
            weight.data += 0.1 * torch.randn_like(weight)
    return net


def tokenizer(name):
    own = tiny.tokenizer(template(PROCESSORS[name]["printed"]))
    own.add_tokens([f"<spare{n}>" for n in range(264 - len(own))], special_tokens=True)
    own.add_tokens(list(PROCESSORS[name]["tokens"]), special_tokens=True)
    return own


def save(folder, name):
    """The model, its tokenizer and its processor's files. Returns the folder as a string."""
    build(name).save_pretrained(folder)
    own = PROCESSORS[name]
    tokenizer(name).save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= dict(zip(own.get("names", ()), own["tokens"], strict=False))
    files = {"tokenizer": settings, "preprocessor": own["images"]}
    for file, values in (files | {"processor": own.get("processor", {})}).items():
        (folder / f"{file}_config.json").write_text(json.dumps(values))
    return str(folder)


def picture(seed, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def load(folder):
    """transformers' model and processor. The part for video would need torchvision."""
    net = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    base = transformers.PROCESSOR_MAPPING[type(net.config)]
    kind = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(base.get_attributes()) | {
        "tokenizer": AutoTokenizer.from_pretrained(folder),
        "image_processor": AutoImageProcessor.from_pretrained(folder),
    }
    return net, kind(**parts, **PROCESSORS[net.config.model_type].get("processor", {}))


def inputs(processor, messages):
    """The model's arguments for the reply to messages, whose parts hold PIL images."""
    lists = [m["content"] for m in messages if isinstance(m["content"], list)]
    images = [part["image"] for parts in lists for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    given = {"images": [images]} if images else {}
    return dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **given))


def logprobs(net, inputs, response):
    """Of the ids in `response`, of which only the last may be an image token."""
    prompt, more = inputs["input_ids"], torch.tensor([response[:-1]], dtype=torch.long)
    given = inputs | {"input_ids": torch.cat([prompt, more], 1)}
    given["attention_mask"] = torch.ones_like(given["input_ids"])
    for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
        given[name] = torch.cat([given[name], torch.zeros_like(more)], 1)
    logits = net(**given, use_cache=False).logits[0, prompt.shape[1] - 1 :]
    return logits.float().log_softmax(-1)[range(len(response)), list(response)]
