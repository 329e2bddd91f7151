"""The keys of verl's algorithms, as baton's."""

import shlex

import methods
import pytest
import tiny
import torch

import baton
from baton import BatonError
from baton.compat.translate import translate
from baton.plan.algorithm import make_algorithm

GRPO = "algorithm.adv_estimator=grpo R.n=4 "
ON = f"{GRPO}distillation.enabled=true "
ONE = f"{ON}T.teacher_model.model_path=big "
TWO = f"{ON}+T.a={{key:org/a.b,model_path:big,num_replicas:1}} +T.b={{key:2,model_path:other}} "
SHORT = {
    "A.": "actor_rollout_ref.actor.",
    "R.": "actor_rollout_ref.rollout.",
    "D.": "distillation.distillation_loss.",
    "T.": "distillation.teacher_models.",
}


def translated(command):
    for short, name in SHORT.items():
        command = command.replace(short, name)
    return translate(shlex.split(command))


CASES = {
    f"{GRPO}A.policy_loss.loss_mode=cispo A.clip_ratio_low=10": {"algorithm.clip_low": 1},
    f"{GRPO}A.policy_loss.loss_mode=geo_mean A.use_kl_loss=true": {
        "algorithm.aggregation": "seq-mean-token-mean",
        "algorithm.term_aggregation": "token-mean",
    },
    "A.policy_loss.loss_mode=sapo": {"algorithm.term_aggregation": "token-mean"},
    f"{GRPO}A.policy_loss.loss_mode=gspo": {"algorithm.term_aggregation": None},
    "algorithm.adv_estimator=grpo baton.rollout.group_size=2": {"verl.groups_of_one": False},
    f"{ONE}A.use_kl_loss=true D.distillation_loss_coef=0.5 D.log_prob_min_clamp=-9": {
        "algorithm.teacher_in": "loss",
        "algorithm.teacher_coef": 0.5,
        "algorithm.teacher_temperature": 1,
        "algorithm.teacher_min_logprob": None,
        "algorithm.kl_coef": 0.001,
        "algorithm.reference": None,
    },
    f"{ONE}D.loss_mode=forward_kl_topk D.topk=8 D.log_prob_min_clamp=-9 D.loss_max_clamp=5 "
    "D.use_task_rewards=false D.distillation_loss_coef=3 A.policy_loss.loss_mode=dro": {
        "algorithm.teacher_estimator": "top_k",
        "algorithm.teacher_top_k": 8,
        "algorithm.teacher_min_logprob": -9,
        "algorithm.teacher_clamp": 5,
        "algorithm.teacher_coef": 1,
        "algorithm.loss": "ppo",
    },
    f"{TWO}distillation.teacher_key=kind D.use_policy_gradient=true D.clip_ratio_high=0.3": {
        "algorithm.teacher": {"org/a.b": "big", "2": "other"},
        "algorithm.teacher_key": "kind",
        "algorithm.teacher_in": "policy_gradient",
        "algorithm.teacher_estimator": "k3",
        "algorithm.teacher_clip": (0.2, 0.3),
    },
    f"{ONE}+T.a={{key:x,model_path:named}}": {"algorithm.teacher": "named"},
    "A.use_kl_loss=true A.kl_loss_coef=0.2 A.kl_loss_type=mse algorithm.use_kl_in_reward=true": {
        "algorithm.kl_in": "reward",
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k1",
        "algorithm.kl_loss_coef": 0.2,
        "algorithm.kl_loss_estimator": "k2",
    },
    "A.optim={weight_decay:0.1,lr_warmup_steps:3} critic.optim.lr_warmup_steps_ratio=0.05": {
        "critic.optim": {"weight_decay": 0.01, "warmup_steps": 0, "warmup_ratio": 0.05}
    },
    "+A.optim.override_optimizer_config.eps=1e-15": {
        "optim.eps": 1e-15,
        "critic.optim": {"eps": 1e-8},
    },
    "model.path=m optim=torchtitan": {"optim.schedule": "linear"},
    f"{GRPO}A.optim={{lr_decay_steps:50,lr_warmup_steps_ratio:0.1}}": {"optim.warmup_steps": 5},
}


@pytest.mark.parametrize("command", CASES)
def test_translation(command):
    config = translated(command).config()
    assert {key: config.get(key) for key in CASES[command]} == CASES[command]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("algorithm.adv_estimator=rloo_vectorized", "has no advantage"),
        ("algorithm.adv_estimator=grpo_passk", "has no advantage"),
        (ON, "needs distillation.teacher_models.teacher_model.model_path"),
        (f"{ONE}D.loss_mode=k1", "does not depend on the teacher"),
        (f"{TWO}T.b.key=org/a.b", "its own value of data_source"),
        (f"{TWO}T.b.key=null", "its own value of data_source"),
        (f"{TWO}+T.b.modelpath=x", "a teacher has key, model_path"),
        (f"{TWO}+T.b.inference.quantization=fp8", "policy's precision"),
        (f"{ONE}+T.teacher_model.inference.quantization=fp8", "policy's precision"),
        ("A.optim={lr_scheduler_type:cosine,zero_indexed_step:false}", "one step later"),
        (
            "algorithm.rollout_correction.rollout_is=token R.temperature=0.7 "
            "R.logprobs_mode=raw_logprobs",
            "baton has processed_logprobs",
        ),
    ],
)
def test_what_cannot_be_the_same_is_refused(command, cause):
    with pytest.raises(BatonError, match=cause):
        translated(command)


REWARDS, LENGTHS = torch.tensor([2.0, 0.0, -1.0]).double(), torch.tensor([1, 3, 2])
TOKENS = REWARDS.repeat_interleave(LENGTHS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", TOKENS / (1 + 1e-6)),
        ("grpo algorithm.norm_adv_by_std_in_grpo=false", TOKENS),
        *((name, TOKENS) for name in ("rloo", "opo", "optimal_token_baseline")),
        ("gpg", TOKENS * 3 / 2),
        ("reinforce_plus_plus_baseline", (TOKENS - TOKENS.mean()) / TOKENS.std()),
        ("gdpo", (TOKENS - TOKENS.mean()) / TOKENS.std()),
    ],
)
def test_one_response_a_prompt_has_a_baseline_of_zero(name, expected, monkeypatch):
    translation = translated(f"algorithm.adv_estimator={name}")
    assert "the advantage comes from the raw reward" in "".join(translation.remarks())
    config = translation.config()
    monkeypatch.setattr(methods, "configured", lambda *_: (config, make_algorithm(config, {})))
    pairs = zip(REWARDS.tolist(), LENGTHS.tolist(), strict=True)
    rows = methods.advantages([[methods.rollout(reward, [1] * size)] for reward, size in pairs])
    assert [each for row in rows for each in row] == pytest.approx(expected.tolist(), rel=2e-7)


@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_run_with_one_response_a_prompt_learns_from_the_raw_reward(name, tmp_path, capsys):
    command = f"algorithm.adv_estimator={name} algorithm.rollout_correction.bypass_mode=true "
    command += "data.train_batch_size=2 A.ppo_mini_batch_size=1 data.max_response_length=4 "
    command += "trainer={n_gpus_per_node:1,total_training_steps:5,logger:console} "
    command += f"actor_rollout_ref.model.path={tiny.save(tmp_path)} "
    settings = translated(f"{command}trainer.default_local_dir={tmp_path}/run").settings
    settings["data"] |= {"train": [{"prompt": f"Say {n}."} for n in range(2)], "val": None}
    settings["reward"] = {"function": lambda prompt: 1 + ("1" in prompt), "workers": 0}
    del settings["verl"]["reward_manager"]
    for line in baton.train(settings).metrics:
        assert line["critic/advantages/min"] == pytest.approx(1, rel=1e-5)
        assert line["critic/advantages/max"] == pytest.approx(2, rel=1e-5)
        assert line["optim/grad_norm"] > 0
    assert "nothing was learnt" not in capsys.readouterr().err
    del settings["verl"]["groups_of_one"]
    with pytest.raises(BatonError, match="compares a prompt's responses"):
        baton.train(settings)
