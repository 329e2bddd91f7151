"""`model.config`, against a model that is built with those settings."""

import json
from pathlib import Path

import published
import pytest
import tiny
import torch
import vision
from transformers import AutoConfig

from baton.config import ModelConfig
from baton.engines.model_files import engine_folder
from baton.errors import ConfigError
from baton.model import ModelSource
from baton.model.configs import context_tokens

THETA = {"rope_theta": 500.0}
YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}
IDS = torch.arange(5, 45)[None]


def saved(folder, is_old=False, kind="qwen3", **settings):
    path = tiny.save(folder, tiny.model(kind, **{"rope_parameters": dict(THETA), **settings}))
    if is_old:
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | THETA | {"rope_scaling": None}))
    return path


def opened(path, changes):
    return ModelSource.open(ModelConfig(path=str(path), config=changes))


@pytest.mark.parametrize("is_old", [False, True], ids=["file of 5", "file of 4"])
@pytest.mark.parametrize(
    ("changes", "rope"),
    [
        ({"rope_scaling": {"type": "yarn", **YARN}}, {"rope_type": "yarn", **YARN, **THETA}),
        (
            {"rope_parameters": {"rope_type": "yarn", **YARN}},
            {"rope_type": "yarn", **YARN, **THETA},
        ),
        ({"rope_theta": 20.0}, {"rope_theta": 20.0}),
        ({"rope_parameters": {"rope_theta": 20.0}}, {"rope_theta": 20.0}),
    ],
    ids=str,
)
def test_either_spelling_of_rope_changes_either_file(tmp_path, is_old, changes, rope):
    source = opened(saved(tmp_path, is_old), changes)
    expected = tiny.model("qwen3", rope_parameters=dict(rope))
    found = source.load(torch.float32, torch.device("cpu"))
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits)
    assert context_tokens(source.config) == 2048 * rope.get("factor", 1)
    with engine_folder(source) as folder:
        theirs = AutoConfig.from_pretrained(folder).rope_parameters
        assert theirs.items() >= expected.config.rope_parameters.items()
        assert ("rope_parameters" in Path(folder, "config.json").read_text()) != is_old


def test_model_with_its_own_code(tmp_path):
    path = tiny.save(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Mine(LlamaConfig):\n    model_type = 'mine'\n"
        "class MyModel(LlamaForCausalLM):\n    config_class = Mine\n"
    )
    names = {"AutoConfig": "own.Mine", "AutoModelForCausalLM": "own.MyModel"}
    published.edit_config(tmp_path, model_type="mine", auto_map=names)
    source = ModelSource.open(ModelConfig(path=path, trust_remote_code=True, config=THETA))
    found = source.load(torch.float32, torch.device("cpu"))
    assert type(found).__name__ == "MyModel"
    expected = tiny.model(rope_parameters=dict(THETA))
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits)


def test_null_turns_scaling_off(tmp_path):
    path = saved(tmp_path, rope_parameters={"rope_type": "yarn", **YARN, **THETA})
    assert opened(path, {"rope_scaling": None}).config.rope_parameters == {
        "rope_type": "default",
        **THETA,
    }


def test_each_kind_of_layer_has_its_own_rope(tmp_path):
    path = tiny.save(tmp_path, tiny.model("gemma3_text", **tiny.MIXED))
    before = opened(path, {}).config.rope_parameters
    after = opened(path, {"rope_parameters": {"full_attention": THETA}}).config.rope_parameters
    assert after == before | {"full_attention": before["full_attention"] | THETA}
    with pytest.raises(ConfigError, match="each kind of this model's layers"):
        opened(path, THETA)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_language_model_within_a_larger_one(tmp_path, is_flat, is_nested):
    sections = {"mrope_section": [1, 1, 2]}
    text = tiny.SIZES | {"rope_scaling": {"type": "mrope", **sections}, **THETA}
    config = {"model_type": "qwen2_5_vl", "vision_config": {"depth": 1}}
    config |= text if is_flat else {"text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(tmp_path)
    changes = {"max_position_embeddings": 9000, "rope_scaling": {"type": "yarn", **YARN}}
    source = opened(tmp_path, {"text_config": changes} if is_nested else changes)
    assert context_tokens(source.config) == 9000
    expected = {"rope_type": "yarn", **YARN, **THETA, **sections}
    assert expected.items() <= source.config.text_config.rope_parameters.items()


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_changes_and_exclusions_in_a_multimodal_model(tmp_path, name):
    """Qwen3.5 is loaded without its tower, and so has other names."""
    vision.save(tmp_path, name)
    exclude = r"model\.language_model\.layers\.0\..*"
    changes = {"max_position_embeddings": 32768, "rms_norm_eps": 0.5}
    settings = ModelConfig(path=str(tmp_path), config=changes, lora_rank=2, lora_exclude=exclude)
    model = ModelSource.open(settings).load(torch.float32, torch.device("cpu"))
    assert changes.items() <= vars(model.config.get_text_config(decoder=True)).items()
    adapted = [path for path, _ in model.named_parameters() if ".lora_" in path]
    assert adapted and not any(".layers.0." in path for path in adapted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_position_embedings": 9}, "no field of Qwen3Config. Did you mean max_position_emb"),
        ({"text_config": {"rms_norm_eps": 1.0}}, "text_config is no field"),
        ({"intermediate_size": 8}, r"would be \[8, 32\], and in the files it is \[48, 32\]"),
        ({"attention_bias": True}, "in the files it is absent"),
        ({"tie_word_embeddings": True}, "lm_head.weight would be absent"),
        ({"attention_dropout": 0.1}, "without such noise"),
        ({"dtype": "float16"}, "model.dtype decides"),
        ({"rms_norm_eps": "small"}, "no valid Qwen3Config"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factr": 2}}, "Did you mean factor"),
        ({"rope_scaling": {"factor": 2.0}}, "needs a rope_type"),
        ({"rope_scaling": {"type": "YaRN", "factor": 2.0}}, "Choose from default"),
        ({"rope_scaling": {"type": "yarn", "factor": None}}, "a number above 0"),
        ({"rms_norm_eps": float("nan")}, "what JSON can"),
        ({"rope_scaling": "yarn"}, "it has fields"),
        ({"sliding_window": 4}, "sliding_window has no effect"),
    ],
    ids=str,
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        opened(saved(tmp_path), changes)
