"""The rules for the model, the data, the batches, the samplers and where a run lives."""

from typing import Any, Literal

from baton.compat.given import Given
from baton.compat.keys import ACTOR, MODEL, ROLLOUT
from baton.tracking.trackers import BUILTINS, is_installed

Keys = dict[str, Any]  # baton's, dotted. None leaves one at its default.

_DTYPES = {"bfloat16": None, "bf16": None, "float32": "float32", "fp32": "float32"}
_ENGINES = {"hf": "native", "vllm": "vllm", "sglang": "sglang", "trtllm": "trtllm", None: "native"}
_ENGINES |= {"sglang_async": "sglang"}


def model(given: Given) -> Keys:
    path = given[f"{MODEL}.path"]
    own_files(given, MODEL, path)
    own_weights(given, ACTOR)
    owners = (MODEL, "data", "critic.model", "reward.reward_model.model")
    is_trusted = [given.flag(f"{owner}.trust_remote_code") for owner in owners]
    keys = {
        "model.path": path,
        "model.dtype": given.choice(f"{ACTOR}.fsdp_config.dtype", _DTYPES),
        "model.trust_remote_code": any(is_trusted) or None,
        "data.chat_template": given[f"{MODEL}.custom_chat_template"],
        "data.template_kwargs": given.below("data.apply_chat_template_kwargs") or None,
    }
    for prefix in (f"{MODEL}.lora_", f"{MODEL}.lora."):  # FSDP's and Megatron's
        if rank := given.count(f"{prefix}rank", least=0):
            targets = given[f"{MODEL}.target_modules"]
            if targets not in ("all-linear", None) and not isinstance(targets, list):
                given.refuse(f"{MODEL}.target_modules", "give all-linear or a list of names")
            return keys | {
                "model.lora_rank": rank,
                "model.lora_alpha": given.number(f"{prefix}alpha"),
                "model.lora_targets": targets if isinstance(targets, list) else None,
            }
    given.turn_off(f"{MODEL}.lora.", f"{MODEL}.exclude_modules", f"{MODEL}.target_parameters")
    return keys


def own_files(given: Given, section: str, *paths: Any) -> None:
    for key in (f"{section}.tokenizer_path", f"{section}.hf_config_path"):
        if given[key] not in (None, *paths):
            given.refuse(key, "baton reads it from the model's folder, so save it there")


def own_weights(given: Given, role: str) -> None:
    """Megatron's checkpoint is often a mere conversion of the model, but nothing here can tell."""
    for section in (f"{role}.megatron", f"{role}.mindspeed"):
        key = f"{section}.dist_checkpointing_path"
        if given.flag(f"{section}.use_dist_checkpointing") and given[key]:
            reason = "baton starts from the weights at the model's path. If they are the same"
            given.refuse(key, f"{reason}, remove this")


def data(given: Given) -> Keys:
    for key in ("data.image_key", "data.video_key", "data.audio_key"):
        if given[key] and given.is_changed(key):  # rows with the usual columns are refused later
            given.refuse(key, "baton reads text alone")
    keys = {
        "data.train": given["data.train_files"],
        "data.shuffle": given.flag("data.shuffle"),
        "train.epochs": given.count("trainer.total_epochs"),
        "train.steps": given.count("trainer.total_training_steps", least=-1),
        "train.prompts_per_step": given.count("data.train_batch_size"),
        "train.seed": given.count("data.seed", least=0),
    }
    if given.is_sft:
        keys["data.prompt_key"] = given["data.messages_key"]
        limit = given.count("data.max_length")
        given.notes.append(f"Rows of over {limit} tokens are dropped and counted, not cut.")
        return keys | {"data.max_row_tokens": limit}
    keys |= {"data.prompt_key": given["data.prompt_key"], "verl.drop_last": True}
    limit = keys["data.max_prompt_tokens"] = tokens(given, "prompt")
    if not given.flag("data.filter_overlong_prompts"):
        given.notes.append(f"Prompts of over {limit} tokens are dropped and counted, not cut.")
    return keys


def validation(given: Given) -> Keys:
    is_by_epoch = given["trainer.test_freq"] == "after_each_epoch" and given.is_sft
    every = None if is_by_epoch else given.count("trainer.test_freq", least=-1)
    at_start = not given.is_sft and given.flag("trainer.val_before_train")
    if is_by_epoch:
        given.notes.append("Validation comes at the end, and not after each epoch.")
    # verl's default is the other half of its default training set.
    has_files = "data.val_files" in given or "data.train_files" not in given
    if not (has_files and (every or at_start or given.is_sft) and given["data.val_files"]):
        return {}
    keys = {
        "data.val": given["data.val_files"],
        "train.eval_every": every,
        "train.eval_at_start": at_start,
    }
    if given.is_sft:
        return keys
    section = f"{ROLLOUT}.val_kwargs"
    samples, cuts = given.count(f"{section}.n"), _sampling(given, section, "eval")
    if cuts["eval.temperature"] and cuts["eval.top_k"] != 1:
        return keys | {"eval.samples": samples} | cuts
    if samples > 1:
        given.notes.append(f"Validation is greedy, so one response stands for all {samples}.")
    return keys


def only_validates(given: Given) -> bool:
    if given.is_sft or not given.flag(key := "trainer.val_only"):
        return False
    if not given.flag("trainer.val_before_train"):
        given.refuse(key, "verl would train all the same. Set trainer.val_before_train=true")
    if given["trainer.resume_mode"] == "resume_path":
        reason = "trainer.val_only measures a model. Name what baton export makes of the checkpoint"
        given.refuse("trainer.resume_mode", reason)
    given.notes.append(
        "trainer.val_only makes this a run of baton eval, with its metric names and no tracker."
    )
    return True


def updates(given: Given) -> Keys:
    key = f"{ACTOR}.ppo_mini_batch_size"
    prompts, mini = given.count("data.train_batch_size"), given.count(key)
    # With dynamic batches verl does not check, and makes one update of what there is.
    if mini > prompts and f"{ACTOR}.use_dynamic_bsz" in given:
        mini = prompts if given.flag(f"{ACTOR}.use_dynamic_bsz") else mini
    if prompts % mini:
        given.refuse(key, f"it must divide data.train_batch_size ({prompts})")
    return {
        "train.updates_per_step": prompts // mini,
        "train.epochs_per_step": given.count(f"{ACTOR}.ppo_epochs"),
    }


def samplers(given: Given) -> Keys:
    engine, response = sampler_name(given), tokens(given, "response")
    needed = tokens(given, "prompt") + response
    if (given.count(f"{ROLLOUT}.max_model_len") or needed) < needed:
        reason = f"it would cut responses short. A prompt and its response may take {needed}"
        given.refuse(f"{ROLLOUT}.max_model_len", reason)
    offloads = [given.flag(f"{ACTOR}.fsdp_config.{of}_offload") for of in ("param", "optimizer")]
    keys = {
        "rollout.group_size": given.count(f"{ROLLOUT}.n"),
        "rollout.max_response_tokens": response,
        **_sampling(given, ROLLOUT, "rollout"),
        "rollout.engine": engine,
        "train.offload": any(offloads) or None,
    }
    if engine == "native":
        return keys
    key = f"{ROLLOUT}.tensor_model_parallel_size"
    size = given.count(key)
    options = given.below(f"{ROLLOUT}.engine_kwargs.{engine}")
    return keys | {
        "rollout.tensor_parallel": size if key in given or devices(given) % size == 0 else 1,
        "rollout.engine_kwargs": {k: v for k, v in options.items() if v is not None} or None,
    }


def sampler_name(given: Given) -> str:
    return given.choice(f"{ROLLOUT}.name", _ENGINES)


def tokens(given: Given, part: Literal["prompt", "response"]) -> int:
    own, usual = given.count(f"{ROLLOUT}.{part}_length"), given.count(f"data.max_{part}_length")
    if own not in (None, usual):
        given.notes.append(f"The longest {part} is the rollout's {own} tokens, not data's {usual}.")
    return int(own or usual)


def cluster(given: Given) -> Keys:
    count, address = devices(given), given["ray_kwargs.ray_init.address"]
    if given.is_sft and "trainer.n_gpus_per_node" not in given:
        given.notes.append("trainer.n_gpus_per_node is 1. Set it to torchrun's process count.")
    address = address or ("auto" if given.count("trainer.nnodes") > 1 else None)
    runtime = "ray" if count > 1 or address else "local"
    return {"cluster.runtime": runtime, "cluster.address": address, "cluster.trainers": count}


def checkpoints(given: Given) -> Keys:
    modes = {"auto": "auto", "disable": "disable", "resume_path": None}
    resume = given.choice("trainer.resume_mode", modes) or given["trainer.resume_from_path"]
    if not resume:
        given.refuse("trainer.resume_mode", "it needs trainer.resume_from_path")
    is_by_epoch = given["trainer.save_freq"] == "after_each_epoch" and given.is_sft
    if is_by_epoch:
        given.notes.append("Checkpoints come by the clock and at the end, not after each epoch.")
    folder = str(given["trainer.default_local_dir"] or "")
    return {
        "checkpoint.every": None if is_by_epoch else given.count("trainer.save_freq", least=-1),
        "checkpoint.keep": given.count("trainer.max_actor_ckpt_to_keep", least=-1),
        "checkpoint.resume": resume,
        "checkpoint.dir": folder,
        "output_dir": folder,
    }


def trackers(given: Given) -> Keys:
    """The project and the experiment name the default folder too."""
    key = "trainer.logger"
    loggers = given[key] or []
    names = [str(name) for name in (loggers if isinstance(loggers, list) else [loggers])]
    names = ["wandb" if name == "tracking" else name for name in names]  # its older name
    if key not in given and names and not is_installed("wandb"):
        given.notes.append("verl's default logger, wandb, is not installed, and gets nothing.")
        names = []
    if others := [name for name in names if name not in ("console", *BUILTINS)]:
        given.notes.append(
            f"Nothing is sent to {' or '.join(others)}. The metrics are in metrics.jsonl of the "
            "run folder, and baton.tracking.backends takes a function of your own."
        )
    if not (backends := [name for name in names if name in BUILTINS]):
        return {"verl.metrics": True}
    project, name = given["trainer.project_name"], given["trainer.experiment_name"]
    return {
        "verl.metrics": True,
        "tracking.backends": backends,
        "tracking.project": None if project is None else str(project),
        "tracking.name": None if name is None else str(name),
        "tracking.samples": given.count("trainer.log_val_generations", least=0) or 0,
    }


def devices(given: Given) -> int:
    return int(given.count("trainer.nnodes") * given.count("trainer.n_gpus_per_node"))


def _sampling(given: Given, section: str, to: str) -> Keys:
    return {
        f"{to}.temperature": given.number(f"{section}.temperature"),
        f"{to}.top_p": given.number(f"{section}.top_p"),
        f"{to}.top_k": given.count(f"{section}.top_k", least=-1),
    }
