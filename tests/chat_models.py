"""Tiny models under a family's chat template and marks, and a sampler that says given turns."""

import importlib.util
import re
from pathlib import Path

import pytest
import scripted
import tiny

from baton.records import Completion, StopReason

# Harmony as gpt-oss's template writes it, with the same rules for reasoning and results.
HARMONY = (
    "<|start|>system<|message|>Date: {{ strftime_now('%Y-%m-%d') }}"
    "{% for t in tools or [] %} {{ t.function.name }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|start|>functions.{{ messages[loop.index0 - 1].tool_calls[0].function.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% set is_last = loop.last and not add_generation_prompt %}"
    "{% set is_answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "{% if '<|channel|>' in m.content or ('tool_calls' in m and m.content and m.thinking) %}"
    "{{ raise_exception('Not in the content.') }}{% endif %}"
    "{% if m.thinking and (is_last or ('tool_calls' in m and not is_answered)) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>"
    "{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]")


def from_trl(name):
    """TRL ships the models' own templates."""
    spec = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


class ChatModel:
    """Each mark of `template` and `marks` is a special token, and `stops` end a turn."""

    def __init__(self, folder, template, stops, marks=()):
        self.tokenizer = tokenizer = tiny.tokenizer(template)
        tokenizer.add_tokens(sorted({*_TOKEN.findall(template), *stops, *marks}), True)
        tokenizer.eos_token = stops[0]
        self.stop_ids = frozenset(tokenizer.convert_tokens_to_ids(list(stops)))
        net = tiny.model(
            vocab_size=len(tokenizer),
            eos_token_id=sorted(self.stop_ids),
            max_position_embeddings=9000,
        )
        net.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        self.path = str(folder)

    def text(self, ids):
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def play(self, turns, settings=None):
        """One episode, in which the model says `turns`. Its contexts are kept as text."""
        self._left, self.contexts = (
            list(self.tokenizer.encode("".join(turns), add_special_tokens=False)),
            [],
        )
        base = {"data.chat_template": None, "rollout.max_response_tokens": 2000}
        [rollout] = scripted.play(self.path, self, base | (settings or {}))
        return rollout

    async def generate(self, request):
        self.contexts.append(self.text(request.prompt_ids))
        said = []
        while len(said) < request.max_tokens and not request.stop_ids.intersection(said[-1:]):
            said.append(self._left.pop(0))
        reason = StopReason.STOP if said[-1] in request.stop_ids else StopReason.LENGTH
        # A log-probability tells the length of its context.
        logprobs = tuple(-float(len(request.prompt_ids) + n) for n in range(len(said)))
        return Completion(tuple(said), logprobs, (0,) * len(said), reason)
