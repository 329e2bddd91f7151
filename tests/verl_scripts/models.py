"""Tiny random stand-ins for the models that a script names. Nothing here uses baton."""

import json
import re
from pathlib import Path

import families
import published
import shrinking
import tiny
import torch
import vision
from families import EXPERTS, TEXT
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoModelForSequenceClassification

# What each of verl's scores for maths takes for the answer 7.
ANSWER, RIGHT_REPLY = "7", "\\boxed{7} #### 7 \nAnswer: 7\n"
# Model types by a pattern of the model's name. The first that matches counts.
_KINDS = {
    r"qwen3[._][56].*-a\d+b": "qwen3_5_moe",
    r"qwen3[._][56]": "qwen3_5",
    r"qwen3-next": "qwen3_next",
    r"qwen3-vl.*-a\d+b": "qwen3_vl_moe",
    r"qwen3-vl": "qwen3_vl",
    r"qwen3.*(-a\d+b|moe)": "qwen3_moe",
    r"qwen3": "qwen3",
    r"qwen2[._]5-vl": "qwen2_5_vl",
    r"qwen2-vl": "qwen2_vl",
    r"qwen1[._]5-moe": "qwen2_moe",
    r"qwen|qwq": "qwen2",
    r"deepseek-v4": "deepseek_v4",
    r"deepseek-v3[._]2": "deepseek_v32",
    r"deepseek-(v3|r1$)|moonlight|kimi-k2-": "deepseek_v3",
    r"deepseek-v2": "deepseek_v2",
    r"kimi-k2[._][56]": "kimi_k25",
    r"glm-4[._]1v": "glm4v",
    r"glm-4[._]7-flash": "glm4_moe_lite",
    r"glm-4[._][5-7]": "glm4_moe",
    r"glm-5": "glm_moe_dsa",
    r"hy3": "hy_v3",
    r"mimo-7b": "mimo",
    r"seed-oss": "seed_oss",
    r"gpt-oss": "gpt_oss",
    r"nemotron-(3|h|nano)": "nemotron_h",
    r"gemma-3-": "gemma3",
    r"gemma-2-": "gemma2",
    r"gemma": "gemma",
    r"mistral": "mistral",
    r"llama|deepseek-(llm|coder|math)": "llama",
}
_SETTINGS = {name: settings for name, (_, settings) in published.MODELS.items()} | {
    **dict.fromkeys(("qwen2", "qwen3"), TEXT),  # with heads as wide as vLLM needs them
    "hy_v3": TEXT | EXPERTS | {"num_experts": 4},
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4},
}
_SMALL = shrinking.WIDE_WINDOWS | {"vocab_size": TEXT["vocab_size"]}
# transformers has no class for MiMo, whose own code adds layers that predict further tokens.
_MIMO_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class MiMoConfig(Qwen2Config):
    model_type = "mimo"

class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig
"""


def kind_of(path: str) -> str:
    name = path.rstrip("/").rpartition("/")[2].lower()
    for pattern, kind in _KINDS.items():
        if re.search(pattern, name):
            return kind
    raise LookupError(f"The family of {path} is unknown. Add its name to _KINDS in {__file__}.")


def takes_images(kind: str) -> bool:
    return kind in vision.PROCESSORS


def stand_in(root: Path, kind: str, role: str, context: int) -> str:
    """A model of that type, which is built once. Each role has weights of its own."""
    folder = root / f"{kind}-{role}-{context}"
    if not folder.exists():
        _save(folder, kind, role)
        if kind.startswith("qwen") and role != "reward":  # its text models have the images' tokens
            vision.tokenizer("qwen3_vl").save_pretrained(folder)
        file, setting = folder / "config.json", '"max_position_embeddings": '
        file.write_text(re.sub(rf"{setting}\d+", f"{setting}{context}", file.read_text()))
        _add_right_replies(folder / "tokenizer.json")
        if role != "policy":
            _disturb(folder, role)
    return str(folder)


def _save(folder: Path, kind: str, role: str) -> None:
    if role == "reward":
        config = AutoConfig.for_model(kind, **tiny.SIZES, num_labels=1)
        tiny.save(folder, AutoModelForSequenceClassification.from_config(config))
    elif takes_images(kind):
        vision.save(folder, kind)
    elif kind == "mimo":
        _save_mimo(folder)
    elif kind == "kimi_k25":
        published.with_own_code(folder, _built(kind), kind, "KimiK25ForConditionalGeneration")
    elif kind == "deepseek_v4":
        tiny.save(folder, _deepseek_v4())
    elif kind in _SETTINGS:
        tiny.save(folder, _built(kind))
    else:
        tiny.save(folder, shrinking.build(kind, _SMALL))


def _built(kind: str) -> torch.nn.Module:
    return families.build(kind, _ending(_SETTINGS[kind]))


def _deepseek_v4() -> torch.nn.Module:
    """Its first layers take their experts from a table, which starts empty."""
    net = shrinking.build("deepseek_v4", _SMALL | {"mlp_layer_types": ["hash_moe", "moe"]})
    table = net.model.layers[0].mlp.gate.tid2eid
    table.copy_(torch.rand(len(table), net.config.num_local_experts).argsort()[:, : table.shape[1]])
    return net


def _ending(settings: dict) -> dict:
    """With the tiny tokenizer's end of a reply."""
    if "text_config" in settings:
        return settings | {"text_config": _ending(settings["text_config"])}
    return settings | {"eos_token_id": tiny.EOS}


def _save_mimo(folder: Path) -> None:
    tiny.save(folder, tiny.model("qwen2"))
    weights, width = published.tensors(folder), tiny.SIZES["hidden_size"]
    extra = {n.replace(".layers.", ".mtp_layers."): t for n, t in weights.items() if ".0." in n}
    extra["model.mtp_layers.0.input_proj.weight"] = 0.1 * torch.randn(width, 2 * width)
    for norm in ("token", "hidden", "final"):
        extra[f"model.mtp_layers.0.{norm}_layernorm.weight"] = torch.ones(width)
    _store(folder, weights | extra)
    (folder / "modeling_mimo.py").write_text(_MIMO_CODE)
    classes = {"AutoConfig": "MiMoConfig", "AutoModelForCausalLM": "MiMoForCausalLM"}
    published.edit_config(
        folder,
        model_type="mimo",
        architectures=["MiMoForCausalLM"],
        num_nextn_predict_layers=1,
        auto_map={auto: f"modeling_mimo.{own}" for auto, own in classes.items()},
    )


def _add_right_replies(file: Path) -> None:
    """The 13 bytes that no text has become a right reply, which a random model then often gives.

    So rewards differ under the script's own scores, with no other reward in their place.
    """
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    for count, byte in enumerate((0xC0, 0xC1, *range(0xF5, 0x100))):
        [(word, _)] = spell(" " * count + RIGHT_REPLY)
        vocabulary[word] = vocabulary.pop(chr(byte))
    file.write_text(json.dumps(content))


def _disturb(folder: Path, role: str) -> None:
    """A teacher that equals its student would teach nothing."""
    torch.manual_seed(sum(role.encode()))
    weights = published.tensors(folder).items()
    _store(
        folder,
        {n: t + 0.05 * torch.randn_like(t) if t.is_floating_point() else t for n, t in weights},
    )


def _store(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
