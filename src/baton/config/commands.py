"""Which keys each command needs, which it has no use for, and the defaults that it brings."""

from collections.abc import Mapping
from typing import Any, Literal

Command = Literal["train", "sft", "eval"]

_REWARDS = ("reward.function", "reward_model.path", "judge.url", "rollout.agent", "data.agent_key")
_SAMPLING = (
    "rollout",
    "tools",
    "data.agent_key",
    "eval",
    "sync",
    "cluster.colocate",
    "cluster.samplers",
    "train.offload",
    "train.overlap",
    "train.max_logprob_gap",
    "train.replay_routing",
)
_UNUSED: dict[Command, dict[tuple[str, ...], str]] = {
    "train": {("data.max_row_tokens",): "only baton sft reads it"},
    "sft": {
        _SAMPLING: "baton sft samples nothing",
        (
            *("reward", "reward_model", "judge"),
            *("verl.reward_manager", "verl.overlong_after", "verl.overlong_per_token"),
        ): "baton sft scores nothing",
        ("verl.drop_last",): "baton sft learns from every row",
        ("algorithm", "critic", "recipe"): "baton sft has one loss",
        ("train.updates_per_step", "train.epochs_per_step"): "a step of baton sft is one update",
        ("data.max_prompt_tokens",): "baton sft limits whole rows, by data.max_row_tokens",
    },
    "eval": {
        ("rollout.group_size",): "baton eval follows eval.samples",
        ("rollout.temperature",): "baton eval follows eval.temperature",
        ("rollout.top_p",): "baton eval follows eval.top_p",
        ("rollout.top_k",): "baton eval follows eval.top_k",
        ("data.train",): "baton eval reads data.val",
        ("tracking",): "baton eval writes its results to files alone",
        ("verl.metrics",): "baton eval has its own names alone",
        ("data.max_row_tokens",): "only baton sft reads it",
        (
            *("algorithm", "critic", "recipe", "optim", "train", "checkpoint"),
            *("model.lora_rank", "model.lora_alpha", "model.lora_targets"),
            *("data.shuffle", "rollout.max_lag", "verl.drop_last"),
            *("cluster.tensor_parallel", "cluster.sequence_parallel", "cluster.expert_parallel"),
        ): "baton eval trains nothing",
    },
}
_STILL_USED = {"eval": ("train.seed", "train.offload")}


def why_unused(command: Command, key: str) -> str | None:
    if key in _STILL_USED.get(command, ()):
        return None
    for names, reason in _UNUSED[command].items():
        if any(key == name or key.startswith(f"{name}.") for name in names):
            return reason
    return None


def missing_keys(command: Command, values: Mapping[str, Any]) -> dict[str, str]:
    """Each required key that `values` lacks, with a word on what else would do."""
    data = "data.val" if command == "eval" else "data.train"
    wanted: dict[tuple[str, ...], str] = {("model.path",): "", (data,): ""}
    if command != "sft":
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
