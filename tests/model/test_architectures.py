"""Each architecture is served exactly by the fast path, or falls back and is exact there."""

import logging
from copy import deepcopy

import parts
import pytest
import reference
import tiny
import torch
from published import MODELS
from tiny import FAST
from transformers import AutoConfig

from baton import BatonError
from baton.config import ModelConfig
from baton.device.hardware import get_device
from baton.model import ModelSource, Policy
from baton.model.architectures import FAST_MODEL_TYPES, Architecture
from baton.model.configs import context_tokens
from baton.records import Example

BATCHED = [
    ("bloom", {}),  # ALiBi
    ("gemma3_text", {"attn_logit_softcapping": 0.4}),
    (
        "llama4_text",
        {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 48},
    ),
    ("mamba", {}),
    ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.5}),
]


def test_every_fast_architecture_is_tested():
    wrappers = [AutoConfig.for_model(kind, **deepcopy(own)) for kind, own in MODELS.values()]
    tested = {each.model_type for outer in wrappers for each in (outer, outer.get_text_config())}
    assert {kind for kind, _ in FAST} | tested >= set(FAST_MODEL_TYPES)


@pytest.mark.parametrize(("kind", "settings"), FAST)
@pytest.mark.parametrize("train", [{}, {"micro_batch_tokens": 24, "recompute": True}], ids=str)
def test_fast_path_equals_transformers(kind, settings, train, tune, monkeypatch):
    if train:
        monkeypatch.setattr("baton.sampler.runners.fuse", lambda _: None)
        tune(tile_queries=4, head_chunk=3 * tiny.VOCAB, micro_batch_tokens=7)
        tune(runs_ahead=True, tile_keys=6)
    parts.assert_exact(tiny.model(kind, **settings), fast=True, **train)


@pytest.mark.parametrize(("kind", "settings"), BATCHED)
def test_other_architectures_take_the_batched_path_and_say_why(kind, settings, caplog):
    caplog.set_level(logging.INFO, "baton")
    parts.assert_exact(tiny.model(kind, **settings), fast=False, recompute=kind == "opt")
    assert caplog.text.count("Taking the batched path: ") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "settings"), FAST + BATCHED)
@pytest.mark.parametrize("train", [{}, {"micro_batch_tokens": 24, "recompute": True}], ids=str)
def test_accelerator_equals_transformers(kind, settings, train):
    model = tiny.model(kind, **settings).to(get_device())
    parts.assert_exact(model, fast=(kind, settings) in FAST, **train)


@pytest.mark.gpu
@pytest.mark.parametrize("train", [{}, {"micro_batch_tokens": 2600, "recompute": True}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_accelerator_agrees_across_many_tiles(train, dtype, tolerance):
    model = tiny.model("mistral", sliding_window=700, head_dim=64, initializer_range=0.05)
    model = model.to(get_device())
    prompt = [4 + n * n % 97 for n in range(1300)]
    rig = parts.Rig(model.to(dtype), **train)
    model.float()
    done = parts.sample(rig.policy, [parts.request(prompt, seed, 600) for seed in range(4)])
    examples = [
        Example(tuple(prompt), d.token_ids, (1,) * 600, d.logprobs, n - 1.5)
        for n, d in enumerate(done)
    ]
    reference.assert_same(rig.gradient(examples), reference.gradients(model, examples), tolerance)
    assert rig.metrics["logprob_gap/max"] < tolerance


def test_listed_architecture_that_disagrees_falls_back(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "baton")
    monkeypatch.setitem(FAST_MODEL_TYPES, "lfm2", Architecture())
    parts.assert_exact(tiny.model("lfm2", layer_types=["conv", "full_attention"]), fast=False)
    assert "gave other logits" in caplog.text


def test_attention_refuses_an_argument_that_it_would_ignore():
    model = tiny.model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"far_bias": 1}), with_kwargs=True
    )
    policy = Policy(model)
    assert not policy.fast and "does not implement far_bias" in policy.reason


def test_fast_path_is_taken_quietly(caplog):
    with caplog.at_level(logging.INFO, "baton"):
        assert Policy(tiny.model()).fast
    assert not caplog.records


def test_model_that_sees_the_future_is_refused():
    with pytest.raises(BatonError, match="see later"):
        Policy(tiny.model("bert"))


def test_rwkv_does_not_rescale_its_weights(tmp_path):
    saved = tiny.model("rwkv", rescale_every=1)
    source = ModelSource.open(ModelConfig(path=tiny.save(tmp_path, saved)))
    policy = Policy(source.load(torch.float32, torch.device("cpu")))
    torch.testing.assert_close(policy.model.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_damaged_weights_are_refused():
    model = tiny.model()
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    with pytest.raises(BatonError, match="NaN before any training"):
        Policy(model)


def test_context_ends_where_rope_would_rotate_earlier_tokens_anew():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    model = tiny.model("phi3", rope_parameters=longrope, original_max_position_embeddings=64)
    assert context_tokens(model.config) == 64
    parts.assert_exact(model, fast=True)
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    assert context_tokens(tiny.model(rope_parameters=dynamic).config) == 2048
    assert context_tokens(tiny.model("mamba", max_position_embeddings=...).config) is None
