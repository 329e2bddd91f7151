"""Published checkpoints load as they are published."""

import parts
import published
import pytest
import reference
import tiny
import torch
import transformers
from published import OF_TOWER, QUANTIZED, edit_config, twins
from safetensors.torch import load_file, save_file

from baton.config import ModelConfig, OptimConfig
from baton.errors import ConfigError
from baton.learner import Optimizer
from baton.model import ModelSource, Policy
from baton.model.architectures import why_not_fast
from baton.model.loading import CriticSource
from baton.model.partial_loading import load_shards
from baton.model.towers import freeze_towers, is_within, towers
from baton.rewards.classifier import ClassifierSource

CPU = torch.device("cpu")
WITH_TOWERS = [name for name, (_, sizes) in published.MODELS.items() if "vision_config" in sizes]


def opened(path, kind=ModelSource, **settings):
    return kind.open(ModelConfig(path=str(path), **settings))


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [ModelSource, CriticSource])
@pytest.mark.parametrize("name", published.cases(WITH_TOWERS, "gemma3", "qwen3_5", "llava_next"))
def test_all_but_the_towers_is_trained(tmp_path, name, kind):
    net = published.build(name)
    source = opened(tiny.save(tmp_path, net), kind)
    model = source.load(torch.float32, CPU)
    for each in (model, source.skeleton()):
        for key, weight in each.named_parameters():
            assert (
                is_within(key, towers(each)) == bool(OF_TOWER.search(key)) != weight.requires_grad
            )
    assert_equal(model.get_decoder().state_dict(), net.get_decoder().state_dict())
    assert source.skeleton().base_model.state_dict().keys() == model.base_model.state_dict().keys()


@pytest.mark.parametrize("name", published.cases(WITH_TOWERS, "gemma4_moe", "qwen3_vl"))
def test_text_takes_the_fast_path_past_the_towers_and_equals_transformers(name):
    net, is_fast = published.build(name, sharp=True), name != "llava_next"
    freeze_towers(net)
    for path, module in net.named_modules():
        if is_within(path, towers(net)):
            module.register_forward_pre_hook(lambda *_: pytest.fail("A tower has run."))
    parts.assert_exact(net, fast=is_fast)

    # A policy can sample the tokens that stand for images and sounds.
    rows = [([5, 266, 264, 264, 267, 9], [7, 265, 270, 264, 8], 1.0), ([5], [266, 264, 3], -1.0)]
    examples, rig = [parts.example(net, *row) for row in rows], parts.Rig(net, is_fast)
    requests = [parts.request(each.prompt_ids + each.response_ids) for each in examples]
    parts.assert_sampled_from(net, requests, parts.sample(rig.policy, requests))
    reference.assert_same(rig.gradient(examples), reference.gradients(net, examples))
    assert not any(map(OF_TOWER.search, rig.optimizer.state_dict()))


@pytest.mark.parametrize("name", published.cases(WITH_TOWERS, "qwen2_vl"))
def test_critic_takes_the_fast_path_too(tmp_path, name):
    source = opened(tiny.save(tmp_path, published.build(name, sharp=True)), CriticSource)
    policy = Policy(source.load(torch.float32, CPU))
    assert policy.is_critic and policy.fast == (name != "llava_next"), policy.reason


@pytest.mark.parametrize("name", published.cases(QUANTIZED, "deepseek_v3", "glm4_moe", "gpt_oss"))
def test_quantized_weights_are_unpacked_exactly(tmp_path, name):
    packed, plain = map(opened, twins(tmp_path, name))
    assert packed.quantization == QUANTIZED[name][1]["quant_method"] and not plain.quantization
    model, expected = (source.load(torch.float32, CPU) for source in (packed, plain))
    assert_equal(model.state_dict(), expected.state_dict())
    assert "quantization_config" not in packed.config.to_json_string() + str(model.config)
    _, shards = load_shards(packed, torch.float32, lambda _, weight: weight)
    assert_equal(shards, expected.named_parameters())

    rounded = packed.load(torch.bfloat16, CPU)
    assert_equal(rounded.state_dict(), plain.load(torch.bfloat16, CPU).state_dict())
    masters = Optimizer(rounded, OptimConfig(), 1, packed.exact_weights(torch.bfloat16)).masters
    assert_equal(masters, {n: w for n, w in expected.named_parameters() if w.requires_grad})


@pytest.mark.parametrize("name", ["mistral3", "gpt_oss"])
def test_unpacking_is_that_of_transformers_own_option(tmp_path, name):
    published.quantize(tmp_path, name)
    model = opened(tmp_path).load(torch.bfloat16, CPU)
    edit_config(tmp_path, quantization_config=QUANTIZED[name][1] | {"dequantize": True})
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), check_dtype=False)


def test_quantized_critic_and_reward_model(tmp_path):
    config = tiny.model("qwen3", num_labels=1, intermediate_size=48).config
    paths = twins(tmp_path, "deepseek_v3", transformers.Qwen3ForSequenceClassification(config))
    rewards = [ClassifierSource(str(path), False) for path in paths]
    assert rewards[0].parameters() == rewards[1].parameters()
    for sources in (rewards, [opened(path, CriticSource) for path in paths]):
        assert_equal(*(source.load(torch.float32, CPU).state_dict() for source in sources))


INT4 = {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}}}


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "awq"}, {"quant_method": "compressed-tensors", **INT4}, {"bits": 4}, None],
)
def test_other_quantizations_are_refused(tmp_path, settings):
    published.quantize(tmp_path, "glm4_moe", tiny.model())
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ConfigError, match=r"cannot unpack. It unpacks FP8 .* and MXFP4"):
        opened(tmp_path).load(torch.float32, CPU)


def test_fp8_model_with_four_bit_experts_is_refused(tmp_path):
    """As DeepSeek-V4 is published."""
    published.quantize(tmp_path, "deepseek_v3", tiny.model())
    file, name = tmp_path / "model-00001-of-00002.safetensors", "model.layers.0.mlp.w1"
    more = {f"{name}.weight": torch.ones(8, 16).char(), f"{name}.scale": torch.ones(8, 1)}
    save_file(load_file(file) | more, file)
    with pytest.raises(ConfigError, match=rf"as is {name}.weight.*cannot unpack"):
        opened(tmp_path).load(torch.float32, CPU)


@pytest.mark.parametrize(
    ("block", "cause"),
    [([64, 64], "do not fit"), (None, "do not fit"), (["32", "32"], "not two"), (32, "not two")],
)
def test_block_size_is_never_guessed(tmp_path, block, cause):
    published.quantize(tmp_path, "deepseek_v3", tiny.model())
    settings = QUANTIZED["deepseek_v3"][1] | {"weight_block_size": block}
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ConfigError, match=cause):
        opened(tmp_path).load(torch.float32, CPU)


def test_weight_without_its_scales_is_refused(tmp_path):
    published.quantize(tmp_path, "deepseek_v3", tiny.model())
    save_file({}, tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(ConfigError, match="lack its scales"):
        opened(tmp_path).load(torch.float32, CPU)


@pytest.mark.parametrize(
    ("family", "model_type", "trust"),
    [
        ("deepseek_v3", "kimi_k2", True),
        ("deepseek_v3", "kimi_k2", False),
        ("deepseek_v3", "deepseek_v3", True),
        ("deepseek_v3", "deepseek_v3", False),
        ("nemotron_h", "nemotron_h", False),
    ],
)
def test_class_of_transformers_runs_in_place_of_published_code(tmp_path, family, model_type, trust):
    net = published.build(family)
    published.with_own_code(tmp_path, net, model_type, has_own_tokenizer=trust)
    source = opened(tmp_path, trust_remote_code=trust)
    assert (type(source.tokenizer).__name__ == "Own") == trust
    model = source.load(torch.float32, CPU)
    assert type(model) is type(net) is type(source.skeleton())
    assert_equal(model.state_dict(), net.state_dict())
    assert why_not_fast(source.config) is None and Policy(model).fast
    assert opened(tmp_path, CriticSource, trust_remote_code=trust).is_supported


@pytest.mark.parametrize(("model_type", "name"), [("llama", None), ("deepseek_v3", "Mine")])
def test_trusted_code_still_runs(tmp_path, model_type, name):
    published.with_own_code(tmp_path, tiny.model(), model_type, name)
    with pytest.raises(ConfigError, match="The model's own code ran"):
        opened(tmp_path, trust_remote_code=True).load(torch.float32, CPU)
