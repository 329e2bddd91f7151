"""A script's arguments with its paths and sizes cut down to one machine, and all else as it was."""

import json
import math
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from baton.compat.hydra import flatten, read_command
from baton.compat.keys import ACTOR, MODEL, ROLLOUT, VerlArgs, present_name, sft_name
from baton.compat.translate import translate
from verl_scripts import models, rows

PROMPT_TOKENS, RESPONSE_TOKENS, LEAST_PROMPTS = 96, 16, 8
# The keys that hold each parallel size, for all of verl's back ends.
AXES = {
    "expert": r"\.(expert_(model_)?parallel_size|ep|ep_size)$",
    "sequence": r"\.(context_parallel_size|ulysses_\w+_size|cp|cp_size)$",
    "tensor": r"\.(tensor_(model_)?parallel_size|tp|tp_size)$",
}
_ROLES = {
    re.escape(f"{MODEL}.path"): "policy",
    r"critic\.model\.path": "critic",
    r"actor_rollout_ref\.ref\.model\.path": "reference",
    r"reward\.reward_model\.model_path": "reward",
    r"distillation\.teacher_models\.(\w+)\.model_path": r"teacher-\1",
}
_OF_THE_RESPONSE = (
    *("data.max_response_length", f"{ROLLOUT}.response_length", f"{ACTOR}.loss_scale_factor"),
    *("reward.reward_kwargs.max_resp_len", "reward.reward_kwargs.overlong_buffer_cfg.len"),
)
# All of baton's settings that cutting may change.
_PATHS_AND_SIZES = (
    *("output_dir", "checkpoint.dir", "data.train", "data.val", "reward.function", "tracking.*"),
    *("*.path", "algorithm.reference", "algorithm.teacher", "algorithm.teacher.*"),
    *("data.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_turns"),
    *("verl.overlong_*", "train.prompts_per_step", "train.steps", "critic.warmup_steps"),
    *("cluster.*", "rollout.engine", "rollout.engine_kwargs.*", "rollout.tensor_parallel"),
)


@dataclass
class Script:
    """A list of verl's arguments."""

    arguments: list[str]

    def __post_init__(self) -> None:
        self._given = VerlArgs(entries := read_command(self.arguments))
        self._keys = [key for typed, _ in entries if (key := present_name(typed)) in self._given]

    @property
    def kind(self) -> str:
        return models.kind_of(self._given[f"{MODEL}.path"])

    @property
    def has_images(self) -> bool:
        return rows.has_images(str(self._given["data.train_files"]))

    @property
    def axes(self) -> list[str]:
        """Those along which the actor is split."""
        return [axis for axis in AXES if any(self._given[key] != 1 for key in self._sizes(axis))]

    def _sizes(self, axis: str) -> list[str]:
        return [key for key in self._given.inside(ACTOR) if re.search(AXES[axis], key)]

    def whole(self, folder: Path, shared: Path) -> list[str]:
        """With its own sizes and engine, for a dry run on the cluster that it names."""
        changes = self._files(folder, shared, self._given.count("data.train_batch_size"), 2**20)
        node = self._given.count("trainer.n_gpus_per_node")
        changes |= {"baton.cluster.device_gb": 80, "baton.cluster.devices_per_node": node}
        return self._with(changes | {"trainer.logger": "console"})

    def cut(self, folder: Path, shared: Path, axis: str | None, engine: str) -> list[str]:
        """With `axis`, for two workers that split the model along it."""
        changes = self._lengths() | self._batches()
        changes |= self._files(folder, shared, 2 * changes["data.train_batch_size"], 2048)
        changes |= {key: 1 for other in AXES if other != axis for key in self._sizes(other)}
        changes |= {"trainer.nnodes": 1, "trainer.n_gpus_per_node": 2 if axis else 1}
        if not self._given.is_sft:
            changes |= {f"{ROLLOUT}.name": engine, f"{ROLLOUT}.tensor_model_parallel_size": 1}
        arguments = self._with(changes | {"trainer.logger": "console"})
        if others := _differences(self.arguments, arguments):
            raise AssertionError(f"Cutting changed more than paths and sizes: {', '.join(others)}")
        return arguments

    def _with(self, changes: dict) -> list[str]:
        keys = (present_name(each.lstrip("+").partition("=")[0]) for each in self.arguments)
        kept = [each for each, key in zip(self.arguments, keys, strict=True) if key not in changes]
        spelt = sft_name if self._given.is_sft else str
        return kept + [f"++{spelt(key)}={json.dumps(value)}" for key, value in changes.items()]

    def _files(self, folder: Path, shared: Path, count: int, context: int) -> dict:
        """Files of `count` rows, and models that take `context` tokens."""
        given, policy = self._given, self._given[f"{MODEL}.path"]
        folder.mkdir(parents=True)
        changes = {"trainer.default_local_dir": str(folder / "run")}
        for pattern, role in _ROLES.items():
            for found in filter(None, (re.fullmatch(pattern, key) for key in self._keys)):
                path = given[found[0]]
                own = "policy" if path == policy else found.expand(role)
                changes[found[0]] = models.stand_in(shared, models.kind_of(path), own, context)
        columns = given["data.messages_key" if given.is_sft else "data.prompt_key"]
        for key, size in (("data.train_files", count), ("data.val_files", 2)):
            if key not in given:
                continue
            paths = given[key]
            layout = size, columns, given["data.image_key"], given.is_sft
            changes[key] = [
                rows.write(folder / f"{key[5:]}_{n}.parquet", path, *layout)
                for n, path in enumerate(paths if isinstance(paths, list) else [paths])
            ]
        if given[f"{(function := 'reward.custom_reward_function')}.path"]:
            parts = ["score", *(given["algorithm.gdpo_reward_keys"] or [])]
            file = folder / f"reward_{folder.parent.name}_{folder.name}.py"
            file.write_text(rows.REWARD.format(name=given[f"{function}.name"], parts=parts))
            changes[f"{function}.path"] = str(file)
        return changes

    def _lengths(self) -> dict:
        given = self._given
        if given.is_sft:
            return {}
        longest = given.count(f"{ROLLOUT}.response_length") or given.count(_OF_THE_RESPONSE[0])
        present = [key for key in _OF_THE_RESPONSE if key in given]
        changes = {key: math.ceil(given.count(key) * RESPONSE_TOKENS / longest) for key in present}
        changes.setdefault("data.max_response_length", RESPONSE_TOKENS)
        prompts = ("data.max_prompt_length", f"{ROLLOUT}.prompt_length")
        return changes | {key: PROMPT_TOKENS for key in prompts if key in given}

    def _batches(self) -> dict:
        """A step keeps its number of updates, and a prompt its number of responses."""
        given, whole = self._given, self._given.count("data.train_batch_size")
        changes = {"trainer.total_training_steps": 1}
        if f"{ACTOR}.optim.lr_decay_steps" in given:
            changes[f"{ACTOR}.optim.lr_decay_steps"] = 1
        if given.is_sft:
            return changes | {"data.train_batch_size": LEAST_PROMPTS}
        updates = max(whole // given.count(f"{ACTOR}.ppo_mini_batch_size"), 1)
        mini = math.ceil(LEAST_PROMPTS / updates)
        changes |= {"data.train_batch_size": updates * mini, f"{ACTOR}.ppo_mini_batch_size": mini}
        for key in ("data.gen_batch_size", "critic.ppo_mini_batch_size"):
            if key in given:
                changes[key] = math.ceil(given.count(key) * updates * mini / whole)
        return changes | {"trainer.critic_warmup": 0}


def _differences(*commands: list[str]) -> list[str]:
    first, second = (
        {
            key: value
            for name, part in translate(each).settings.items()
            for key, value in flatten(name, part)
        }
        for each in commands
    )
    changed = (key for key in first | second if first.get(key) != second.get(key))
    return [key for key in changed if not any(fnmatch(key, may) for may in _PATHS_AND_SIZES)]
