"""Checks of model folders and LoRA adapters that a setting names, without transformers."""

import json
import math
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.errors import ConfigError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_HASH = "base_weights.xxh3"  # beside an adapter that baton has exported
CONFIG_CHANGES = "base_config_changes.json"  # there too: the `model.config` that it was trained on
_OF_CHECKPOINTS = ("manifest.json", "state-*", "global_step_*", "run.json", "actor", "*_rank_0.pt")
# peft's settings that change what a layer computes from its A and B, or change the base.
_NOT_PLAIN = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
_LEAVE_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # of init_lora_weights


@dataclass(frozen=True, slots=True)
class Adapter:
    """A folder with a LoRA adapter, as peft saves it."""

    folder: Path
    base: str
    revision: str | None  # of a base on the Hub
    rank: int
    alpha: float  # it is scaled by alpha / rank
    parameters: tuple[str, ...] = ()  # the ends of the names of the fused experts that it has
    config_changes: dict[str, Any] = field(default_factory=dict)  # to its base's config
    dropout: float = 0.0  # that peft would train it with


def is_local(path: str) -> bool:
    """Whether `path` can only be a folder, and no name on the Hub."""
    return Path(path).is_absolute() or path.startswith((".", "~"))


def holds_checkpoints(path: str) -> bool:
    """Whether it looks like a checkpoint, a folder of them or a run, and not like a model."""
    folder = Path(path)
    if "://" in path or (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists():
        return "://" in path
    is_best = folder.name == "best.txt" and folder.is_file()
    return is_best or any(any(folder.glob(pattern)) for pattern in _OF_CHECKPOINTS)


def check_model_folder(key: str, path: str) -> None:
    if holds_checkpoints(path):
        raise ConfigError(
            f"{key} is {path}, which is a checkpoint or a run, and no model. Name the run's model "
            "folder, or what `baton export` makes of a checkpoint. To continue a run, set "
            "checkpoint.resume."
        )
    if is_local(path) and not (Path(path) / "config.json").exists():
        raise ConfigError(
            f"{key} is {path}, but there is no config.json there. Name a folder that "
            "save_pretrained wrote, or a model on the Hub. On a cluster, every node needs it "
            "at that path."
        )


def starting_adapter(key: str, path: str, folder: str | None) -> Adapter | None:
    """That at `path`, or else `model.adapter`, which is `folder`, on the model at `path`."""
    own = read_adapter(key, path)
    if not folder:
        return own
    if own:
        raise ConfigError(
            f"model.adapter is set, but {key} is an adapter too. Name its base there."
        )
    check_model_folder(key, path)
    if not (adapter := read_adapter("model.adapter", folder, path)):
        raise ConfigError(
            f"model.adapter is {folder}, but there is no {ADAPTER_CONFIG} there. Name a folder "
            "with a LoRA adapter as peft saves it. Download one from the Hub first."
        )
    return adapter


def read_adapter(key: str, path: str, base: str | None = None) -> Adapter | None:
    """The LoRA adapter in the folder `path`, or None if it holds none. `base` replaces its own."""
    file = Path(path, ADAPTER_CONFIG)
    if not file.is_file():
        return None
    setting = f"{key} is {path}, which holds a LoRA adapter"
    if file.with_name("config.json").exists():
        raise ConfigError(
            f"{setting} ({ADAPTER_CONFIG}) and a model, into which it may or may not be merged. "
            "Move the adapter to a folder of its own, and name the one that you mean."
        )
    if not file.with_name(ADAPTER_WEIGHTS).exists():
        raise ConfigError(f"{setting}, but no {ADAPTER_WEIGHTS}. Save it again, with peft.")
    try:
        config = json.loads(file.read_bytes())
        _check_plain(config, setting)
        if base and base != config.get("base_model_name_or_path"):
            config |= {"base_model_name_or_path": base, "revision": None}
        base, rank = config["base_model_name_or_path"], operator.index(config["r"])
        alpha = float(config["lora_alpha"]) * (math.sqrt(rank) if config.get("use_rslora") else 1)
        parameters = tuple(config.get("target_parameters") or ())
        dropout = float(config.get("lora_dropout") or 0)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{setting}, but its {ADAPTER_CONFIG} cannot be read: {error!r}. Save it again."
        ) from None
    if not isinstance(base, str) or (is_local(base) and not Path(base, "config.json").exists()):
        raise ConfigError(
            f"{setting} for the model at {base}, which is not there. Put that back, or set "
            f"base_model_name_or_path in {file} to where it is now."
        )
    try:
        record = file.with_name(CONFIG_CHANGES)
        changes = dict(json.loads(record.read_bytes())) if record.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(
            f"{setting}, but its {CONFIG_CHANGES} cannot be read: {error!r}. Export it again."
        ) from None
    return Adapter(
        file.parent, base, config.get("revision"), rank, alpha, parameters, changes, dropout
    )


def _check_plain(config: dict[str, Any], setting: str) -> None:
    found = [name for name in _NOT_PLAIN if config.get(name)]
    usual = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _LEAVE_THE_BASE}
    found += [name for name, plain in usual.items() if config.get(name, plain[0]) not in plain]
    if found:
        raise ConfigError(
            f"{setting} with {found[0]}={config[found[0]]}, and baton takes only plain ones. Name "
            "a model that it is merged into, as peft's merge_and_unload gives in float32."
        )


def leave_adapter_behind(values: dict[str, Any], typed: dict[str, Any], command: str) -> None:
    """A run's config is given its trained model as `model.path`, which has the adapter in it."""
    before, adapter = values.get("model.path"), values.get("model.adapter")
    if not (before and adapter) or "model.adapter" in typed:
        return
    if typed.get("model.path", before) != before:
        if command != "eval":
            raise ConfigError(
                f"model.path is replaced, but the config's model.adapter is for {before}. Give "
                "model.adapter too: null if the new model has it merged in, or else the folder."
            )
        del values["model.adapter"]


def adapter_keys(values: dict[str, Any]) -> dict[str, Any]:
    """The keys that a starting adapter decides. `values` may not say otherwise."""
    path, folder = values.get("model.path"), values.get("model.adapter")
    if not (isinstance(path, str) and isinstance(folder, str | None)):
        return {}
    if not (adapter := starting_adapter("model.path", path, folder)):
        return {}
    place = "model.adapter" if folder else "model.path"
    own = {"model.lora_rank": adapter.rank, "model.lora_alpha": adapter.alpha}
    for key, value in own.items():
        if values.get(key) not in (None, value):
            raise ConfigError(
                f"{key} is {values[key]}, but the adapter at {place} has {value:g}. Remove it "
                "to go on training that adapter, or name the merged model to train a new one."
            )
    return own
