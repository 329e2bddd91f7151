"""Hashes of what a run's settings name, so that files may move but not change unnoticed."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from baton.data import Conversation
from baton.data.columns import ANSWER_KEYS, LAYOUT_ANSWER_KEYS
from baton.model.files import fingerprint
from baton.records import Prompt
from baton.runner.plan import Plan
from baton.tracking.files import describe
from baton.user_code import UserCode

PREFIX = "fingerprint."
MODEL, CRITIC, PROMPTS = "fingerprint.model", "fingerprint.critic", "fingerprint.prompts"
ROWS = "fingerprint.rows"  # what `PROMPTS`, whose form is stored, leaves out
COLUMNS, TOKENIZER = "fingerprint.columns", "fingerprint.tokenizer"
# The hash that stands for each key's value.
OF_KEY = {
    "model.path": MODEL,
    "critic.path": CRITIC,
    "data.train": PROMPTS,
    "algorithm.reference": "fingerprint.reference",
    "algorithm.teacher": "fingerprint.teacher",
    "reward_model.path": "fingerprint.reward_model",
    "data.chat_template": "fingerprint.chat_template",
    "judge.prompt": "fingerprint.judge_prompt",
    "reward.function": "fingerprint.reward",
    "reward.kwargs": "fingerprint.reward_kwargs",
    "rollout.agent": "fingerprint.agent",
    "data.agent_key": "fingerprint.row_agents",
    "tools.use": "fingerprint.tools",
    "algorithm.advantage": "fingerprint.advantage",
    "algorithm.loss": "fingerprint.loss",
}


def fingerprints(plan: Plan) -> dict[str, Any]:
    if not plan.fingerprints:
        plan.fingerprints.update(_fingerprints(plan))
    return plan.fingerprints


def _fingerprints(plan: Plan) -> dict[str, Any]:
    config, tokenizer, critic = plan.config, plan.source.tokenizer, plan.companions.models
    algorithm, prompts, code = config.algorithm, plan.train, UserCode()
    kwargs = config.reward.kwargs
    models = {
        "model.path": config.model.path,
        "critic.path": critic["critic"].path if "critic" in critic else None,
        "algorithm.reference": algorithm.reference,
        "algorithm.teacher": algorithm.teacher,
        "reward_model.path": config.reward_model.path,
    }
    agents = (p.columns.get(config.data.agent_key or "") for p in prompts)
    schemas = sorted({*map(_json, {id(p.tools): p.tools for p in prompts}.values())})
    by_key = {key: path and fingerprint(path) for key, path in models.items()} | {
        "data.train": of_prompts(prompts or plan.train_conversations, config.data.answer_key),
        "data.chat_template": _digest([tokenizer.chat_template]),
        "judge.prompt": _digest([_text(config.judge.prompt)]),
        "reward.function": code.of_functions(config.reward.functions, "compute_score"),
        "reward.kwargs": code.of_value(kwargs, {*kwargs, *code.words}),
        "rollout.agent": code.of_functions(config.rollout.agent),
        "data.agent_key": code.of_functions(sorted({a for a in agents if isinstance(a, str)})),
        "tools.use": code.of_functions(config.tools.use) | {"a schema": _digest(schemas)},
        "algorithm.advantage": code.of_functions(algorithm.advantage),
        "algorithm.loss": code.of_functions(algorithm.loss),
    }
    # A function can also take a column from **kwargs, and one of verl's takes extra_info.
    unread = {*plan.unread} - code.words - {"extra_info"}
    names = [n for n in {*chain.from_iterable(p.columns for p in prompts)} if n not in unread]
    return {OF_KEY[key]: value for key, value in by_key.items()} | {
        ROWS: _digest([p.answer, p.system, p.template_kwargs] for p in prompts),
        COLUMNS: {str(name): _of_column(prompts, name) for name in sorted(names, key=str)},
        TOKENIZER: _digest([sorted(tokenizer.get_vocab().items()), sorted(plan.source.stop_ids)]),
    }


def has_usual_answer(prompt: Prompt, answer_key: str | None) -> bool:
    """Whether it is from a column that is the answer's in any layout, or from a last turn."""
    is_usual = not prompt.read.isdisjoint(ANSWER_KEYS)
    return bool(answer_key) or is_usual or prompt.read.isdisjoint(LAYOUT_ANSWER_KEYS)


def of_prompts(prompts: Sequence[Prompt | Conversation], answer_key: str | None) -> str:
    def row(prompt: Prompt | Conversation) -> list[object]:
        if isinstance(prompt, Conversation):
            return [prompt.digest]
        answer = prompt.answer if has_usual_answer(prompt, answer_key) else None
        return [prompt.index, prompt.content, answer, prompt.source]

    return _digest(map(row, prompts))


def _of_column(prompts: Sequence[Prompt], name: str) -> str:
    """Its values as a run's copy of the rows has them."""
    digest, encode = xxh3_64(), json.JSONEncoder(default=describe, skipkeys=True).encode
    for first in range(0, len(prompts), 256):
        values = encode([prompt.columns.get(name) for prompt in prompts[first : first + 256]])
        digest.update(without_addresses(values).encode())
    return digest.hexdigest()


def without_addresses(text: str) -> str:
    """An object's text may hold its place in memory."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _text(value: str | None) -> str | None:
    """Of a key that takes a text or a file with it."""
    is_file = value and os.path.isfile(value)  # noqa: PTH113 (Path's form raises on a long text)
    return Path(value).read_bytes().hex() if value and is_file else value


def _stand_in(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


_json = json.JSONEncoder(default=_stand_in, skipkeys=True).encode


def _digest(rows: Iterable[object]) -> str:
    digest = xxh3_64()
    for row in rows:
        digest.update(_json(row).encode())
    return digest.hexdigest()
