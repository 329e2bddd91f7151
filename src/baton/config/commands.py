"""Which keys each command needs, which it has no use for, and the defaults that it brings."""

from collections.abc import Mapping
from typing import Any, Literal

Command = Literal["train", "sft", "dpo", "eval", "session"]

_REWARDS = (
    *("reward.function", "reward_model.path", "judge.url"),
    *("rollout.env", "rollout.agent", "data.agent_key"),
)
_SAMPLING = (
    "rollout",
    "tools",
    "data.agent_key",
    "data.curriculum",
    "eval",
    "sync",
    "cluster.colocate",
    "cluster.samplers",
    "cluster.rollout_workers",
    "train.offload",
    "train.overlap",
    "train.max_logprob_gap",
    "train.replay_routing",
    "tracking.rollouts",
)
_SCORING = (
    *("reward", "reward_model", "judge"),
    *("verl.reward_manager", "verl.overlong_after", "verl.overlong_per_token"),
    "verl.groups_of_one",
    "verl.reward_fn_key",
)


def _unused_without_sampling(name: str) -> dict[tuple[str, ...], str]:
    return {
        _SAMPLING: f"{name} samples nothing",
        _SCORING: f"{name} scores nothing",
        ("verl.drop_last", "data.weights"): f"{name} learns from every row",
        ("verl.dataset_class", "verl.dataset_config"): f"{name} reads the files as they are",
        (
            *("train.updates_per_step", "train.epochs_per_step", "train.replay_own_routing"),
        ): f"a step of {name} is one update",
        ("data.max_prompt_tokens",): f"{name} limits whole rows, by data.max_row_tokens",
    }


_UNUSED: dict[Command, dict[tuple[str, ...], str]] = {
    "train": {
        ("data.max_row_tokens",): "only baton sft and baton dpo read it",
        ("dpo",): "only baton dpo reads it",
    },
    "sft": {
        **_unused_without_sampling("baton sft"),
        ("algorithm", "critic", "recipe", "dpo"): "baton sft has one loss",
    },
    "dpo": {
        **_unused_without_sampling("baton dpo"),
        ("algorithm", "critic", "recipe"): "baton dpo follows dpo.loss and dpo.beta",
        ("data.answer_key",): "baton dpo reads the columns chosen and rejected",
    },
    "eval": {
        ("rollout.group_size",): "baton eval follows eval.samples",
        ("rollout.temperature",): "baton eval follows eval.temperature",
        ("rollout.top_p",): "baton eval follows eval.top_p",
        ("rollout.top_k",): "baton eval follows eval.top_k",
        ("data.train", "data.weights", "data.max_train_rows"): "baton eval reads data.val",
        ("tracking",): "baton eval writes its results to files alone",
        ("verl.metrics",): "baton eval has its own names alone",
        ("data.max_row_tokens",): "only baton sft and baton dpo read it",
        (
            *("algorithm", "critic", "recipe", "dpo", "optim", "train", "checkpoint"),
            *("model.lora_rank", "model.lora_alpha", "model.lora_targets"),
            *("model.lora_exclude", "model.freeze_routers"),
            *("data.shuffle", "data.curriculum", "rollout.max_lag", "verl.drop_last"),
            "verl.groups_of_one",
            *("cluster.tensor_parallel", "cluster.sequence_parallel", "cluster.expert_parallel"),
        ): "baton eval trains nothing",
    },
    "session": {
        (
            *("data.train", "data.val", "data.shuffle", "data.max_row_tokens", "eval"),
            *("data.weights", "data.curriculum", "data.max_train_rows", "data.max_val_rows"),
            *("data.subset", "data.subset_seed"),
            *("train.epochs", "train.eval_every", "train.eval_at_start", "verl"),
        ): "a Session takes its data from your loop",
        (
            *("algorithm", "critic", "recipe", "dpo", "rollout.max_lag", "train.overlap"),
            *("train.updates_per_step", "train.epochs_per_step", "train.replay_own_routing"),
        ): "a Session leaves advantages and the order of its steps to your loop",
        (
            *("train.hooks", "train.hook_timeout_s", "train.patience"),
        ): "your loop has each step's metrics, and decides when to end",
        ("output_dir", "checkpoint", "tracking"): "a Session writes only at save and export",
    },
}
_OF_LOSS = (
    "loss", "loss_kwargs", "aggregation", "clip_low", "clip_high", "dual_clip", "entropy_coef",
    "kl_coef", "kl_estimator", "reference", "importance", "importance_limit", "rejection", "bypass",
)  # fmt: skip
_STILL_USED = {
    "dpo": ("algorithm.reference",),
    "eval": ("train.seed", "train.offload"),
    "session": tuple(f"algorithm.{name}" for name in _OF_LOSS),
}


def why_unused(command: Command, key: str) -> str | None:
    """Why `command` has no use for `key`, or None if it has."""

    def is_among(names: tuple[str, ...]) -> bool:
        return any(key == name or key.startswith(f"{name}.") for name in names)

    if is_among(_STILL_USED.get(command, ())):
        return None
    return next((reason for names, reason in _UNUSED[command].items() if is_among(names)), None)


def missing_keys(command: Command, values: Mapping[str, Any]) -> dict[str, str]:
    """Each required key that `values` lacks, with a word on what else would do."""
    wanted: dict[tuple[str, ...], str] = {("model.path",): ""}
    if data := next((k for k in ("data.train", "data.val") if not why_unused(command, k)), None):
        wanted[data, "rollout.env"] = ""
    if data and not why_unused(command, "reward"):
        keys = (*_REWARDS, "algorithm.teacher") if command == "train" else _REWARDS
        wanted[keys] = f"{', '.join(keys[1:-1])} or {keys[-1]} can stand in for it."
    return {
        keys[0]: text
        for keys, text in wanted.items()
        if all(values.get(key) is None for key in keys)
    }


def command_defaults(command: Command, values: Mapping[str, Any]) -> dict[str, Any]:
    if command != "sft":
        return {}
    return {"optim.lr": 1e-4 if values.get("model.lora_rank") else 1e-5}
