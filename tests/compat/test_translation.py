"""verl_defaults.json has the defaults of verl 0.9.1, for FSDP and Megatron. verl_example_keys.tsv
has each key that the example scripts of verl 0.10.0.dev set, and how many of them do."""

import csv
import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from baton import BatonError
from baton.cli.commands import app
from baton.compat.hydra import flatten, nest
from baton.compat.keys import decide, present_name
from baton.compat.translate import translate
from baton.config import load_config

HERE = Path(__file__).parent
SHORT = {"A.": "actor", "R.": "rollout", "M.": "model"}
GRPO = "algorithm.adv_estimator=grpo R.n=4 "
TOOLS = "R.multi_turn.tool_config_path=tools.yaml "
CORRECT = "algorithm.rollout_correction."
OVERLONG = "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,len:128,penalty_factor:2} "
MOE = "+A.megatron.override_transformer_config.moe_"
TEACHER = "distillation={enabled:true,teacher_models:{teacher_model:{model_path:big}}} "


def spelt(command):
    for short, name in SHORT.items():
        command = command.replace(short, f"actor_rollout_ref.{name}.")
    return command


def translated(command):
    return translate(shlex.split(spelt(command)))


def settings(command):
    config = translated(command).config().model_dump()
    return config | {
        f"{name}.{k}": v
        for name, part in config.items()
        if isinstance(part, dict)
        for k, v in part.items()
    }


def test_each_key_of_verls_examples_has_a_decision():
    with (HERE / "verl_example_keys.tsv").open() as file:
        _, *rows = csv.reader(file, delimiter="\t")
    decisions = {key: (int(scripts), decide(present_name(key))) for key, scripts, _ in rows}
    assert [key for key, (_, decision) in decisions.items() if not decision] == []
    assert [k for k, (n, d) in decisions.items() if n >= 10 and d.kind == "unsupported"] == []


@pytest.mark.parametrize(
    "command",
    [
        "",
        GRPO + "A.use_kl_loss=true A.policy_loss.loss_mode=clip_cov M.lora_rank=8 R.name=vllm",
        "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive M.lora.rank=8",
        GRPO + TOOLS + "algorithm.filter_groups.enable=true A.policy_loss.loss_mode=sapo",
        f"{CORRECT}rollout_is=token A.policy_loss.loss_mode=kl_cov A.optim.clip_grad=0.5",
    ],
)
def test_verls_whole_config_says_what_the_tables_defaults_say(tmp_path, command):
    defaults = json.loads((HERE / "verl_defaults.json").read_text())
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(nest(defaults), sort_keys=False))
    command = f"{GRPO if 'clip_grad' in command else ''}{command}"
    assert settings(f"-cp {tmp_path} -cn all {command}") == settings(command)


CASES = {
    "": {
        "algorithm.advantage": "gae",
        "algorithm.dual_clip": 3,
        "algorithm.kl_coef": 0,
        "optim.weight_decay": 0.01,
        "train.epochs": 30,
        "train.prompts_per_step": 1024,
        "train.updates_per_step": 4,
        "rollout.group_size": 1,
        "rollout.top_k": None,
        "checkpoint.every": None,
        "cluster.trainers": 8,
    },
    "data.train_batch_size=96 A.ppo_mini_batch_size=32 R.n=5 A.ppo_epochs=2": {
        "train.prompts_per_step": 96,
        "train.updates_per_step": 3,
        "train.epochs_per_step": 2,
        "rollout.group_size": 5,
    },
    "data.train_batch_size=8 A.use_dynamic_bsz=true": {"train.updates_per_step": 1},
    "data.max_prompt_length=9 data.max_response_length=7 data.seed=3 data.shuffle=False": {
        "data.max_prompt_tokens": 9,
        "rollout.max_response_tokens": 7,
        "train.seed": 3,
        "data.shuffle": False,
    },
    "+data.apply_chat_template_kwargs.enable_thinking=False": {
        "data.template_kwargs": {"enable_thinking": False}
    },
    "trainer.n_gpus_per_node=1 R.name=hf": {"cluster.runtime": "local", "rollout.engine": "native"},
    "trainer.n_gpus_per_node=1 R.name=vllm": {"rollout.tensor_parallel": 1},
    "model=hf_model model.path=m": {"model.path": "m"},
    "trainer.nnodes=4 R.name=vllm R.tensor_model_parallel_size=16": {"rollout.tensor_parallel": 8},
    "trainer.nnodes=2 R.name=sglang +R.engine_kwargs={sglang:{a:1,b:null},vllm:{c:2}}": {
        "cluster.trainers": 16,
        "cluster.address": "auto",
        "rollout.tensor_parallel": 2,
        "rollout.engine_kwargs": {"a": 1},
    },
    "A.megatron.optimizer_offload=True": {"train.offload": True},
    "trainer.val_before_train=False": {"data.val": None},
    "data.train_files=mine.parquet": {"data.val": None},
    "trainer.test_freq=5 trainer.val_before_train=false "
    "R.val_kwargs={n:8,temperature:0.6,top_p:0.7}": {
        "train.eval_every": 5,
        "train.eval_at_start": False,
        "eval.samples": 8,
        "eval.temperature": 0.6,
        "eval.top_p": 0.7,
    },
    "trainer={default_local_dir:/c,save_freq:5,max_actor_ckpt_to_keep:2} "
    "trainer={resume_mode:resume_path,resume_from_path:/d}": {
        "output_dir": "/c",
        "checkpoint.dir": "/c",
        "checkpoint.every": 5,
        "checkpoint.keep": 2,
        "checkpoint.resume": "/d",
    },
    "trainer.critic_warmup=3 critic.model.path=other critic.optim.lr=2e-5": {
        "critic.warmup_steps": 2,
        "critic.path": "other",
        "critic.lr": 2e-5,
    },
    GRPO
    + "A.optim={warmup_style:cosine,min_lr_ratio:0.1,lr_warmup_steps_ratio:0.2} A.grad_clip=0.5": {
        "optim.schedule": "cosine",
        "optim.min_lr_ratio": 0.1,
        "optim.warmup_ratio": 0.2,
        "optim.max_grad_norm": 0.5,
    },
    GRPO
    + "A.optim={lr_decay_style:cosine,min_lr:5e-7,lr_warmup_steps:4,lr_warmup_steps_ratio:0.2}": {
        "optim.min_lr_ratio": 0.5,
        "optim.warmup_steps": 4,
        "optim.warmup_ratio": 0,
    },
    "model_engine=veomni": {"optim.schedule": "cosine"},
    "model.path=m optim=veomni": {"optim.schedule": "cosine", "optim.min_lr_ratio": 0},
    "model.path=m optim=automodel": {"optim.lr": 1e-5, "optim.min_lr_ratio": 0.01},
    "model.path=m optim=automodel optim.lr=1 optim.min_lr_ratio=0": {
        "optim.lr": 1,
        "optim.min_lr_ratio": 0,
    },
    "A.megatron.router_replay.mode=R3 R.enable_rollout_routing_replay=True R.name=hf": {
        "train.replay_routing": True
    },
    "A.veomni.router_replay.mode=R3 R.name=vllm": {"train.replay_routing": True},
    f"{MOE}aux_loss_coeff=0.01": {"train.router_loss_coef": 0},
    f"{MOE}aux_loss_coeff=0.01 {MOE}router_load_balancing_type=none": {"train.router_loss_coef": 0},
    "model.path=m +engine.override_transformer_config="
    "{moe_aux_loss_coeff:0.1,moe_router_load_balancing_type:aux_loss}": {
        "train.router_loss_coef": 0.1
    },
    "M.lora_rank=8 M.target_parameters=[mlp.experts.down_proj]": {
        "model.lora_targets": ["all-linear", "mlp.experts.down_proj"]
    },
    "M.lora_rank=8 M.target_modules=[] M.target_parameters=[experts.up_proj]": {
        "model.lora_targets": ["experts.up_proj"]
    },
    "R.enable_rollout_routing_replay=True R.name=vllm": {"train.replay_routing": False},
    "A.megatron.dist_checkpointing_path=/unused data.image_key=images": {"critic.path": None},
    "M.lora_rank=32 M.target_modules=[q_proj]": {
        "model.lora_alpha": 16,
        "model.lora_targets": ["q_proj"],
        "optim.lr": 1e-6,
    },
    GRPO + "A.use_kl_loss=True algorithm.norm_adv_by_std_in_grpo=False": {
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_in": "loss",
        "algorithm.kl_estimator": "k3",
        "algorithm.divide_by_std": False,
    },
    "algorithm={use_kl_in_reward:true,kl_penalty:mse+,kl_ctrl:{type:adaptive,kl_coef:0.5}}": {
        "algorithm.kl_coef": 0.5,
        "algorithm.kl_in": "reward",
        "algorithm.kl_estimator": "k2+",
        "algorithm.kl_target": 0.1,
    },
    GRPO + "A.policy_loss.loss_mode=gspo A.loss_agg_mode=token-mean": {
        "algorithm.clip_low": 0.2,
        "algorithm.aggregation": "seq-mean-token-mean",
    },
    GRPO + "A.policy_loss={loss_mode:sapo,tau_neg:2}": {
        "algorithm.loss_kwargs": {"tau_pos": 1, "tau_neg": 2}
    },
    "A.clip_ratio=0.1 A.clip_ratio_high=0.3": {
        "algorithm.clip_low": 0.1,
        "algorithm.clip_high": 0.3,
    },
    GRPO + "algorithm={adv_estimator:gdpo,gdpo_reward_keys:[a,b],gdpo_reward_weights:[1,2]}": {
        "algorithm.advantage_kwargs": {"weights": {"a": 1, "b": 2}}
    },
    GRPO + "algorithm.filter_groups={enable:true,metric:acc,max_num_gen_batches:10} "
    "data.gen_batch_size=2048": {
        "algorithm.max_refills": 19,
        "algorithm.refill_metric": "acc",
    },
    f"{CORRECT}rollout_is=token {CORRECT}rollout_is_threshold=0.5_3.0": {
        "algorithm.importance": "token",
        "algorithm.importance_limit": (0.5, 3),
    },
    f"{CORRECT}rollout_rs=[token_k1,seq_max_k3] {CORRECT}rollout_rs_threshold=[0.5_2.0,0.1]": {
        "algorithm.rejection": {"token_k1": (0.5, 2), "seq_max_k3": 0.1}
    },
    f"{CORRECT}bypass_mode=true {CORRECT}loss_type=reinforce": {
        "algorithm.bypass": "reinforce",
        "algorithm.importance": "none",
    },
    "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.k=1": {
        "reward.function": "r.py:compute_score",
        "reward.kwargs": {"k": 1},
    },
    "reward.custom_reward_function={path:pkg://my/rewards,name:f}": {
        "reward.function": "my.rewards:f"
    },
    OVERLONG + "reward_model.reward_manager=dapo +reward_model.reward_kwargs.max_resp_len=400": {
        "verl.overlong_after": 272,
        "verl.overlong_per_token": 2 / 128,
    },
    OVERLONG: {"verl.overlong_per_token": 0},
    "reward_model.enable=True reward_model.model.path=rm": {
        "reward_model.path": "rm",
        "reward.function": None,
    },
    TEACHER + "distillation.distillation_loss={loss_mode:k1,use_policy_gradient:true} "
    "distillation.distillation_loss={use_task_rewards:false} "
    "A.use_kl_loss=true A.entropy_coeff=0.1 algorithm.use_kl_in_reward=true": {
        "algorithm.kl_coef": 0,
        "algorithm.entropy_coef": 0,
        "algorithm.teacher": "big",
        "reward.weights": [0],
    },
    TEACHER: {"algorithm.teacher": "big", "algorithm.teacher_estimator": "k3"},
    TOOLS: {
        "rollout.agent": "single_turn",
        "rollout.max_turns": 512,
        "tools.use": ["tools.yaml"],
        "tools.format": "hermes",
        "tools.max_calls": 1,
        "tools.max_result_chars": 256,
    },
    TOOLS + "R.agent.default_agent_loop=tool_agent "
    "R.multi_turn={max_user_turns:2,max_assistant_turns:5}": {
        "rollout.agent": "tools",
        "rollout.max_turns": 3,
    },
    TOOLS + "R.multi_turn={enable:true,max_turns:4}": {
        "rollout.agent": "tools",
        "rollout.max_turns": 4,
    },
    "+baton.train.micro_batch_tokens=99 baton.optim.lr=1": {
        "train.micro_batch_tokens": 99,
        "optim.lr": 1,
    },
    # Of parts that the run does not have.
    GRPO + "critic.model.lora_rank=8 distillation.distillation_loss.loss_max_clamp=1": {
        "critic.path": None
    },
    "model.path=m engine=fsdp engine.tensor_model_parallel_size=2 data.max_length=99": {
        "model.path": "m",
        "optim.lr": 1e-3,
        "train.epochs": 4,
        "train.prompts_per_step": 256,
        "data.max_row_tokens": 99,
    },
}


@pytest.mark.parametrize("command", CASES)
def test_translation(command):
    found = settings(command)
    assert {key: found[key] for key in CASES[command]} == CASES[command]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("A.ppo_mini_batch_size=100", "must divide data.train_batch_size"),
        ("data.train_batch_size=8", "must divide data.train_batch_size"),
        ("data.train_batch_size=many", "should be a number"),
        ("trainer.nnodes=0", "whole number from 1"),
        ("data.shuffle=maybe", "true or false"),
        ("algorithm.adv_estimator=gpro", "Did you mean grpo"),
        ("A.optim.optimizer=SGD", "critic.optim.optimizer=AdamW: baton's critic follows"),
        ("critic.ppo_mini_batch_size=64", "critic follows"),
        ("critic.enable=false", "gae needs the critic"),
        ("critic.model.lora_rank=8", "trains all its weights"),
        (GRPO + "trainer.critic_warmup=5", "without a critic"),
        ("A.megatron.router_replay.mode=R1", "baton has disabled, R2, R3"),
        ("A.veomni.router_replay.mode=R3 R.name=trtllm", "own sampler, vLLM and SGLang"),
        ("+critic.megatron.override_transformer_config.moe_z_loss_coeff=1", "critic trains its"),
        (f"{MOE}router_load_balancing_type=sinkhorn", "baton has none, aux_loss"),
        (f"{MOE}router_load_balancing_type=seq_aux_loss", "moe_aux_loss_coeff too"),
        ("M.lora_rank=8 M.target_parameters=[mlp.gate.weight]", "the experts' weights"),
        ("A.megatron={use_dist_checkpointing:true,dist_checkpointing_path:/sft}", "starts from"),
        ("A.megatron.tensor_model_parallel_size=0", "whole number from 1"),
        ("data.video_key=clips", "text and images alone"),
        ("trainer.val_only=true trainer.val_before_train=false", "train all the same"),
        ("trainer={val_only:true,resume_mode:resume_path,resume_from_path:/d}", "baton export"),
        ("R.max_model_len=600", "cut responses short"),
        ("M.tokenizer_path=other", "model's folder"),
        ("A.loss_agg_mode=seq-mean-token-sum-norm A.loss_scale_factor=9", "divides by"),
        (f"{CORRECT}rollout_rs=token_k1", "rollout_rs_threshold"),
        ("reward_model.reward_manager=rate_limited", "baton has naive"),
        ("reward_model.enable=true custom_reward_function.path=r.py", "does not serve"),
        ("+A.megatron.override_transformer_config.rotary_percent=2", "as it is saved"),
        ("trainer.resume_mode=resume_path", "resume_from_path"),
        ("+trainer.total_epoch=1", "Did you mean trainer.total_epochs"),
        ("actor.ppo_epochs=2", "Did you mean actor_rollout_ref.actor.ppo_epochs"),
        ("A.megatron.tensor_model_paralel_size=2", "megatron.tensor_model_parallel_size"),
        ("model.path=m optim.lrr=1", r"Did you mean optim.lr\?"),
    ],
)
def test_what_cannot_be_the_same_is_refused(command, cause):
    with pytest.raises(BatonError, match=cause):
        translated(command)


@pytest.mark.parametrize("value", ["x", "[1,[2]]", "-3.5", "null", "0"])
def test_no_value_of_a_translated_key_gives_a_traceback(value):
    defaults = json.loads((HERE / "verl_defaults.json").read_text())
    keys = [key for key in defaults if getattr(decide(key), "kind", "") == "translated"]
    assert len(keys) > 100
    context = f"{TOOLS}{TEACHER}{OVERLONG}reward_model.reward_manager=dapo M.lora_rank=2"
    for key in keys:
        try:
            assert dict(flatten("", translated(f"{context} {key}={value}").settings))
        except BatonError as error:
            assert "=" in str(error)


@pytest.mark.parametrize(
    ("command", "sizes", "remark"),
    [
        ("A.megatron={tensor_model_parallel_size:2,context_parallel_size:4}", (2, 4, 1, None), ""),
        ("A.megatron={pipeline_model_parallel_size:2}", (1, 1, 1, None), "the 2 stages'"),
        (
            "A.megatron={tensor_model_parallel_size:2,expert_model_parallel_size:8}",
            (2, 1, 4, None),
            "cluster.expert_parallel is 4 and not 8",
        ),
        ("A.engine={tp:2,cp:2,ep:2}", (2, 2, 2, None), ""),
        ("A.veomni={ulysses_parallel_size:2,expert_parallel_size:4}", (1, 2, 4, None), ""),
        ("A.torchtitan.tensor_parallel_size=4 trainer.n_gpus_per_node=6", (2, 1, 1, None), "not 4"),
        ("A.ulysses_sequence_parallel_size=2 A.fsdp_config.fsdp_size=4", (1, 2, 1, 4), ""),
        ("A.fsdp_config={ulysses_sequence_parallel_size:4,fsdp_size:2}", (1, 4, 1, 4), "size's 2"),
        ("A.fsdp_config.fsdp_size=32", (1, 1, 1, 8), ""),
        ("critic.ulysses_sequence_parallel_size=2", (1, 1, 1, None), "the actor's layout"),
        ("A.engine.tp=8 baton.cluster.sequence_parallel=2", (1, 2, 1, None), "no effect"),
        ("A.engine.tp=8 baton.cluster.shard_size=2", (2, 1, 1, 2), "not 8"),
        (
            "model.path=m engine={tp_size:2,ep_size:2} trainer.n_gpus_per_node=4",
            (2, 1, 2, None),
            "",
        ),
        ("model.path=m", (1, 1, 1, None), "torchrun"),
    ],
)
def test_parallel_sizes(command, sizes, remark):
    translation = translated(command)
    cluster = translation.config().cluster
    found = cluster.tensor_parallel, cluster.sequence_parallel, cluster.expert_parallel
    assert (*found, cluster.shard_size) == sizes
    said = [line for line in translation.remarks() if "wandb" not in line and "cut" not in line]
    assert [remark in line for line in said] == [True] * bool(remark)


def verl(command):
    return CliRunner().invoke(app, ["verl", *shlex.split(spelt(command))])


def test_all_problems_are_named_together():
    keys = ["R.ignore_eos", "M.external_lib", "data.custom_cls.path", "no.such_key", "R.name"]
    result = verl(" ".join(f"{key}=true" for key in keys))
    assert result.exit_code == 2
    assert all(f"\n  {spelt(key)}" in result.stderr for key in keys)


def test_print_writes_the_config_and_lists_each_unneeded_key_once(tmp_path):
    unneeded = {
        "R.gpu_memory_utilization": 0.4,
        "critic.megatron.tensor_model_parallel_size": 4,
        "A.kl_loss_coef": 0.1,
        "R.ignore_eos": False,
    }
    command = " ".join(f"{key}={value}" for key, value in unneeded.items())
    command += " M.path=/no/model R.name=vllm trainer.project_name=p trainer.experiment_name=1e3x"
    result = verl(f"--print {command} {command}")
    assert result.exit_code == 0
    assert [result.output.count(spelt(key)) for key in unneeded] == [1] * len(unneeded)
    assert "project_name" not in result.stderr
    (tmp_path / "run.yaml").write_text(result.stdout)
    config = load_config(tmp_path / "run.yaml")
    assert config == translated(command).config()
    assert config.checkpoint.dir == str(Path("checkpoints/p/1e3x").absolute())
    assert (config.tracking.backends, config.tracking.name) == (["wandb"], "1e3x")


def test_default_logger_need_not_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = verl("--print")
    assert "wandb, is not installed" in result.stderr and "tracking" not in result.stdout


def test_two_lengths_of_warm_up_are_refused():
    with pytest.raises(BatonError, match="both set"):
        settings(GRPO + "A.optim.lr_warmup_steps=2 baton.optim.warmup_ratio=0.1")


def test_batons_own_errors_name_verls_key():
    result = verl("--print algorithm.adv_estimator=grpo algorithm.filter_groups.enable=true")
    assert result.exit_code == 2
    assert "rollout.group_size is actor_rollout_ref.rollout.n" in result.stderr


@pytest.mark.parametrize(
    ("command", "is_trained"),
    [
        ("", True),
        ("A.freeze_vision_tower=true", False),
        ("baton.model.train_tower=false", False),
        ("M.lora_rank=8", True),
        ("M.lora_rank=8 M.exclude_modules=.*visual.*", False),
        ("M.lora.rank=8", False),
        ("M.lora.rank=8 M.lora.freeze_vision_model=false", True),
    ],
)
def test_the_tower_is_trained_where_verl_would(command, is_trained):
    assert translated(GRPO + command).trains_tower == is_trained


def test_the_keys_for_images_are_translated():
    found = settings(GRPO + "data.image_key=scans +data.mm_processor_kwargs={max_pixels:4096}")
    assert found["data.image_key"] == "scans"
    assert found["model.processor_kwargs"] == {"max_pixels": 4096}
    assert translated(GRPO + "M.lora_rank=8 M.exclude_modules=.*mlp.*").trains_tower
