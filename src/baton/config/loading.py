"""Config loading: from a file or mapping, a recipe and `key=value` overrides to a Config."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from baton.config import yaml_io
from baton.config.checks import check
from baton.config.commands import Command, command_defaults, missing_keys, why_unused
from baton.config.data_values import data_value, is_code
from baton.config.models import adapter_keys, leave_adapter_behind
from baton.config.schema import Config
from baton.config.sections.algorithm import Rejection, brought_defaults
from baton.config.sections.values import Text
from baton.errors import ConfigError, suggestion
from baton.support.callables import split_name

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

SECTIONS = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
}
_FIELDS = {
    f"{name}.{key}": field
    for name, cls in SECTIONS.items()
    for key, field in cls.model_fields.items()
}
_FIELDS |= {key: Config.model_fields[key] for key in ("recipe", "output_dir")}
KEYS = list(_FIELDS)

_DATA_KEYS = ("data.train", "data.val")
_RECIPE_FOLDER = Path(__file__).with_name("recipes")
RECIPES = sorted(path.stem for path in _RECIPE_FOLDER.glob("*.yaml"))

# These hold keys of the user's choosing.
_OPEN_KEYS = [key for key, field in _FIELDS.items() if get_origin(field.annotation) is dict]
# An override of these stays as typed, even if it looks like a number or a list.
_TEXT_KEYS = [
    key for key, field in _FIELDS.items() if field.annotation in (Text | None, str | None)
]
_TEXT_KEYS += ["model.path"]
_PATH_KEYS = (
    *("model.path", "critic.path", "reward_model.path", "algorithm.reference", "algorithm.teacher"),
    *("data.train", "data.val", "data.chat_template", "data.prompt_template", "judge.prompt"),
    *("data.image_folder", "model.adapter"),
)
_CALLABLE_KEYS = (
    "reward.function",
    "algorithm.advantage",
    "algorithm.loss",
    "rollout.engine",
    "rollout.agent",
    "tools.use",
    "tools.format",
    "sync.backend",
    "tracking.backends",
    "train.hooks",
    "verl.dataset_class",
)
_OTHER_NAMES = {  # what TRL and verl call it, where the spelling would lead elsewhere
    "optim.lr": ["learning_rate"],
    "model.path": ["model.name", "model_name_or_path"],
    "train.prompts_per_step": ["batch_size", "train_batch_size"],
    "train.epochs": ["num_train_epochs", "total_epochs"],
    "train.eval_at_start": ["val_before_train"],
    "rollout.group_size": ["num_generations", "n"],
    "algorithm.kl_coef": ["beta"],
    "algorithm.advantage": ["adv_estimator"],
    "algorithm.loss": ["loss_type"],
    "train.epochs_per_step": ["ppo_epochs", "num_iterations"],
    "algorithm.divide_by_std": ["norm_adv_by_std_in_grpo"],
    "algorithm.max_refills": ["filter_groups", "dynamic_sampling"],
    "rollout.max_response_tokens": ["max_new_tokens", "max_completion_length"],
    "checkpoint.every": ["save_freq", "save_steps"],
    "checkpoint.keep": ["save_total_limit"],
    "checkpoint.resume": ["resume_from_checkpoint"],
    "eval.samples": ["eval.n", "eval.k", "eval.group_size"],
    "data.max_row_tokens": ["max_length", "max_seq_length"],
    "data.max_train_rows": ["train_max_samples", "max_train_samples"],
    "data.max_val_rows": ["val_max_samples", "max_eval_samples"],
    "data.prompt_key": ["messages_key"],
    "data.answer_key": ["response_key"],
    "train.recompute": ["gradient_checkpointing"],
    "tracking.backends": ["report_to", "logger"],
    "tracking.project": ["project_name"],
    "tracking.name": ["experiment_name", "run_name"],
}
_HINTS = {
    "model.path": "Name a model folder or a Hub model, such as Qwen/Qwen3-0.6B.",
    "data.train": "Name one file or a list of files: Parquet, JSON Lines, JSON or CSV.",
    "data.val": "Name one file or a list of files: Parquet, JSON Lines, JSON or CSV.",
    "data.weights": "List a number for each entry of data.train, as in [3, 1].",
    "reward.function": "Name gsm8k, math, choice, exact, code or your file.py:name, or list them.",
    "checkpoint.resume": "Give auto, disable or the path of a checkpoint.",
    "checkpoint.every": "Without it, a run saves by the clock and at its end.",
    "checkpoint.keep": "null keeps all.",
    "algorithm.importance_limit": "Give a cap such as 2, or a range such as [0.5, 2].",
    "algorithm.rejection": f"Map any of {', '.join(get_args(Rejection))} to a limit above 0.",
    "sync.engine_kwargs": "Give options by back end, as in {nccl: {rebuild_group: true}}.",
    "algorithm.teacher": "Name a model, or map values of a column to models: {math: a, code: b}.",
    "algorithm.kl_estimator": "verl's kl, mse and low_var_kl are k1, k2 and k3.",
    "model.lora_rank": "null turns LoRA off.",
    "model.lora_targets": "List the names of linear layers, as in [q_proj,v_proj].",
    "tracking.backends": "List any of tensorboard, wandb, mlflow and your own file.py:name.",
    "rollout.stop": """Give a string, or a list of quoted ones, as in '["</answer>", "Q:"]'.""",
    "rollout.top_k": "null turns it off.",
    "eval.top_k": "null turns it off.",
    "optim.max_grad_norm": "null turns clipping off.",
}


def load_config(
    source: ConfigSource | None, overrides: Sequence[str] = (), command: Command = "train"
) -> Config:
    """Read and check a config. Overrides win over `source`, and both over a recipe.

    Paths that exist come back absolute. Keys that `command` has no use for keep their defaults.
    """
    folders = [Path.cwd()]
    if source in RECIPES and not Path(str(source)).is_file():
        source = {"recipe": source}
    if isinstance(source, str | os.PathLike):
        folders.append(Path(_expand(source)).absolute().parent)
        source = _read(Path(_expand(source)))
    if source is not None and not isinstance(source, Mapping):
        raise ConfigError(
            f"A config is a mapping of sections, not {type(source).__name__}. Write it as "
            "`model: {path: ...}`, and name data files with data.train."
        )
    values: dict[str, Any] = {}
    for key, value in _flatten(source or {}):
        if key in values:
            raise ConfigError(f"The key {key} is given twice. Keep one.")
        values[key] = data_value(key, value) if key in _DATA_KEYS else value
    typed = list(_flatten(dict(map(_split_override, overrides))))
    # A training config is meant to be given to a command that reads no training data, so only what
    # is added to it is remarked on.
    is_for_training = why_unused(command, "data.train") and values.get("data.train") is not None
    leave_adapter_behind(values, dict(typed), command)
    for key, value in typed:
        if key in _OPEN_KEYS:  # a whole mapping replaces what was there
            values = {k: v for k, v in values.items() if not k.startswith(f"{key}.")}
        values[key] = value
    unused = _unused(dict(typed) if is_for_training else values, command)
    values = {key: value for key, value in values.items() if not why_unused(command, key)}
    _anchor_paths(values, folders)
    values |= adapter_keys(values)
    if values.get("recipe") is not None:
        values = dict(_flatten(read_recipe(values["recipe"]))) | brought_defaults(values) | values
    values = brought_defaults(values) | command_defaults(command, values) | values
    config = _validate(values, command).model_copy(update={"command": command, "unused": unused})
    check(config)
    return config


def read_recipe(name: object) -> dict[str, Any]:
    """The settings of a known algorithm, from the file that ships with baton."""
    if name not in RECIPES:
        nearest = suggestion(str(name).lower().replace("++", "_plus_plus"), RECIPES)
        raise ConfigError(
            f"recipe is {name}, which is none of baton's.{nearest} Choose from "
            f"{', '.join(RECIPES)}."
        )
    return yaml_io.parse((_RECIPE_FOLDER / f"{name}.yaml").read_bytes(), f"The recipe {name}")


def _unused(values: Mapping[str, Any], command: Command) -> tuple[str, ...]:
    changed = []
    for path, value in values.items():
        key = ".".join(path.split(".")[:2])
        is_default = _FIELDS[key].default == (tuple(value) if isinstance(value, list) else value)
        if why_unused(command, path) and not is_default:
            changed.append(key)
    return tuple(dict.fromkeys(changed))


def _read(path: Path) -> Any:
    try:
        return yaml_io.parse(path.read_bytes(), str(path))
    except OSError as error:
        if isinstance(error, IsADirectoryError) and (inside := path / "config.yaml").is_file():
            raise ConfigError(f"{path} is a folder. Name its config file, {inside}.") from None
        raise ConfigError(
            f"Cannot read the config file {path}: {error.strerror}. Name a YAML file or a recipe "
            f"({', '.join(RECIPES)}), or give settings as key=value."
        ) from None


def _split_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise ConfigError(
            f"The argument {argument!r} is not key=value. Only the first may be a config file."
        )
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_text = key in _TEXT_KEYS or (key == "algorithm.teacher" and text[:1] != "{")
    if is_text and text != "null":
        return key, text[1:-1] if is_quoted else text
    if key == "rollout.stop" and re.fullmatch(r"\[/?\w+\]", text):
        raise ConfigError(
            f"rollout.stop={text} could be that tag, or a list of the word in it. Write "
            f"""'rollout.stop=["{text}"]' or 'rollout.stop={text[1:-1]}'."""
        )
    # Only lists, mappings and quotes are YAML syntax here: "a: b" and "a #b" stay as typed.
    if not (is_quoted or text[:1] in ("[", "{") or text.replace("_", "").isalnum()):
        try:
            float(text)
        except ValueError:
            return key, text
    return key, yaml_io.parse(text, f"The value of {key}")


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys with their values. An unknown key is an error."""
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if key in KEYS or key.startswith(tuple(f"{open_key}." for open_key in _OPEN_KEYS)):
            yield key, value
        elif isinstance(value, Mapping) and (value or key in SECTIONS) and key.count(".") < 8:
            yield from _flatten(value, f"{key}.")
        elif key not in SECTIONS:
            raise ConfigError(f"Unknown key {key}. Did you mean {_nearest(key)}?{_siblings(key)}")
        elif value is not None:
            first = next(iter(SECTIONS[key].model_fields))
            raise ConfigError(f"{key} is a section, not a value. Set a key such as {key}.{first}.")


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2]
    if meant := [k for word in (key, name) for k, others in _OTHER_NAMES.items() if word in others]:
        return meant[0]
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == name]
    if "." not in key:  # a bare temperature is more likely the rollouts'
        elsewhere = [known for known in elsewhere if not known.startswith("eval.")] or elsewhere
    return get_close_matches(key, elsewhere or KEYS, n=1, cutoff=0)[0]


def _siblings(key: str) -> str:
    section = key.partition(".")[0]
    if section not in SECTIONS:
        return f" The sections are {', '.join(SECTIONS)}."
    return f" The keys of {section} are {', '.join(SECTIONS[section].model_fields)}."


def _anchor_paths(values: dict[str, Any], folders: list[Path]) -> None:
    """A relative path starts at the working directory, or else beside the config file."""

    def anchor(value: Any, is_callable: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(item, is_callable) for item in value]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str) or not value:
            return value
        is_callable = is_callable or is_code(value)
        path, name = split_name(value) if is_callable else (value, None)
        if is_callable and not path.endswith((".py", ".yaml", ".yml", ".json")):
            return value
        path = _expand(path)
        for folder in folders:
            full = os.path.normpath(folder / path)
            if os.path.lexists(full) or glob.glob(path, root_dir=folder):  # noqa: PTH207
                return f"{full}:{name}" if name else full
        return value

    for key in (*_PATH_KEYS, *_CALLABLE_KEYS):
        if key in values:
            values[key] = anchor(values[key], is_callable=key in _CALLABLE_KEYS)
    if isinstance(teachers := values.get("algorithm.teacher"), Mapping):
        values["algorithm.teacher"] = {value: anchor(path) for value, path in teachers.items()}
    kind, colon, name = str(values.get("rollout.env")).partition(":")
    if colon:
        values["rollout.env"] = f"{kind}:{anchor(name, is_callable=True)}"
    if "://" in str(values.get("output_dir")):
        raise ConfigError(
            f"output_dir is {values['output_dir']}, but the run folder must be on a file system. "
            "Name a folder, and send the checkpoints to that URL with checkpoint.dir."
        )
    for key in ("output_dir", "checkpoint.dir", "checkpoint.resume"):
        value = values.get(key)
        is_word = key == "checkpoint.resume" and value in ("auto", "disable", True, False)
        if value not in (None, "") and not is_word and "://" not in str(value):
            values[key] = str(Path(_expand(value)).absolute())


def _expand(path: object) -> str:
    return os.path.expanduser(str(path))  # noqa: PTH111 (Path's form raises on "~nobody")


def _validate(values: dict[str, Any], command: Command) -> Config:
    nested: dict[str, Any] = {name: {} for name in SECTIONS}
    for key, value in values.items():
        *parents, name = key.split(".")
        holder = nested
        for parent in parents:
            inner = holder.get(parent)
            holder[parent] = dict(inner) if isinstance(inner, Mapping) else {}  # never the user's
            holder = holder[parent]
        holder[name] = value
    problems = {
        key: f"{key} is required. {_HINTS[key]} {otherwise}".strip()
        for key, otherwise in missing_keys(command, values).items()
    }
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"][:2]))
            if key in _OPEN_KEYS:
                text = f"{key} cannot be {nested[key.split('.')[0]][key.split('.')[1]]!r:.80}."
            elif key not in values:
                text = f"{key} is required."
            elif key in (*_DATA_KEYS, *_CALLABLE_KEYS):
                text = f"{key} cannot be {values[key]!r:.80}."
            else:
                cause = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
                text = f"{key} is {values[key]!r:.80}, but {cause[:1].lower()}{cause[1:]}."
            problems.setdefault(key, f"{text} {_HINTS.get(key, '')}".strip())
    if problems:
        raise ConfigError("\n".join(problems.values()))
    return config
