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
    return net


def save(folder, net=None, **tokenizer_settings):
    (net or model()).save_pretrained(folder)
    tokenizer(**tokenizer_settings).save_pretrained(folder)
    return str(folder)
