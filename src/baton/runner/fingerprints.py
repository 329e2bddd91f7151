"""Hashes of what a run's settings name, so that files may move but not change unnoticed."""

import json
import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from baton.config.code_hash import code_hash
from baton.data import Conversation
from baton.data.columns import ANSWER_KEYS, LAYOUT_ANSWER_KEYS
from baton.model.fingerprint import fingerprint
from baton.records import Prompt
from baton.runner.plan import Plan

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
    "rollout.agent": "fingerprint.agent",
    "data.agent_key": "fingerprint.row_agents",
    "tools.use": "fingerprint.tools",
    "algorithm.advantage": "fingerprint.advantage",
    "algorithm.loss": "fingerprint.loss",
}


def fingerprints(plan: Plan) -> dict[str, Any]:
    config, tokenizer, critic = plan.config, plan.source.tokenizer, plan.companions.models
    algorithm, prompts = config.algorithm, plan.train
    models = {
        "model.path": config.model.path,
        "critic.path": critic["critic"].path if "critic" in critic else None,
        "algorithm.reference": algorithm.reference,
        "algorithm.teacher": algorithm.teacher,
        "reward_model.path": config.reward_model.path,
    }
    agents = (p.columns.get(config.data.agent_key or "") for p in prompts)
    schemas = {id(prompt.tools): prompt.tools for prompt in prompts}.values()
    by_key = {key: path and fingerprint(path) for key, path in models.items()} | {
        "data.train": of_prompts(prompts or plan.train_conversations, config.data.answer_key),
        "data.chat_template": _digest([tokenizer.chat_template]),
        "judge.prompt": _digest([_text(config.judge.prompt)]),
        "reward.function": code_hash(config.reward.functions, "compute_score"),
        "rollout.agent": code_hash(config.rollout.agent),
        "data.agent_key": code_hash(sorted({name for name in agents if isinstance(name, str)})),
        "tools.use": _digest([code_hash(config.tools.use), sorted({*map(_json, schemas)})]),
        "algorithm.advantage": code_hash(algorithm.advantage),
        "algorithm.loss": code_hash(algorithm.loss),
    }
    names = dict.fromkeys(chain.from_iterable(prompt.columns for prompt in prompts))
    return {OF_KEY[key]: value for key, value in by_key.items()} | {
        ROWS: _digest([p.answer, p.system, p.template_kwargs] for p in prompts),
        COLUMNS: {str(n): _digest(p.columns.get(n) for p in prompts) for n in names},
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


def _text(value: str | None) -> str | None:
    """Of a key that takes a text or a file with it."""
    is_file = value and os.path.isfile(value)  # noqa: PTH113 (Path's form raises on a long text)
    return Path(value).read_bytes().hex() if value and is_file else value


def _stand_in(value: Any) -> Any:  # an object's text may hold its address
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


_json = json.JSONEncoder(default=_stand_in, skipkeys=True).encode


def _digest(rows: Iterable[object]) -> str:
    digest = xxh3_64()
    for row in rows:
        digest.update(_json(row).encode())
    return digest.hexdigest()
