"""Every causal language model of the installed transformers that can be built at a tiny size."""

import on_ranks
import parts
import pytest
import reference
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton import BatonError
from baton.model.architectures import why_not_fast

SMALL = {
    **tiny.SIZES,
    **dict.fromkeys(["d_model", "n_embd", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "n_inner"], 48),
    **dict.fromkeys(["shared_expert_intermediate_size", "intermediate_size_mlp"], 48),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_heads", "n_head", "rotary_dim"], 4),
    **dict.fromkeys(["decoder_layers", "encoder_layers", "num_layers", "num_experts_per_tok"], 2),
    **dict.fromkeys(["n_group", "topk_group", "mamba_n_groups", "n_groups"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "mamba_d_state", "state_size"], 8),
    **dict.fromkeys(["unpadded_vocab_size", "vocab_size_per_layer_input"], tiny.VOCAB),
    **dict.fromkeys(["linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_heads", "linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["qk_nope_head_dim", "global_head_dim", "swa_head_dim"], 8),
    "index_head_dim": 16,
    "depth": 1,
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    **dict.fromkeys(["sliding_window", "attention_window_size", "attention_chunk_size"], 6),
    **dict.fromkeys(["window_size", "local_attention"], 6),
    "floor_scale": 128,
    "is_decoder": True,
}
# What the sizes above leave inconsistent, or without the attention that every real hybrid has.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
}


def shrunk(default, small):
    """Whichever of the sizes a config has, also in its text, vision and audio parts."""
    sizes = {
        key: value for key, value in small.items() if key in vars(default) | default.attribute_map
    }
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            sizes[name] = {"model_type": part.model_type, **shrunk(part, small)}
    return sizes


def build(kind):
    """Not every config survives shrinking."""
    default = AutoConfig.for_model(kind)
    deeper = {"num_key_value_heads": 4, "num_hidden_layers": 4}
    cause, uncached = None, []
    for extra in ({}, deeper, {"num_hidden_layers": 4}):
        try:
            config = AutoConfig.for_model(
                kind, **shrunk(default, SMALL | extra) | OWN.get(kind, {})
            )
            with torch.device("meta"):
                count = AutoModelForCausalLM.from_config(config).num_parameters()
            if count > 3e7:
                raise ValueError(f"{count} parameters")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            reference.gradients(model, parts.batch(model)[:2])
            uncached.append(model)
            with torch.no_grad():  # a hybrid may need more layers for one of them to attend
                model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=True)
            return model
        except Exception as error:
            cause = error
    if uncached:
        return uncached[0]
    raise cause


@pytest.fixture(params=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def model(request):
    try:
        return build(request.param)
    except Exception as error:
        pytest.skip(f"transformers cannot run {request.param} at a tiny size: {error!r:.100}")


@pytest.mark.slow
def test_is_exact_or_refused(model):
    try:
        parts.assert_exact(model, fast=why_not_fast(model.config) is None)
    except BatonError:
        # Refusing is right only where a token's probability depends on what follows it.
        with torch.no_grad():
            gaps = [
                reference.logprobs(model, e.prompt_ids, e.response_ids[:1])[0]
                - e.sampler_logprobs[0]
                for e in parts.batch(model)
            ]
        assert max(map(abs, gaps)) > 1e-4


@pytest.mark.slow
def test_is_exact_or_refused_when_sharded(on, model, tmp_path):
    try:
        path = tiny.save(tmp_path, model)
        model = AutoModelForCausalLM.from_pretrained(path).eval()
        batch = parts.batch(model)[:4]
    except Exception as error:
        pytest.skip(f"transformers cannot save and load it: {error!r:.100}")
    steps = [[[batch[:1], batch[1:]]]]
    result, _ = on(2, on_ranks.train_unless_refused, path=path, steps=steps, micro_batch_tokens=24)
    if isinstance(result, str):
        pytest.skip(f"refused: {result:.200}")
    reference.assert_same(result["gradients"][0], reference.gradients(model, batch))
