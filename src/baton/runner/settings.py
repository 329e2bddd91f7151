"""What a run was started with, and which changes a resumed one can take."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from baton.errors import ConfigError
from baton.records import Prompt
from baton.runner.plan import Plan
from baton.tracking.lines import plain

Settings = dict[str, Any]  # by dotted key, as JSON gives them back

# These are told by their contents, so that files may move.
_MODEL, _PROMPTS = "fingerprint.model", "fingerprint.prompts"
_FIXED = ("optim.name", "train.seed", "data.shuffle")
_DECIDE_PROMPTS = (
    "data.train",
    "data.prompt_key",
    "data.answer_key",
    "data.max_prompt_tokens",
    "data.system_prompt",
    "rollout.max_response_tokens",
)
_NOT_SHAPING = (
    "model.path",
    "data.train",
    "data.val",
    "checkpoint.",
    "cluster.",
    "sync.",
    "output",
)
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


def settings_of(plan: Plan) -> Settings:
    config = plan.config
    nested = plain(config.model_dump(exclude={"data": {"train", "val"}}))
    flat = {"output_dir": nested.pop("output_dir")}
    flat |= {f"{name}.{key}": v for name, section in nested.items() for key, v in section.items()}
    for key, source, prompts in (
        ("data.train", config.data.train, plan.train),
        ("data.val", config.data.val, plan.val),
    ):
        is_rows = isinstance(source, list) and source and isinstance(source[0], dict)
        flat[key] = f"rows from Python ({_of_prompts(prompts)[:8]})" if is_rows else source
    return flat | {_MODEL: _of_model(config.model.path), _PROMPTS: _of_prompts(plan.train)}


def changes(before: Mapping[str, Any], now: Settings, run: object) -> list[str]:
    """A line for each setting that differs. One that would make it another run is refused."""
    keys = [key for key in now if key in before and before[key] != now[key]]
    lines = {key: f"{key} was {_show(before[key])} and is now {_show(now[key])}" for key in keys}
    refused = [lines[key] for key in _FIXED if key in lines]
    if _MODEL in lines:
        refused.append(lines.get("model.path", "the files at model.path have changed"))
    if _PROMPTS in lines:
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
    lines = changes(before, now, run)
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


def _of_prompts(prompts: Sequence[Prompt]) -> str:
    def stand_in(value: Any) -> Any:  # an object's text may hold its address
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    digest, encoder = xxh3_64(), json.JSONEncoder(default=stand_in, skipkeys=True)
    for prompt in prompts:
        row = [prompt.index, prompt.content, prompt.answer, prompt.source]
        digest.update(encoder.encode(row).encode())
    return digest.hexdigest()


def _of_model(path: str) -> str:
    """A Hub model's name, or a hash of samples from a folder's config and weights."""
    folder = Path(path)
    if not folder.is_dir():
        return path
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = xxh3_64()
    for name in (folder / "config.json", *weights):
        size = name.stat().st_size
        with name.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
