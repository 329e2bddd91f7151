"""What a run was started with, and which changes a resumed one can take."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xxhash import xxh3_64

from baton.data import Conversation
from baton.data.columns import ANSWER_KEYS, LAYOUT_ANSWER_KEYS
from baton.errors import ConfigError
from baton.model.fingerprint import fingerprint
from baton.records import Prompt
from baton.runner.plan import WHOLE_EPOCHS, Plan, has_whole_epochs
from baton.tracking.lines import plain
from baton.tracking.secrets import redact

Settings = dict[str, Any]  # by dotted key, as JSON gives them back, without secrets

# These are told by their contents, so that files may move.
_MODEL, _PROMPTS = "fingerprint.model", "fingerprint.prompts"
# Raised whenever the same rows and responses come to give other prompts or scores.
_READING, _READING_VERSION = "reading", 2
UPGRADE_ADVICE = (
    "CHANGELOG.md lists what has changed. Set checkpoint.allow_changes=true to continue all the "
    "same, or set another output_dir for a new run. To start that from these weights, `baton "
    "export` them and name the result as model.path."
)
_CRITIC = "fingerprint.critic"
_ROWS = "fingerprint.rows"  # what `_PROMPTS`, whose form is stored, leaves out
_LORA = ("model.lora_rank", "model.lora_alpha", "model.lora_targets")
_FIXED = ("optim.name", "train.seed", "data.shuffle", *_LORA)
_DECIDE_PROMPTS = (
    "data.train",
    "data.prompt_key",
    "data.prompt_template",
    "data.answer_key",
    "data.max_prompt_tokens",
    "data.max_row_tokens",
    "data.system_prompt",
    "rollout.max_response_tokens",
)
_NOT_SHAPING = (
    "model.path",
    "data.train",
    "data.val",
    "eval.",
    "checkpoint.",
    "cluster.",
    "sync.",
    "tracking.",
    "verl.metrics",
    "output",
)


def settings_of(plan: Plan) -> Settings:
    config, answer_key = plan.config, plan.config.data.answer_key
    nested = plain(config.model_dump(exclude={"data": {"train", "val"}}))
    flat = {key: nested.pop(key) for key in ("output_dir", "recipe")}
    flat |= {f"{name}.{key}": v for name, section in nested.items() for key, v in section.items()}
    flat["command"], train = config.command, plan.train or plan.train_conversations
    for key, source, prompts in (
        ("data.train", config.data.train, train),
        ("data.val", config.data.val, plan.val or plan.val_conversations),
    ):
        is_rows = isinstance(source, list) and source and isinstance(source[0], dict)
        flat[key] = (
            f"rows from Python ({_of_prompts(prompts, answer_key)[:8]})" if is_rows else source
        )
    models = plan.companions.models
    flat[_CRITIC] = fingerprint(models["critic"].path) if "critic" in models else None
    for role in ("reference", "teacher"):
        if path := getattr(config.algorithm, role):
            flat[f"fingerprint.{role}"] = fingerprint(path)
    flat |= {_READING: _READING_VERSION, WHOLE_EPOCHS: has_whole_epochs(config)}
    flat[_ROWS] = _digest([p.answer, p.system, p.template_kwargs] for p in plan.train)
    return redact(flat) | {
        _MODEL: fingerprint(config.model.path),
        _PROMPTS: _of_prompts(train, answer_key),
    }


def is_earlier(settings: Mapping[str, Any]) -> bool:
    """Whether they are of a baton that read rows and responses in another way."""
    return bool(settings.get(_READING, 1) < _READING_VERSION)


def changes(
    before: Mapping[str, Any], now: Settings, run: object, goes_on: bool = True
) -> list[str]:
    """A line for each setting that differs. One that would make it another run is refused."""
    if (command := before.get("command", "train")) != now["command"]:
        raise ConfigError(
            f"{run} is of a run of `baton {command}`, which `baton {now['command']}` cannot "
            "continue. Set another output_dir. To start from that run's weights, name its model "
            "folder, or what `baton export` makes of a checkpoint, as model.path."
        )
    before = {**dict.fromkeys((*_LORA, _CRITIC)), **redact(before)}  # absent, it had none
    keys = [key for key in now if key in before and before[key] != now[key]]
    lines = {key: f"{key} was {_show(before[key])} and is now {_show(now[key])}" for key in keys}
    lines.pop(WHOLE_EPOCHS, None)  # train.steps shows its effect
    if lines.pop(_ROWS, None):
        lines.setdefault(_PROMPTS, "")
    for role in ("reference", "teacher"):
        if lines.pop(f"fingerprint.{role}", None):
            lines.setdefault(f"algorithm.{role}", f"algorithm.{role} holds other weights now")
    refused = [lines[key] for key in _FIXED if key in lines]
    if _MODEL in lines:
        refused.append(lines.get("model.path", "the files at model.path have changed"))
    if _CRITIC in lines:
        causes = ", ".join(lines[k] for k in ("algorithm.advantage", "critic.path") if k in lines)
        if causes or _MODEL not in lines:
            refused.append(f"the critic is not the same ({causes or 'its files have changed'})")
    if _PROMPTS in lines and is_earlier(before) and not refused:
        causes = "".join(f"{lines[key]}, or " for key in _DECIDE_PROMPTS if key in lines)
        lines[_PROMPTS] = (
            f"data.train gives other prompts ({causes}its files have changed, or this baton reads "
            "more of their rows)"
        )
        if goes_on and not now["checkpoint.allow_changes"]:
            raise ConfigError(
                f"{run} is of a run that an earlier baton began, and {lines[_PROMPTS]}. "
                f"{UPGRADE_ADVICE}"
            )
    elif _PROMPTS in lines:
        causes = ", ".join(lines[key] for key in _DECIDE_PROMPTS if key in lines)
        refused.append(f"data.train gives other prompts ({causes or 'its files have changed'})")
    if refused:
        raise ConfigError(
            f"{run} is of a run that cannot take this change: {'; '.join(refused)}. Restore the "
            "setting to continue, or set another output_dir for a new run. To start that from "
            "these weights, `baton export` them and name the result as model.path."
        )
    return [line for key, line in lines.items() if key != "checkpoint.resume"]


def changes_when_finished(before: Mapping[str, Any], now: Settings, run: object) -> list[str]:
    """No step is left to apply them to, so those that shape a model are refused."""
    lines = changes(before, now, run, goes_on=False)
    if refused := [line for line in lines if not line.startswith(_NOT_SHAPING)]:
        raise ConfigError(
            f"{run} holds a finished run, which was trained with other settings: "
            f"{'; '.join(refused)}. Set another output_dir for a new run, or raise train.steps to "
            "extend this one."
        )
    return lines


def _show(value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def has_usual_answer(prompt: Prompt, answer_key: str | None) -> bool:
    """Whether it is from a column that is the answer's in any layout, or from a last turn."""
    is_usual = not prompt.read.isdisjoint(ANSWER_KEYS)
    return bool(answer_key) or is_usual or prompt.read.isdisjoint(LAYOUT_ANSWER_KEYS)


def _of_prompts(prompts: Sequence[Prompt | Conversation], answer_key: str | None) -> str:
    def row(prompt: Prompt | Conversation) -> list[object]:
        if isinstance(prompt, Conversation):
            return [prompt.digest]
        answer = prompt.answer if has_usual_answer(prompt, answer_key) else None
        return [prompt.index, prompt.content, answer, prompt.source]

    return _digest(map(row, prompts))


def _digest(rows: Iterable[object]) -> str:
    def stand_in(value: Any) -> Any:  # an object's text may hold its address
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    digest, encoder = xxh3_64(), json.JSONEncoder(default=stand_in, skipkeys=True)
    for row in rows:
        digest.update(encoder.encode(row).encode())
    return digest.hexdigest()
