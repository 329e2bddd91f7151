"""A model with its own code, which follows few of transformers' habits."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

WINDOW = 64


class OwnConfig(PreTrainedConfig):
    model_type = "own"
    vocab_size, hidden_size, num_hidden_layers = 263, 16, 1


class OwnModel(PreTrainedModel):
    """It has no body and names no head. Its cache is a tuple, cut to a window it does not name."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, 16)
        self.mix, self.unembed = nn.Linear(16, 48), nn.Linear(16, config.vocab_size)

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=False):
        states = self.embed_tokens(input_ids)
        query, key, value = self.mix(states).chunk(3, -1)
        if past_key_values:
            pairs = zip(past_key_values, (key, value), strict=True)
            key, value = (torch.cat(pair, 1) for pair in pairs)
        columns = torch.arange(key.shape[1])
        distance = columns[-query.shape[1] :, None] - columns
        sees = (distance >= 0) & (distance < WINDOW)
        if attention_mask is not None:
            sees = sees & attention_mask[:, None, -len(columns) :].bool()
        states = states + F.scaled_dot_product_attention(query, key, value, sees)
        cache = (key[:, -WINDOW:], value[:, -WINDOW:]) if use_cache else None
        return CausalLMOutputWithPast(logits=self.unembed(states), past_key_values=cache)
