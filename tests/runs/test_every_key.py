"""No key is accepted and then ignored."""

import json
import sys
import time
import zlib

import injection
import pytest
import tiny

from baton import BatonError


def reward(response, answer, power=1):
    return (zlib.crc32(f"{response}{answer}".encode()) / 2**32) ** power


def failing(response):
    return None if zlib.crc32(response.encode()) % 4 == 0 else len(response)


async def twice(chat):
    await chat.generate(2)
    await chat.generate(2)


ROWS = [{"prompt": f"Say {n}.", "answer": n, "other": f"x{n}"} for n in range(6)]
BASE = {"data.train": ROWS, "reward.function": reward, "train.steps": 3}
OFF_POLICY = {"train.updates_per_step": 2, "optim.lr": 0.05}
LAGGED = {"rollout.max_lag": 1}
GAE, KL, LORA = {"algorithm.advantage": "gae"}, {"algorithm.kl_coef": 0.1}, {"model.lora_rank": 2}
VAL, SAMPLED = {"data.val": ROWS}, {"data.val": ROWS, "eval.samples": 2}
TEMPLATE = "{{ messages[-1].content }}{{ end }}"

# A key, its changed value, and the settings under which the change matters.
CHANGES = [
    ("model.dtype", "bfloat16", {}),
    ("data.train", ROWS[:4], {}),
    ("data.val", ROWS, {}),
    ("data.weights", [1, 0], {"data.train": [ROWS[:3], ROWS[3:]]}),
    ("data.curriculum", True, {}),
    ("data.max_train_rows", 4, {}),
    ("data.max_val_rows", 1, VAL),
    ("data.subset", "random", {"data.max_train_rows": 3}),
    ("data.subset_seed", 1, {"data.max_train_rows": 3, "data.subset": "random"}),
    ("data.prompt_key", "other", {}),
    ("data.answer_key", "other", {}),
    ("data.system_prompt", "Be brief.", {}),
    ("data.max_prompt_tokens", 3, {}),
    ("data.shuffle", False, {}),
    ("data.raw_text", True, {}),
    ("data.chat_template", TEMPLATE, {}),
    ("data.template_kwargs", {"end": "!"}, {"data.chat_template": TEMPLATE}),
    ("reward.function", "exact", {}),
    ("reward.weights", [2], {}),
    ("reward.kwargs", {"power": 2}, {}),
    (
        "reward.timeout_s",
        0.01,
        {"reward.function": lambda: time.sleep(0.05) or 1, "reward.workers": 2, "train.steps": 1},
    ),
    ("reward.workers", 1, {"reward.function": lambda: "torch" in sys.modules}),
    ("reward.max_failure_rate", 0, {"reward.function": failing, "reward.max_failure_rate": 0.9}),
    ("rollout.group_size", 3, {}),
    ("rollout.stop", list("abcdefghij"), {}),
    ("rollout.max_response_tokens", 5, {}),
    ("rollout.temperature", 0.5, {}),
    ("rollout.top_p", 0.5, {}),
    ("rollout.top_k", 5, {}),
    ("rollout.cache_mb", 0.001, {}),
    ("model.lora_rank", 2, {}),
    ("model.lora_alpha", 1, LORA),
    ("model.lora_targets", ["q_proj"], LORA),
    ("model.lora_exclude", ["q_proj"], LORA),
    ("model.config", {"rope_theta": 50.0}, {}),
    ("recipe", "dr_grpo", {}),
    ("algorithm.advantage", "rloo", {}),
    ("algorithm.advantage_kwargs", {"weights": {"score": -1}}, {"algorithm.advantage": "gdpo"}),
    ("algorithm.divide_by_std", False, {}),
    ("algorithm.gamma", 0.5, GAE),
    ("algorithm.lam", 0.5, GAE),
    ("algorithm.loss", "cispo", OFF_POLICY),
    ("algorithm.loss_kwargs", {"beta": 1}, OFF_POLICY | {"algorithm.loss": "dro"}),
    ("algorithm.entropy_coef", 0.1, {}),
    ("algorithm.kl_coef", 0.2, KL),
    ("algorithm.kl_in", "reward", KL),
    ("algorithm.kl_estimator", "k2", KL),
    ("algorithm.kl_target", 0.1, KL),
    ("algorithm.kl_horizon", 10, KL | {"algorithm.kl_target": 0.1}),
    ("algorithm.kl_loss_coef", 1, KL | {"algorithm.kl_in": "reward"}),
    (
        "algorithm.kl_loss_estimator",
        "abs",
        KL | {"algorithm.kl_in": "reward", "algorithm.kl_loss_coef": 1},
    ),
    ("algorithm.max_refills", 1, {"reward.function": lambda: 1}),
    ("algorithm.refill_metric", "none", {"algorithm.max_refills": 1}),
    ("algorithm.overlong_share", 0.5, {}),
    ("algorithm.overlong_penalty", 3, {"algorithm.overlong_share": 0.5, **GAE}),
    ("critic.lr", 1e-2, GAE),
    ("critic.warmup_steps", 1, GAE),
    ("critic.optim", {"warmup_ratio": 0.9}, GAE),
    ("critic.clip", 1e-3, GAE | OFF_POLICY | {"critic.lr": 1e-2}),
    ("train.epochs_per_step", 2, {}),
    ("algorithm.aggregation", "token-sum", {}),
    ("algorithm.term_aggregation", "token-sum", KL),
    ("algorithm.clip_low", 0.9, OFF_POLICY),
    ("algorithm.clip_high", 5, OFF_POLICY),
    ("algorithm.dual_clip", 1.01, OFF_POLICY),
    ("rollout.max_lag", 1, {}),
    ("algorithm.importance", "sequence", LAGGED),
    ("algorithm.importance_limit", [0.9, 1.1], LAGGED),
    ("algorithm.importance_normalize", True, LAGGED),
    ("algorithm.rejection", {"token_k1": 1.1}, LAGGED),
    ("algorithm.bypass", "ppo_clip", LAGGED),
    ("optim.name", "sgd", {}),
    ("optim.lr", 1e-3, {}),
    ("optim.schedule", "cosine", {}),
    ("optim.warmup_steps", 2, {}),
    ("optim.min_lr_ratio", 0.5, {"optim.schedule": "cosine"}),
    ("optim.betas", [0.5, 0.5], {}),
    ("optim.eps", 1, {}),
    ("optim.weight_decay", 0.5, {}),
    ("optim.max_grad_norm", None, {"optim.name": "sgd"}),
    ("train.steps", 1, {}),
    ("train.prompts_per_step", 3, {}),
    ("train.updates_per_step", 2, {}),
    ("train.seed", 1, {}),
    ("train.eval_every", 1, {"data.val": ROWS}),
    ("train.max_logprob_gap", 1e-12, {}),
    ("data.prompt_template", "{{ other }}", {}),
    ("verl.drop_last", True, {"train.steps": None, "train.prompts_per_step": 4}),
    ("train.epochs", 2, {"train.steps": None}),
    ("train.eval_at_start", False, VAL),
    ("optim.warmup_ratio", 0.9, {}),
    ("eval.samples", 2, VAL),
    ("eval.temperature", 0.5, SAMPLED),
    ("eval.top_p", 0.5, SAMPLED),
    ("eval.top_k", 5, SAMPLED),
    ("eval.pass_reward", 0.5, VAL),
    ("rollout.agent", twice, {}),
    ("rollout.max_turns", 1, {"rollout.agent": twice}),
    ("verl.metrics", True, {}),
]
REFUSED = {
    "rollout.engine": "vlm",
    "rollout.tensor_parallel": 2,  # with the native sampler
    "critic.path": "./nowhere",
    "algorithm.reference": "./nowhere",
    "algorithm.teacher": "./nowhere",
    "cluster.trainers": 2,  # on the local runtime
    "cluster.samplers": 2,
    "cluster.colocate": False,
    "sync.backend": "nccl",
    "cluster.tensor_parallel": 2,  # with one trainer
    "cluster.sequence_parallel": 2,
    "cluster.expert_parallel": 2,
    "train.replay_routing": True,  # with a dense model
    "train.router_loss_coef": 0.1,  # the same
    "train.router_z_loss_coef": 0.1,
    "train.router_bias_rate": 0.1,
    "train.replay_own_routing": True,
    "model.freeze_routers": True,
    "model.adapter": "./nowhere",
    "data.agent_key": "absent",
}
# These have tests of their own.
OTHERS = {
    "dpo.beta",
    "dpo.loss",
    "model.path",
    "model.kernels",
    *("model.train_tower", "model.processor_kwargs"),
    "model.trust_remote_code",
    *(f"algorithm.teacher_{name}" for name in ("coef", "key", "in", "estimator", "top_k")),
    *(f"algorithm.teacher_{name}" for name in ("min_logprob", "clamp", "clip", "temperature")),
    *("data.image_key", "data.image_folder", "data.fetch_images"),
    "train.micro_batch_tokens",
    "train.recompute",
    "train.offload",
    "train.overlap",
    *("train.hooks", "train.hook_timeout_s", "train.patience", "checkpoint.best"),
    "checkpoint.every",
    "checkpoint.minutes",
    "checkpoint.keep",
    "checkpoint.resume",
    "checkpoint.dir",
    "checkpoint.allow_changes",
    "cluster.max_restarts",
    "cluster.rollout_workers",
    "cluster.runtime",
    "cluster.address",
    "cluster.timeout_s",
    "cluster.shard_size",
    "rollout.engine_kwargs",
    "sync.bucket_mb",
    "sync.delta_mb",
    "sync.engine_kwargs",
    "output_dir",
    "cluster.device_gb",
    "cluster.devices_per_node",
    "data.max_row_tokens",
    "train.max_expert_metrics",
    "rollout.agent_timeout_s",
    *("rollout.env", "rollout.env_kwargs", "rollout.max_episodes"),  # in tests/environments
    "verl.groups_of_one",
    *("verl.dataset_class", "verl.dataset_config", "verl.reward_fn_key"),
    "verl.reward_manager",
    "verl.overlong_after",
    "verl.overlong_per_token",
    *(f"tracking.{name}" for name in ("backends", "project", "name", "samples", "timeout_s")),
    "tracking.rollouts",
    *(f"reward_model.{name}" for name in ("path", "label", "text", "weight", "workers")),
    *(f"judge.{name}" for name in ("url", "model", "prompt", "weight", "key_env", "kwargs")),
    *(f"judge.{name}" for name in ("concurrency", "retries", "timeout_s")),
    *(f"tools.{name}" for name in ("use", "format", "timeout_s", "max_calls", "retries")),
    *(f"tools.{name}" for name in ("max_result_chars", "truncate")),
}


def outcome(run, settings):
    """Many cases share their starting point."""
    if (name := repr(settings)) not in _outcomes:
        _outcomes[name] = new_outcome(run, settings)
    return _outcomes[name]


_outcomes = {}


def new_outcome(run, settings):
    try:
        with pytest.MonkeyPatch.context() as patch:
            if settings.get("rollout.max_lag"):  # or else timing alone would change the outcome
                injection.sample_in_step_with_the_driver(patch)
            result = run(BASE | settings)
    except BatonError as error:
        return type(error)
    names = ("optim/grad_norm", "reward/mean", "val/reward/mean")
    return [(*map(line.get, names), len(line)) for line in result.metrics]


def test_each_key_has_a_case():
    assert {key for key, *_ in CHANGES} | REFUSED.keys() | OTHERS == set(injection.config_fields())


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("settings", [{}, LAGGED], ids=str)
def test_same_settings_give_the_same_outcome(run, settings):
    assert outcome(run, settings) == new_outcome(run, settings)


@pytest.mark.parametrize(("key", "value", "context"), CHANGES, ids=[case[0] for case in CHANGES])
@pytest.mark.usefixtures("on_cpu")
def test_key_changes_the_run(run, key, value, context):
    before = outcome(run, context)
    assert isinstance(before, list)
    assert outcome(run, context | {key: value}) != before


@pytest.mark.parametrize("key", REFUSED)
def test_key_that_cannot_work_is_refused(run, key):
    with pytest.raises(BatonError, match=key):
        run(GAE | KL | {key: REFUSED[key]})


def test_memory_keys_reach_the_plan(run, capsys):
    run({"train.micro_batch_tokens": 33, "train.recompute": True})
    assert "33 tokens with recomputation" in capsys.readouterr().out


def test_models_own_code_runs_only_when_trusted(run, tmp_path):
    path = tiny.save(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_type"] = "own"
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BatonError, match=r"model.trust_remote_code=true"):
        run({"model.path": path})
    assert run({"model.path": path, "model.trust_remote_code": True}).rollouts()
