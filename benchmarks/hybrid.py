"""A random Qwen3.5 of 155M parameters: Qwen3.5-0.8B's layers and heads, but fewer and narrower."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL


def save_qwen3_5(folder: str) -> str:
    """It has SmolLM2's tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=10,
        linear_num_value_heads=10,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
