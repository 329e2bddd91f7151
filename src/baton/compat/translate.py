"""From the arguments of a verl command to baton's config."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from baton.compat import method, model, reward, run
from baton.compat.hydra import nest, read_command
from baton.compat.keys import ACTOR, MODEL, ROLLOUT, Keys, VerlArgs, sft_name
from baton.compat.megatron import Megatron
from baton.config import Command, Config, load_config, yaml_io
from baton.config.commands import why_unused

_OF_ANY_RUN = (
    *(model.model, run.data, run.validation, method.optimizer, model.routers),
    *(run.cluster, run.layout, run.checkpoints, run.trackers),
)
_OF_RL = (
    *(run.updates, run.samplers, model.routing, reward.reward, run.agent),
    *(method.advantage, method.loss, method.kl, method.refills, method.correction),
    method.distillation,
)
# For the keys that baton's errors tell people to change.
_VERL_NAMES = {
    "output_dir": "trainer.default_local_dir (or trainer.experiment_name)",
    "checkpoint.resume": "trainer.resume_mode",
    "checkpoint.allow_changes": "baton.checkpoint.allow_changes",
    "model.path": f"{MODEL}.path",
    "model.train_tower": f"{ACTOR}.freeze_vision_tower=false",
    "model.processor_kwargs": "data.mm_processor_kwargs",
    "data.image_folder": "baton.data.image_folder",
    "data.fetch_images": "baton.data.fetch_images",
    "critic.path": "critic.model.path",
    "data.train": "data.train_files",
    "data.val": "data.val_files",
    "data.max_train_rows": "data.train_max_samples",
    "data.max_val_rows": "data.val_max_samples",
    "verl.dataset_class": "data.custom_cls",
    "verl.dataset_config": "the section data",
    "verl.reward_fn_key": "data.reward_fn_key",
    "data.max_prompt_tokens": "data.max_prompt_length",
    "data.max_row_tokens": "data.max_length",
    "train.steps": "trainer.total_epochs or trainer.total_training_steps",
    "train.prompts_per_step": "data.train_batch_size",
    "reward.function": "reward.custom_reward_function.path",
    "reward.kwargs": "reward.custom_reward_function.reward_kwargs",
    "rollout.group_size": f"{ROLLOUT}.n",
    "rollout.max_response_tokens": "data.max_response_length",
    "rollout.engine": f"{ROLLOUT}.name (hf is baton's own sampler)",
    "rollout.tensor_parallel": f"{ROLLOUT}.tensor_model_parallel_size",
    "cluster.trainers": "trainer.nnodes x trainer.n_gpus_per_node",
    "train.replay_routing": f"{ACTOR}.megatron.router_replay.mode=R3",
    "train.router_loss_coef": f"{ACTOR}.megatron.override_transformer_config.moe_aux_loss_coeff",
    "train.replay_own_routing": f"{ACTOR}.megatron.router_replay.mode=R2",
    "train.router_z_loss_coef": f"{ACTOR}.megatron.override_transformer_config.moe_z_loss_coeff",
    "train.router_bias_rate": "Megatron's moe_router_bias_update_rate",
    "model.freeze_routers": "Megatron's moe_config.freeze_moe_router",
    "model.config": f"{MODEL}.override_config",
    "model.adapter": f"{MODEL}.lora_adapter_path",
    "model.lora_exclude": f"{MODEL}.exclude_modules",
    "model.lora_targets": f"{MODEL}.target_modules with target_parameters",
    "optim.lr": f"{ACTOR}.optim.lr",
    "optim.max_grad_norm": f"{ACTOR}.optim.clip_grad",
    "algorithm.clip_low": f"{ACTOR}.clip_ratio_low",
    "algorithm.dual_clip": f"{ACTOR}.clip_ratio_c",
    "algorithm.teacher": "distillation.teacher_models",
    "algorithm.teacher_key": "distillation.teacher_key",
    "algorithm.teacher_top_k": "distillation.distillation_loss.topk",
    "algorithm.teacher_clamp": "distillation.distillation_loss.loss_max_clamp",
    "algorithm.teacher_min_logprob": "distillation.distillation_loss.log_prob_min_clamp",
    "tracking.backends": "trainer.logger",
    "tools.format": f"{ROLLOUT}.multi_turn.format",
}


@dataclass(frozen=True, slots=True)
class Translation:
    """A verl command as baton's, with an account of the keys that it did not need."""

    command: Command
    settings: dict[str, Any]  # baton's, nested
    unneeded: dict[str, list[str]]  # verl's keys, by reason
    notes: list[str]
    has_own_layout: bool  # given in baton's keys, and so never adjusted
    resumes_from: str | None  # for val_only, where verl would look for a checkpoint
    trains_tower: bool  # if the data has images
    megatron: Megatron  # what is to be held against the model

    def config(self) -> Config:
        return load_config(self.settings, command=self.command)

    def yaml(self) -> str:
        text = f"# For `baton {self.command}`.\n{yaml_io.dump(self.settings)}"
        tower = "# If the data has images, set model.train_tower, as verl would train the tower.\n"
        return text + tower * self.trains_tower

    def remarks(self) -> Iterator[str]:
        for reason, keys in self.unneeded.items():
            yield f"not needed ({reason}): {', '.join(keys)}"
        yield from (f"note: {note}" for note in self.notes)

    def in_verls_terms(self, message: str) -> str:
        """A line to put below a message of baton's, or nothing."""
        words = {word.rstrip(".") for word in re.findall(r"[\w.]+", message)}
        pairs = [(own, name) for own, name in _VERL_NAMES.items() if own in words]
        pairs = [(own, sft_name(name) if self.command == "sft" else name) for own, name in pairs]
        names = "; ".join(f"{own} is {name}" for own, name in pairs if own != name)
        return names and f"\nIn a verl command, {names}."


def translate(arguments: Sequence[str]) -> Translation:
    """Translate a verl command. It reads no file but the configs that `arguments` name."""
    given = VerlArgs(read_command(arguments))
    keys: Keys = {}
    for rule in _OF_ANY_RUN if given.is_sft else (*_OF_ANY_RUN, *_OF_RL):
        keys |= rule(given)
    if "verl.overlong_after" in keys and keys.get("algorithm.refill_metric") == "score":
        keys["algorithm.refill_metric"] = "raw_score"  # baton's score has the penalty in it
    command: Command = "sft" if given.is_sft else "eval" if run.only_validates(given) else "train"
    resumes = command == "eval" and keys["checkpoint.resume"] == "auto"
    folder = keys["checkpoint.dir"] if resumes else None
    keys = {k: v for k, v in keys.items() if v is not None and not why_unused(command, k)}
    for name, value in given.below("baton").items():
        inner = value.items() if isinstance(value, dict) else ()
        keys |= {f"{name}.{key}": each for key, each in inner} or {name: value}
    trains_tower = (
        model.trains_tower(given) and command != "eval" and "model.train_tower" not in keys
    )
    model.check_other_models(given, keys)
    megatron = Megatron.of(given)
    unneeded, settings = given.conclude(), nest(keys)
    order = [*Config.model_fields, *settings]
    settings = {name: settings[name] for name in sorted(settings, key=order.index)}
    notes = list(dict.fromkeys(given.notes))
    has_layout = run.has_own_layout(given)
    return Translation(
        command, settings, unneeded, notes, has_layout, folder, trains_tower, megatron
    )
