"""Translation rules for a run: its data, samplers, cluster, layout, agents and records."""

import math
import os
import re
from typing import Literal

from baton.compat.keys import ACTOR, ROLLOUT, Keys, VerlArgs
from baton.compat.model import sampler_name
from baton.compat.rows import rows
from baton.tracking.trackers import BUILTINS, is_installed

_TURNS, _LOOP = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent.default_agent_loop"
# What verl's back ends call each size.
_SIZE_NAMES = {
    "tensor": ("tensor_model_parallel_size", "tensor_parallel_size", "tp", "tp_size"),
    "sequence": (
        *("context_parallel_size", "cp", "cp_size"),
        *("ulysses_sequence_parallel_size", "ulysses_parallel_size"),
    ),
    "expert": ("expert_model_parallel_size", "expert_parallel_size", "ep", "ep_size"),
    "pipeline": ("pipeline_model_parallel_size", "pipeline_parallel_size", "pp", "pp_size"),
    "shard": ("fsdp_size",),
}
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"
_OF_LIBRARIES = re.compile(
    "NCCL|HCCL|GLOO|CUDA|CUBLAS|NVTE|ASCEND|(PY)?TORCH|TRITON|OMP_|TOKENIZERS|VLLM|SGL|RAY_|VERL_"
    "|TRANSFER_QUEUE|HYDRA"
)
_OWN_CODE = (
    *("reward.custom_reward_function.path", "data.custom_cls.path"),
    *(f"{_TURNS}.tool_config_path", f"{_TURNS}.function_tool_path"),
)
AXES = {f"cluster.{axis}_parallel": axis for axis in ("tensor", "sequence", "expert")}


def data(given: VerlArgs) -> Keys:
    for key in ("data.video_key", "data.audio_key"):
        if given[key] and given.is_changed(key):  # rows with the usual columns are refused later
            given.refuse(key, "baton reads text and images alone")
    column = given["data.image_key"]
    keys = {
        "data.train": given["data.train_files"],
        "data.image_key": column if given.is_changed("data.image_key") else None,
        "model.processor_kwargs": given.below("data.mm_processor_kwargs") or None,
        "data.shuffle": given.flag("data.shuffle"),
        "train.epochs": given.count("trainer.total_epochs"),
        "train.steps": given.count("trainer.total_training_steps", least=-1),
        "train.prompts_per_step": given.count("data.train_batch_size"),
        "train.seed": given.count("data.seed", least=0),
        **rows(given),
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


def validation(given: VerlArgs) -> Keys:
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


def only_validates(given: VerlArgs) -> bool:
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


def updates(given: VerlArgs) -> Keys:
    key = f"{ACTOR}.ppo_mini_batch_size"
    prompts, mini = given.count("data.train_batch_size"), given.count(key)
    # With dynamic batches verl does not check, and makes one update of what there is.
    if mini > prompts and f"{ACTOR}.use_dynamic_bsz" in given:
        mini = prompts if given.flag(f"{ACTOR}.use_dynamic_bsz") else mini
    if prompts % mini:
        given.refuse(key, f"it must divide data.train_batch_size ({prompts})")
    for key in (f"{ACTOR}.shuffle", "critic.shuffle") if mini < prompts else ():
        if given.flag(key):
            given.notes.append(
                f"{given.name(key)}=true is not followed. verl would draw each mini-batch from all "
                "responses, anew in each of ppo_epochs. baton's are whole groups in the data's "
                "order, so other responses share an update."
            )
    return {
        "train.updates_per_step": prompts // mini,
        "train.epochs_per_step": given.count(f"{ACTOR}.ppo_epochs"),
    }


def samplers(given: VerlArgs) -> Keys:
    engine, response = sampler_name(given), tokens(given, "response")
    needed = tokens(given, "prompt") + response
    of_engine = [f"{ROLLOUT}.engine_kwargs.vllm.max_model_len"] * (engine == "vllm")
    for key in (f"{ROLLOUT}.max_model_len", *of_engine):
        if (given.count(key) or needed) < needed:
            reason = f"it would cut responses short. A prompt and its response may take {needed}"
            given.refuse(key, reason)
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
    options = given.below(f"{ROLLOUT}.engine_kwargs.{engine}")
    if of_engine:
        options.pop("max_model_len", None)  # which baton sets
    return keys | {
        "rollout.tensor_parallel": _sampler_ranks(given),
        "rollout.engine_kwargs": {k: v for k, v in options.items() if v is not None} or None,
    }


def _sampler_ranks(given: VerlArgs) -> int:
    """verl's samplers may span nodes, and baton's lie on one."""
    key, node = f"{ROLLOUT}.tensor_model_parallel_size", given.count("trainer.n_gpus_per_node")
    size = int(given.count(key))
    if devices(given) % size:
        return size if key in given else 1  # the config's check refuses the first
    if (fitting := math.gcd(size, node)) != size:
        given.notes.append(
            f"Each sampler has {fitting} devices and not {size}, because baton's lie on one node. "
            "The result is the same, and --dry-run tells whether the model fits on those."
        )
    return fitting


def _sampling(given: VerlArgs, section: str, to: str) -> Keys:
    return {
        f"{to}.temperature": given.number(f"{section}.temperature"),
        f"{to}.top_p": given.number(f"{section}.top_p"),
        f"{to}.top_k": given.count(f"{section}.top_k", least=-1),
    }


def tokens(given: VerlArgs, part: Literal["prompt", "response"]) -> int:
    own, usual = given.count(f"{ROLLOUT}.{part}_length"), given.count(f"data.max_{part}_length")
    if own not in (None, usual):
        given.notes.append(f"The longest {part} is the rollout's {own} tokens, not data's {usual}.")
    return int(own or usual)


def agent(given: VerlArgs) -> Keys:
    """The agent and its tools. A row's agent_name wins over the default, in baton as in verl."""
    name = given.choice(_LOOP, {"single_turn_agent": "single_turn", "tool_agent": "tools"})
    paths = [given[f"{_TURNS}.{kind}_path"] for kind in ("tool_config", "function_tool")]
    if not any(paths):
        if name == "tools":
            given.notes.append("tool_agent has no tools, so each episode is a single turn.")
        return {}
    if given.flag(f"{_TURNS}.enable") and _LOOP not in given:
        name = "tools"
        given.notes.append(
            "Rows without an agent_name use the tools, because multi_turn.enable is set. verl now "
            "wants agent.default_agent_loop=tool_agent for that."
        )
    # The model has one more turn than the tools do. Without a limit, only its tokens end it.
    rounds = given.count(f"{_TURNS}.max_user_turns", least=0)
    limits = (given.count(f"{_TURNS}.max_assistant_turns", least=0), rounds and rounds + 1)
    return {
        "rollout.agent": name,
        "rollout.max_turns": min(filter(None, limits), default=tokens(given, "response")),
        "tools.use": [path for path in paths if path],
        "tools.format": given[f"{_TURNS}.format"],
        "tools.max_calls": given.count(f"{_TURNS}.max_parallel_calls"),
        "tools.max_result_chars": given.count(f"{_TURNS}.max_tool_response_length"),
        "tools.truncate": given[f"{_TURNS}.tool_response_truncate_side"],
    }


def cluster(given: VerlArgs) -> Keys:
    count, address = devices(given), given["ray_kwargs.ray_init.address"]
    if given.is_sft and "trainer.n_gpus_per_node" not in given:
        given.notes.append("trainer.n_gpus_per_node is 1. Set it to torchrun's process count.")
    _check_variables(given)
    address = address or ("auto" if given.count("trainer.nnodes") > 1 else None)
    runtime = "ray" if count > 1 or address else "local"
    return {"cluster.runtime": runtime, "cluster.address": address, "cluster.trainers": count}


def _check_variables(given: VerlArgs) -> None:
    """verl gives its workers these, and the user's code may read them. baton's get the shell's."""
    has_code = any(key in given for key in _OWN_CODE)
    for key in given.inside(_VARIABLES) if has_code else ():
        name = key.removeprefix(f"{_VARIABLES}.")
        if not _OF_LIBRARIES.match(name) and os.environ.get(name) != str(given[key]):
            reason = f"your code may read it, and gets the shell's variables. Export {name} instead"
            given.refuse(key, reason, shows_value=False)


def devices(given: VerlArgs) -> int:
    return int(given.count("trainer.nnodes") * given.count("trainer.n_gpus_per_node"))


def has_own_layout(given: VerlArgs) -> bool:
    return any(f"baton.{key}" in given for key in AXES)


def layout(given: VerlArgs) -> Keys:
    """The actor's sizes, as far as they fit the ranks. fitting.py holds them against the models."""
    if has_own_layout(given):
        return {}
    trainers = given.count("baton.cluster.trainers") or devices(given)
    ranks = left = given.count("baton.cluster.shard_size") or trainers
    keys: Keys = {}
    # Experts come last, since Megatron folds their ranks into the others and baton does not.
    for key, axis in AXES.items():
        wanted = _size(given, axis) or 1
        size = math.gcd(wanted, left)
        left //= size
        keys[key] = size if size > 1 else None
        if size != wanted:
            given.notes.append(
                f"{key} is {size} and not {wanted}, because baton's tensor, sequence and expert "
                f"sizes multiply, and must divide the {ranks} ranks. The result is the same."
            )
    if (stages := _size(given, "pipeline") or 1) > 1:
        given.notes.append(
            f"baton has no pipeline, so the {stages} stages' devices train side by side on their "
            "own data, with the weights sharded by FSDP2. The result is the same."
        )
    if (shards := _size(given, "shard")) and "baton.cluster.shard_size" not in given:
        fewest = min(shards, ranks)
        size = next(n for n in range(fewest, ranks + 1) if ranks % n == n % (ranks // left) == 0)
        keys["cluster.shard_size"] = size if ranks > 1 else None
        if size != fewest:
            given.notes.append(
                f"cluster.shard_size is {size} and not fsdp_size's {shards}, because it must hold "
                f"the parallel sizes and divide the {ranks} ranks. The result is the same."
            )
    return keys


def _size(given: VerlArgs, axis: str) -> int | None:
    keys = [key for key in given.inside(ACTOR) if key.rpartition(".")[2] in _SIZE_NAMES[axis]]
    least = -1 if axis == "shard" else 1
    return max(filter(None, [given.count(key, least) for key in keys]), default=None)


def checkpoints(given: VerlArgs) -> Keys:
    modes = {"auto": "auto", "disable": "disable", "resume_path": None}
    resume = given.choice("trainer.resume_mode", modes) or given["trainer.resume_from_path"]
    if not resume:
        given.refuse("trainer.resume_mode", "it needs trainer.resume_from_path")
    is_by_epoch = given["trainer.save_freq"] == "after_each_epoch" and given.is_sft
    if is_by_epoch:
        given.notes.append("Checkpoints come by the clock and at the end, not after each epoch.")
    folder = _folder(given)
    return {
        "checkpoint.every": None if is_by_epoch else given.count("trainer.save_freq", least=-1),
        "checkpoint.keep": given.count("trainer.max_actor_ckpt_to_keep", least=-1),
        "checkpoint.resume": resume,
        "checkpoint.dir": folder,
        "output_dir": folder,
    }


def _folder(given: VerlArgs) -> str:
    """An unset shell variable leaves it empty, which to verl is the working folder."""
    if (named := given["trainer.default_local_dir"]) is not None and str(named).strip():
        return str(named)
    usual = f"checkpoints/{given['trainer.project_name']}/{given['trainer.experiment_name']}"
    given.notes.append(
        f"trainer.default_local_dir is empty, so the run goes to its default, {usual}. verl would "
        "save into the working folder itself, and resume from there."
    )
    return usual


def trackers(given: VerlArgs) -> Keys:
    """The trackers. The project and the experiment name the default folder too."""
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
