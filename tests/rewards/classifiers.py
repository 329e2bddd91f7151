"""Tiny random sequence classifiers, and plain transformers' word on a text."""

import tiny
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

_UNTAKEN = ("num_key_value_heads", "head_dim")
ENCODERS = ("bert", "roberta", "deberta-v2", "fnet")


def save(folder, kind="llama", labels=("score",), template=None, limit=None, seed=0, **settings):
    """`limit` is the tokenizer's."""
    sizes = {k: v for k, v in tiny.SIZES.items() if kind not in ENCODERS or k not in _UNTAKEN}
    config = AutoConfig.for_model(kind, **sizes | settings, id2label=dict(enumerate(labels)))
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer(template)
    if kind in ENCODERS:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)],
        )
    if config.pad_token_id is None:
        tokenizer.pad_token = None
    tokenizer.model_max_length = limit or tokenizer.model_max_length
    tokenizer.save_pretrained(folder)
    return str(folder)


class Plain:
    """One text at a time, with no padding."""

    def __init__(self, path):
        self.model = AutoModelForSequenceClassification.from_pretrained(path)
        self.tokenizer = AutoTokenizer.from_pretrained(path)

    def of_ids(self, ids, **more):
        with torch.no_grad():
            return self.model(torch.tensor([ids]), **more).logits[0]

    def of_text(self, text):
        return self.of_ids(self.tokenizer.encode(text))

    def of_chat(self, chat):
        return self.of_ids(self.tokenizer.apply_chat_template(chat, return_dict=False))
