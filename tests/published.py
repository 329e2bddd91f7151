"""Tiny checkpoints in the layouts in which they are published, and an unpacking of our own."""

import json
import re

import families
import pytest
import tiny
import torch
from families import EXPERTS, FAMILIES, GROUPED, QWEN3_5, QWEN_IDS, TEXT
from safetensors.torch import load_file, save_file

_ROUTED = EXPERTS | {"num_experts": 4}
_SMOL = {
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": families.TOWER | {"image_size": 16},
    "image_token_id": 264,
    "scale_factor": 2,
    "pad_token_id": 0,
}
_GEMMA4 = FAMILIES["gemma4"]
# By name: the model type and its settings.
MODELS = {name: (name, settings) for name, settings in FAMILIES.items()} | {
    "qwen2_vl": (
        "qwen2_vl",
        FAMILIES["qwen2_5_vl"]
        | {"vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2}},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        FAMILIES["qwen3_vl"] | {"text_config": FAMILIES["qwen3_vl"]["text_config"] | _ROUTED},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        dict(
            text_config=QWEN3_5 | _ROUTED | {"shared_expert_intermediate_size": 64},
            vision_config=FAMILIES["qwen3_5"]["vision_config"],
            **QWEN_IDS,
        ),
    ),
    "nemotron_h": (
        "nemotron_h",
        {k: v for k, v in (TEXT | GROUPED).items() if k != "num_hidden_layers"}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
        | {"chunk_size": 8, "hybrid_override_pattern": "ME*-"}
        | {"moe_shared_expert_intermediate_size": 32},
    ),
    "kimi_k25": (
        "kimi_k25",
        dict(
            text_config=FAMILIES["deepseek_v3"] | {"model_type": "deepseek_v3"},
            vision_config=families.TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
            projection_hidden_size=32,
            tie_word_embeddings=False,
            **QWEN_IDS,
        ),
    ),
    "seed_oss": ("seed_oss", TEXT),
    "gemma4_moe": (
        "gemma4",
        _GEMMA4
        | {
            "text_config": _GEMMA4["text_config"]
            | {"layer_types": ["sliding_attention", "full_attention"] * 2}
            | {"num_kv_shared_layers": 2, "enable_moe_block": True, "num_experts": 4}
            | {"top_k_experts": 2, "moe_intermediate_size": 32},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32},
        },
    ),
    **{name: (name, _SMOL) for name in ("idefics3", "smolvlm")},
    "llava_next": (  # it is not on the fast path, and has a weight beside its tower
        "llava_next",
        FAMILIES["mistral3"]
        | {"vision_config": families.TOWER | {"image_size": 16, "model_type": "clip_vision_model"}},
    ),
}
OF_TOWER = re.compile("vis|connector|multi_modal|mm_projector|audio|image_newline")
BLOCK = 32
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def build(name, sharp=False, tied=False):
    """In a `sharp` one, windows are short, and attention, positions and soft caps all matter."""
    kind, settings = MODELS[name]
    if sharp:
        awkward = {"initializer_range": 0.1}
        if kind.startswith(("gemma", "mistral")):
            awkward |= {"sliding_window": 5, "final_logit_softcapping": 1.5}
        text = settings["text_config"] | awkward
        settings = settings | {"text_config": text, "initializer_range": 0.1}
    if tied:
        text = settings["text_config"] | {"tie_word_embeddings": True}
        settings = settings | {"text_config": text, "tie_word_embeddings": True}
    net = families.build(kind, settings).eval()
    for key, tensor in net.state_dict().items():
        if key.endswith(("e_score_correction_bias", "layer_scalar")):  # or a lost one would pass
            tensor += 0.1 * torch.rand_like(tensor)
    return net


def tensors(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


OTHER_LAYOUTS = [name for name in MODELS if re.match("qwen(.*_vl|3_5)|gemma3$|mistral3", name)]


def in_other_layout(folder, name):
    """With tied embeddings, and either Qwen2-VL's flat config or the names that memory has."""
    net = build(name, tied=True)
    tiny.save(folder, net)
    if name.startswith("qwen2"):
        config = config_of(folder)
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope["rope_theta"]
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        (folder / "config.json").write_text(json.dumps(text | config))
    else:
        net.save_pretrained(folder, save_original_format=False)
    return net


def in_bfloat16(folder, net):
    """Routers and decay rates stay in float32, as in several published models."""
    tiny.save(folder, net)
    wide = re.compile(r"A_log|e_score|\.gate\.weight")
    stored = {n: t if wide.search(n) else t.bfloat16() for n, t in tensors(folder).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"float32"', '"bfloat16"')
    )
    return folder


def _fp8(rows, columns, suffix, more=None):
    """Each block of so many rows and columns gets a scale. None stands for all of them."""

    def pack(name, weight):
        height, width = rows or weight.shape[-2], columns or weight.shape[-1]
        grid = (-(-weight.shape[-2] // height), -(-weight.shape[-1] // width))
        scales = weight.abs().max() / 448 * (1 + torch.rand(*weight.shape[:-2], *grid))
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
        values = (weight / spread).to(torch.float8_e4m3fn)
        stored = {name: values, name + suffix: scales if rows or columns else scales.reshape(())}
        stored |= {name.replace("weight", more): torch.tensor(0.5)} if more else {}
        return stored, values.float() * spread

    return pack


def _mxfp4(name, weight):
    """Random codes. A byte holds two inputs, the first in its low half, and 32 share a scale."""
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs))
    powers = torch.randint(118, 122, (experts, outputs, inputs // 32))
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).view(experts, outputs, -1, 16)
    plain = torch.tensor(_E2M1)[codes] * 2.0 ** (powers.repeat_interleave(32, -1) - 127)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": powers.byte()}, plain.mT


_BY_BLOCK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
_BY_BLOCK |= {"weight_block_size": [BLOCK, BLOCK]}
_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
_PROJECTION = r"^(?!.*vis).*_proj(_with_mqa)?(\.weight)?$"
# By name: the model, its quantization_config, how a weight is packed, and which ones are.
QUANTIZED = {
    # Its kv_a_proj_with_mqa has a block and a half of rows, as the real one has four and a half.
    "deepseek_v3": ("deepseek_v3", _BY_BLOCK, _fp8(BLOCK, BLOCK, "_scale_inv"), _PROJECTION),
    "qwen3_5": ("qwen3_5", _BY_BLOCK, _fp8(BLOCK, BLOCK, "_scale_inv"), _PROJECTION),
    "qwen3_vl_moe": ("qwen3_vl_moe", _BY_BLOCK, _fp8(BLOCK, BLOCK, "_scale_inv"), _PROJECTION),
    "mistral3": (
        "mistral3",
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        _fp8(None, None, "_scale_inv", "activation_scale"),
        _PROJECTION,
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _CHANNELS}},
        },
        _fp8(1, None, "_scale"),
        _PROJECTION,
    ),
    "gpt_oss": ("gpt_oss", {"quant_method": "mxfp4"}, _mxfp4, r"experts\.\w+_proj$"),
}


def quantize(folder, kind, net=None):
    """Write a quantized model, with its scales in a file of their own. Gives the plain tensors."""
    family, settings, pack, pattern = QUANTIZED[kind]
    in_bfloat16(folder, net or build(family))
    plain, stored = tensors(folder), {}
    plain["mtp.layers.0.o_proj.weight"] = torch.randn(40, 64).bfloat16()
    for name in list(plain):
        if re.search(pattern, name):
            parts, plain[name] = pack(name, plain[name].float())
            stored |= parts
        else:
            stored[name] = plain[name]
    (folder / "model.safetensors").unlink()
    places = {n: f"model-0000{1 + ('_scale' in n)}-of-00002.safetensors" for n in stored}
    for file in set(places.values()):
        own = {name: t.contiguous() for name, t in stored.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if kind == "qwen3_vl_moe":
        text = config_of(folder)["text_config"] | {"quantization_config": settings}
        edit_config(folder, text_config=text)
    else:
        edit_config(folder, quantization_config=settings)
    return plain


def twins(folder, kind, net=None):
    """The quantized model in `folder / "packed"`, and its plain twin in `folder / "plain"`."""
    net = net or build(QUANTIZED[kind][0])
    plain = quantize(folder / "packed", kind, net)
    tiny.save(folder / "plain", net)
    wide = {name: tensor.float().contiguous() for name, tensor in plain.items()}
    save_file(wide, folder / "plain/model.safetensors", {"format": "pt"})
    return folder / "packed", folder / "plain"


def with_own_code(folder, net, model_type, name=None, has_own_tokenizer=False):
    """As Kimi K2 is published. The model's code fails if it is run."""
    tiny.save(folder, net)
    parent = type(net.config).__name__
    (folder / "configuration.py").write_text(
        f"from transformers import {parent}\n\nclass Config({parent}):\n    pass\n"
    )
    (folder / "modeling.py").write_text('raise RuntimeError("The model\'s own code ran")\n')
    classes = {"AutoConfig": "configuration.Config"}
    classes["AutoModelForCausalLM"] = f"modeling.{name or type(net).__name__}"
    edit_config(folder, model_type=model_type, auto_map=classes)
    if has_own_tokenizer:
        (folder / "tokenization.py").write_text(
            "from transformers import TokenizersBackend\nclass Own(TokenizersBackend): pass\n"
        )
        file = folder / "tokenizer_config.json"
        own = {"auto_map": {"AutoTokenizer": ["tokenization.Own", None]}, "tokenizer_class": "Own"}
        file.write_text(json.dumps(json.loads(file.read_text()) | own))
    return folder
