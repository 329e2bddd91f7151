"""Tiny random models and a byte-level tokenizer, built without any download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, BOS, EOS, EOT = 0, 1, 2, 3
SPECIAL = ["<pad>", "<s>", "</s>", "<eot>", "<answer>", "</answer>"]
VOCAB = len(SPECIAL) + 256 + 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough for attention and positions to matter
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# Each architecture of the fast path, with its awkward settings.
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = {**ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 24}
GROUPED = {**ROUTED, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
GROUPED |= {"routed_scaling_factor": 1.5}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"q_lora_rank": 12, "num_key_value_heads": 4, "head_dim": ..., **GROUPED}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 12, "ssm_state_size": 8, "n_groups": 2}
MAMBA |= {"chunk_size": 8, "num_hidden_layers": ...}
GEMMA4 = {"vocab_size_per_layer_input": VOCAB, "global_head_dim": 16, **MIXED}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 1.5}
FAST = [
    ("cohere", {}),
    ("cohere", {"logit_scale": 0.3, "use_qk_norm": True}),
    ("deepseek_v3", {**LATENT, "first_k_dense_replace": 1}),
    (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 16}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    ("gemma", {}),
    ("gemma2", {**MIXED, "attn_logit_softcapping": 0.4, "final_logit_softcapping": 1.5}),
    ("gemma3_text", {**MIXED, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 5}),
    ("gemma4_text", GEMMA4),
    (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 16},
    ),
    ("glm4", {}),
    ("glm4_moe", {**GROUPED, "first_k_dense_replace": 1, "use_qk_norm": True}),
    ("glm4_moe_lite", LATENT),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "head_dim": ...}),
    ("gpt_neox", {}),
    ("gpt_oss", {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5}),
    ("hy_v3", {**ROUTED, "num_experts": 4}),
    ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 8}}),
    ("llama", {"sliding_window": 5}),  # a stray key, which Llama does not honour
    (
        "ministral3",
        {
            "rope_parameters": {
                **YARN,
                "original_max_position_embeddings": 8,
                "llama_4_scaling_beta": 0.3,
            }
        },
    ),
    ("mistral", {"sliding_window": 5}),
    ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    ("mixtral", {**EXPERTS, "num_local_experts": 4}),
    ("nemotron_h", {**MAMBA, "hybrid_override_pattern": "M-*M"}),
    (
        "nemotron_h",
        {**MAMBA, **GROUPED, "hybrid_override_pattern": "ME*", "moe_latent_size": 16}
        | {"moe_shared_expert_intermediate_size": 24},
    ),
    ("olmo2", {}),
    ("olmo3", MIXED),
    ("phi", {}),
    ("phi3", {"sliding_window": 5}),
    ("qwen2", {"rope_parameters": YARN, "sliding_window": 5}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("qwen3", {"head_dim": 16}),
    ("qwen3", {"use_sliding_window": True, **MIXED}),
    ("qwen3_5_text", DELTA),
    ("qwen3_5_text", DELTA | {"layer_types": ["linear_attention"] * 2}),
    ("qwen3_5_moe_text", DELTA | SHARED),
    ("qwen3_next", DELTA | SHARED),
    ("qwen3_moe", {**EXPERTS, "use_sliding_window": True, "num_experts": 4}),
    ("seed_oss", {}),
    ("smollm3", {**MIXED, "use_sliding_window": True, "no_rope_layers": [1, 0]}),
    ("smollm3", {**MIXED, "use_sliding_window": False}),
    ("starcoder2", {"sliding_window": 5}),
]


def tokenizer(template=TEMPLATE, adds_bos=True):
    """One token a byte, and the single merge "ab"."""
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=template,
    )


def model(kind="llama", seed=0, **settings):
    """A setting of `...` leaves that size out."""
    config = AutoConfig.for_model(
        kind, **{key: value for key, value in {**SIZES, **settings}.items() if value is not ...}
    )
    torch.manual_seed(seed)
    net = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if getattr(config, "attn_logit_softcapping", None):
        net.set_attn_implementation("eager")  # some versions choose one that leaves the cap out
    for weight in net.parameters():
        if weight.ndim == 1:  # biases start at 0 and norms at 1, where a lost one would not show
            weight.data += 0.1 * torch.randn_like(weight)
    for name, weight in (*net.named_parameters(), *net.named_buffers()):
        if name.endswith("A_log") and weight.ndim == 1:  # or states forget within a token
            weight.data = torch.linspace(-4, 0, len(weight))
        elif name.endswith(("e_score_correction_bias", "layer_scalar", "proj_bias")):
            weight.data += 0.1 * torch.randn_like(weight)
    return net


def save(folder, net=None, **tokenizer_settings):
    (net or model()).save_pretrained(folder)
    tokenizer(**tokenizer_settings).save_pretrained(folder)
    return str(folder)
