"""What a run was started with, and which changes a resumed one can take.

Files and code are told by their fingerprints, so that they may move but not change unnoticed.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from baton.config import Config
from baton.config.data_values import FromPython, entries_of
from baton.config.models import ADAPTER_WEIGHTS
from baton.data.columns import ANSWER_KEYS, LAYOUT_ANSWER_KEYS
from baton.errors import ConfigError
from baton.images import ImageRef
from baton.loops.loop import Loop
from baton.loops.rl import RlLoop
from baton.model.files import fingerprint, sample_hash
from baton.records import Prompt
from baton.support.callables import callable_name
from baton.support.progress import phase
from baton.support.secrets import redact
from baton.tracking.files import describe, plain
from baton.user_code import ARGUMENTS, SETTING, UserCode, changed_parts

Settings = dict[str, Any]  # by dotted key, as JSON gives them back, without secrets

PREFIX = "fingerprint."
MODEL, CRITIC, PROMPTS = "fingerprint.model", "fingerprint.critic", "fingerprint.prompts"
ADAPTER = "fingerprint.adapter"
ROWS = "fingerprint.rows"  # what `PROMPTS`, whose form is stored, leaves out
COLUMNS, TOKENIZER = "fingerprint.columns", "fingerprint.tokenizer"
# The hash that stands for each key's value.
OF_KEY = {
    "model.path": MODEL,
    "model.adapter": ADAPTER,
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
    "verl.dataset_class": "fingerprint.dataset_class",
    "tools.use": "fingerprint.tools",
    "algorithm.advantage": "fingerprint.advantage",
    "algorithm.loss": "fingerprint.loss",
}
WHOLE_EPOCHS = "whole_epochs"
COMMITS = "commits"  # of the models on the Hub, by name
# Raised whenever the same rows and responses come to give other prompts or scores.
_READING, _READING_VERSION = "reading", 2
_FROM_THESE_WEIGHTS = (
    "To start that from these weights, `baton export` them and name the result as model.path."
)
UPGRADE_ADVICE = (
    "CHANGELOG.md lists what has changed. Set checkpoint.allow_changes=true to continue all the "
    f"same, or set another output_dir for a new run. {_FROM_THESE_WEIGHTS}"
)
_LORA = ("model.lora_rank", "model.lora_alpha", "model.lora_targets", "model.lora_exclude")
# What a run had whose baton did not store these.
_WHERE_ABSENT: Settings = {
    **{
        f"{name}.{key}": value
        for name in ("algorithm", "critic", "optim")
        for key, value in plain(Config.model_fields[name].default.model_dump()).items()
    },
    **dict.fromkeys(_LORA),
    **dict.fromkeys(("train.router_loss_coef", "train.router_z_loss_coef"), 0.0),
    "train.router_bias_rate": 0.0,
    "train.replay_own_routing": False,
    "model.adapter": None,
    "model.config": {},
    "model.freeze_routers": False,
    "rollout.stop": [],
    "model.train_tower": False,
    "model.processor_kwargs": {},
    "data.weights": None,
    "data.curriculum": False,
    "rollout.env": None,
    **dict.fromkeys(("data.max_train_rows", "data.subset", "data.subset_seed")),
    "verl.reward_fn_key": None,
}
_DECIDE_PROMPTS = (
    "data.train",
    "data.prompt_key",
    "data.prompt_template",
    "data.answer_key",
    "data.image_key",
    "data.image_folder",
    "data.max_prompt_tokens",
    "data.max_row_tokens",
    *("data.max_train_rows", "data.subset", "data.subset_seed"),
    "data.system_prompt",
    "rollout.max_response_tokens",
)
# A checkpoint does not fit other values of these.
_FIXED = (
    *("optim.name", *_LORA, "model.train_tower", "model.freeze_routers"),
    *("model.path", "critic.path"),
)
# With other values of these, the steps before and after would be of two experiments.
_MEANING = (
    *(key for key in OF_KEY if key not in _FIXED),
    *("train.seed", "data.shuffle", "data.system_prompt", "data.raw_text", "data.template_kwargs"),
    *(
        "reward.weights",
        "algorithm.overlong_share",
        "algorithm.overlong_penalty",
        "verl.reward_manager",
        "verl.reward_fn_key",
    ),
    *("verl.overlong_after", "verl.overlong_per_token", "data.weights", "data.curriculum"),
    *("rollout.stop", "algorithm.teacher_key"),
    *("reward_model.label", "reward_model.text", "reward_model.weight"),
    *("judge.model", "judge.weight", "judge.kwargs", "dpo.loss", "model.processor_kwargs"),
    *("rollout.env", "rollout.env_kwargs", "model.config"),
)
# These say where, how fast and how long a run goes, and what is measured, but not what it learns.
_NOT_SHAPING = re.compile(
    r"(eval|checkpoint|cluster|sync|tracking)\..*|output_dir|recipe|data\.val|verl\.metrics"
    r"|model\.(trust_remote_code|kernels)|.*\.(\w*timeout_s|workers|retries)"
    r"|judge\.(url|key_env|concurrency)|data\.(image_key|image_folder|fetch_images|max_val_rows)"
    r"|train\.(micro_batch_tokens|recompute|offload|overlap|eval_\w+|max_logprob_gap)"
    r"|train\.(max_expert_metrics|hooks|patience)"
    r"|rollout\.(max_episodes|cache_mb|engine|engine_kwargs|tensor_parallel)|reward\.max_failure_rate"
)


def settings_of(loop: Loop[Any], has_whole_epochs: bool) -> Settings:
    config, answer_key = loop.plan.config, loop.plan.config.data.answer_key
    nested = plain(config.model_dump(exclude={"data": {"train", "val"}}))
    flat = {key: nested.pop(key) for key in ("output_dir", "recipe")}
    flat |= {f"{name}.{key}": v for name, section in nested.items() for key, v in section.items()}
    flat["command"] = config.command
    if not loop.fingerprints:
        with phase("Hashing the data, the models and the code"):
            loop.fingerprints.update(fingerprints(loop))
    for key, source in (("data.train", config.data.train), ("data.val", config.data.val)):
        flat[key] = source
        if isinstance(source, list) and source and isinstance(source[0], dict):
            is_train = key == "data.train"
            digest = loop.fingerprints[PROMPTS] if is_train else of_prompts(loop.val, answer_key)
            flat[key] = f"rows from Python ({digest[:8]})"
        elif any(isinstance(entry, FromPython) for entry in entries_of(source)):
            flat[key] = plain(source)
            if key == "data.train":  # so that other rows make another run
                flat[key] = [*entries_of(flat[key]), f"({loop.fingerprints[PROMPTS][:8]})"]
    flat |= {_READING: _READING_VERSION, WHOLE_EPOCHS: has_whole_epochs}
    return redact(flat) | loop.fingerprints | {COMMITS: loop.plan.aux.commits}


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
    shown, differing = _shown(before, now), differences(before, now)
    if fixed := [line for key, line in differing.items() if key in _FIXED]:
        raise ConfigError(
            f"{run} is of a run that cannot take this change: {'; '.join(fixed)}. Restore the "
            f"setting to continue, or set another output_dir for a new run. {_FROM_THESE_WEIGHTS}"
        )
    meant = "; ".join(line for key, line in differing.items() if key in _MEANING)
    if meant and goes_on and not now["checkpoint.allow_changes"]:
        if is_earlier(before) and "data.train" in differing:
            raise ConfigError(
                f"{run} is of a run that an earlier baton began, and {meant}. {UPGRADE_ADVICE}"
            )
        raise ConfigError(
            f"{run} is of a run that this would turn into another: {meant}. Undo that to continue "
            "the run, set checkpoint.allow_changes=true to continue it with the change, or set "
            f"another output_dir for a new run. {_FROM_THESE_WEIGHTS}"
        )
    return [line for key, line in (shown | differing).items() if key != "checkpoint.resume"]


def changes_when_finished(before: Mapping[str, Any], now: Settings, run: object) -> list[str]:
    """No step is left to apply them to, so those that shape a model are refused."""
    lines, differing = changes(before, now, run, goes_on=False), differences(before, now)
    if is_earlier(before) and not _shown(before, now).keys() & {*_DECIDE_PROMPTS}:
        differing.pop("data.train", None)  # the same rows may read differently now
    if differing:
        allow = ", with checkpoint.allow_changes=true," * any(k in _MEANING for k in differing)
        raise ConfigError(
            f"{run} holds a finished run, which was trained with other settings: "
            f"{'; '.join(differing.values())}. Set another output_dir for a new run, or raise "
            f"train.steps{allow} to extend this one."
        )
    return lines


def differences(before: Mapping[str, Any], now: Settings) -> dict[str, str]:
    """A line for each key that shapes the model and differs. Files are told by their contents."""
    shown = _shown(before, now)
    lines = {key: line for key, line in shown.items() if not _NOT_SHAPING.fullmatch(key)}
    before = {CRITIC: None, ADAPTER: None, **before}  # absent, it had none
    for key, hashed in OF_KEY.items():
        if hashed not in before:  # it was stored without, so only its name can be compared
            if key in lines and _last_names(before[key]) == _last_names(now[key]):
                del lines[key]
        elif parts := _changed(before[hashed], now[hashed]):
            named = ", ".join(filter(None, parts))
            lines.setdefault(key, f"{key} has changed{f' in {named}' * bool(named)}")
        else:
            lines.pop(key, None)
    if is_earlier(before) and (before.get("model.dtype"), now["model.dtype"]) == (
        "auto",
        "float32",
    ):
        del lines["model.dtype"]  # as which a merged adapter is now stored
    if before.get(MODEL) != now[MODEL] and "model.path" not in shown:
        lines["model.path"] = "the files at model.path have changed"
    if "critic.path" in lines:
        causes = ", ".join(shown[k] for k in ("algorithm.advantage", "critic.path") if k in shown)
        lines["critic.path"] = f"the critic is not the same ({causes or 'its files have changed'})"
        if not causes and "model.path" in lines:
            del lines["critic.path"]
    if "data.chat_template" in lines and "data.chat_template" not in shown:
        lines["data.chat_template"] = "the chat template has changed"
    if before.get(TOKENIZER, now[TOKENIZER]) != now[TOKENIZER]:
        lines["data.chat_template"] = "the tokenizer or the end-of-sequence ids have changed"
    for key in (
        "data.train",
        "data.prompt_key",
        "data.prompt_template",
        "data.answer_key",
        *("data.max_train_rows", "data.subset", "data.subset_seed", "verl.dataset_config"),
    ):
        lines.pop(key, None)  # the rows show what they do
    return lines | dict(_of_rows(before, now, shown))


def is_typed(key: str, before: Mapping[str, Any], now: Settings) -> bool:
    """Whether a key that differs was given another value, and not a file that was edited."""
    if key == "data.train":
        return any(before.get(each) != now[each] for each in _DECIDE_PROMPTS)
    hashed = OF_KEY.get(key, "")
    is_bound = hashed in before and ARGUMENTS in _changed(before[hashed], now[hashed])
    return is_bound or before.get(key) != now[key]


def _changed(before: Any, now: Any) -> list[str]:
    """The parts of a key's fingerprint that differ."""
    return changed_parts(
        *(each if isinstance(each, dict) else {SETTING: each} for each in (before, now))
    )


def _of_rows(
    before: Mapping[str, Any], now: Settings, shown: Settings
) -> Iterator[tuple[str, str]]:
    causes = [shown[key] for key in _DECIDE_PROMPTS if key in shown]
    if any(before.get(key, now[key]) != now[key] for key in (PROMPTS, ROWS)):
        if is_earlier(before):
            causes += ["its files have changed", "this baton reads more of their rows"]
        cause = (", or " if is_earlier(before) else ", ").join(causes) or "its files have changed"
        yield "data.train", f"data.train gives other prompts ({cause})"
    elif other := _changed(before.get(COLUMNS, now[COLUMNS]), now[COLUMNS]):
        yield "data.train", f"data.train has other values in the column {', '.join(other)}"


def _shown(before: Mapping[str, Any], now: Settings) -> dict[str, str]:
    """A line for each key whose value differs."""
    before = _WHERE_ABSENT | redact(before)
    return {
        key: f"{key} was {_show(before[key])} and is now {_show(value)}"
        for key, value in now.items()
        if before.get(key, value) != value
        and not key.startswith((PREFIX, COMMITS, WHOLE_EPOCHS, _READING))
    }


def _last_names(value: Any) -> list[str]:
    """Without the folders, modules and addresses, which differ where the thing is the same."""
    if isinstance(value, dict):
        return [name for key in sorted(value) for name in (key, *_last_names(value[key]))]
    if isinstance(value, list):
        return [name for each in value for name in _last_names(each)]
    text = without_addresses(str(value))
    return [] if "://" in text else [re.split(r"[/:]", text)[-1]]


def _show(value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def fingerprints(loop: Loop[Any]) -> dict[str, Any]:
    """Hashes of the models, rows and code that the settings name."""
    plan = loop.plan
    config, tokenizer, critic = plan.config, plan.source.tokenizer, plan.aux.models
    algorithm, code = config.algorithm, UserCode()
    fixed, streams = loop.train, []
    if isinstance(loop, RlLoop):
        fixed, streams = loop.sources.fixed, _of_streams(loop, code)
    prompts = [row for row in fixed if isinstance(row, Prompt)]
    rows = of_prompts(fixed, config.data.answer_key)
    kwargs, adapter = config.reward.kwargs, config.model.adapter
    models = {
        "model.path": config.model.path,
        "critic.path": critic["critic"].path if "critic" in critic else None,
        "algorithm.reference": algorithm.reference,
        "reward_model.path": config.reward_model.path,
    }
    agents = (p.columns.get(config.data.agent_key or "") for p in prompts)
    schemas = sorted({*map(_json, {id(p.tools): p.tools for p in prompts}.values())})
    by_key = {key: path and fingerprint(path) for key, path in models.items()} | {
        "model.adapter": adapter and sample_hash([Path(adapter, ADAPTER_WEIGHTS)]),
        "algorithm.teacher": _of_teachers(algorithm.teacher),
        "data.train": _digest([rows, streams]) if streams else rows,
        "data.chat_template": _digest([tokenizer.chat_template]),
        "judge.prompt": _digest([_text(config.judge.prompt)]),
        "reward.function": code.of_functions(config.reward.functions, "compute_score"),
        "reward.kwargs": code.of_value(kwargs, {*kwargs, *code.words}),
        "rollout.agent": code.of_functions(config.rollout.agent),
        "data.agent_key": code.of_functions(sorted({a for a in agents if isinstance(a, str)})),
        "tools.use": code.of_functions(config.tools.use) | {"a schema": _digest(schemas)},
        "algorithm.advantage": code.of_functions(algorithm.advantage),
        "algorithm.loss": code.of_functions(algorithm.loss),
        "verl.dataset_class": UserCode().of_functions(config.verl.dataset_class),
    }
    # A function can also take a column from **kwargs, and one of verl's takes extra_info.
    unread = {*loop.unread} - code.words - {"extra_info"}
    names = [n for n in {*chain.from_iterable(p.columns for p in prompts)} if n not in unread]
    return {OF_KEY[key]: value for key, value in by_key.items()} | {
        ROWS: _digest([p.answer, p.system, p.template_kwargs] for p in prompts),
        COLUMNS: {str(name): _of_column(prompts, name) for name in sorted(names, key=str)},
        TOKENIZER: _digest([sorted(tokenizer.get_vocab().items()), sorted(plan.source.stop_ids)]),
    }


def _of_teachers(teacher: str | dict[str, str] | None) -> str | None:
    if isinstance(teacher, dict):
        return _digest([value, fingerprint(teacher[value])] for value in sorted(teacher))
    return teacher and fingerprint(teacher)


def _of_streams(loop: RlLoop, code: UserCode) -> list[object]:
    """What has a name is told by its code, and any other stream by its first row or its class."""
    entries, found = entries_of(loop.sources.given), list[object]()
    for place, source in loop.sources.streams.items():
        given: Any = getattr(entries[place], "value", entries[place])
        if source.stream.is_function or isinstance(given, str):
            # Not the values that it refers to, which a source that reacts changes as it goes.
            name = given if isinstance(given, str) else callable_name(given)
            found.append(sorted(code.of_functions(name).items()) if name else source.digest)
        else:
            found.append(source.digest)
    data = loop.plan.config.data
    return found and [found, data.prompt_key, _text(data.prompt_template), data.answer_key]


def has_usual_answer(prompt: Prompt, answer_key: str | None) -> bool:
    """Whether it is from a column that is the answer's in any layout, or from a last turn."""
    is_usual = not prompt.read.isdisjoint(ANSWER_KEYS)
    return bool(answer_key) or is_usual or prompt.read.isdisjoint(LAYOUT_ANSWER_KEYS)


def of_prompts(prompts: Sequence[Any], answer_key: str | None) -> str:
    def row(prompt: Any) -> list[object]:
        if not isinstance(prompt, Prompt):
            return [prompt.digest]
        answer = prompt.answer if has_usual_answer(prompt, answer_key) else None
        return [prompt.index, prompt.content, answer, prompt.source]

    return _digest(map(row, prompts))


def _of_column(prompts: Sequence[Prompt], name: str) -> str:
    """Its values as a run's copy of the rows has them."""
    digest, encode = xxh3_64(), json.JSONEncoder(default=_described, skipkeys=True).encode
    for first in range(0, len(prompts), 256):
        values = encode([prompt.columns.get(name) for prompt in prompts[first : first + 256]])
        digest.update(without_addresses(values).encode())
    return digest.hexdigest()


def without_addresses(text: str) -> str:
    """An object's text may hold its place in memory."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _text(value: str | None) -> str | None:
    """Of a key that takes a text or a file with it."""
    is_file = value and os.path.isfile(value)  # noqa: PTH113 (Path's form raises on a long text)
    return Path(value).read_bytes().hex() if value and is_file else value


def _described(value: Any) -> Any:
    return value.digest if isinstance(value, ImageRef) else describe(value)


def _stand_in(value: Any) -> Any:
    if isinstance(value, ImageRef):  # by its bytes, wherever they lie
        return value.digest
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


_json = json.JSONEncoder(default=_stand_in, skipkeys=True).encode


def _digest(rows: Iterable[object]) -> str:
    digest = xxh3_64()
    for row in rows:
        digest.update(_json(row).encode())
    return digest.hexdigest()
