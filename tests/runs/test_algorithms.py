"""Whole runs with each recipe, a user's own functions, distillation and dynamic sampling."""

import json
import zlib

import injection
import pytest
import reference
import tiny
import torch
import yaml

from baton.errors import ConfigError, RewardError, TrainingError

RECIPES, ADVANTAGES, LOSSES = injection.choices_of_config().values()
ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(12)]
TOY = {"rollout.group_size": 8, "train.prompts_per_step": 4, "train.steps": 12, "optim.lr": 1e-2}


def letters(response):
    return sum(character.isascii() and character.isalpha() for character in response) / 8


def odd_rows_only(response, answer):
    noise = zlib.crc32(response.encode()) / 2**32
    return {"score": noise * (int(answer) % 2), "fourth": noise * (int(answer) % 4 == 0)}


REFILLED = {"data.train": ROWS, "reward.function": odd_rows_only, "algorithm.max_refills": 9}


def column(result, name):
    return [line[name] for line in result.metrics]


@pytest.mark.parametrize(
    "chosen",
    [{"recipe": name} for name in RECIPES]
    + [{"model.lora_rank": 4, "optim.lr": 0.05}]
    + [{"algorithm.advantage": name} for name in ("remax", "optimal_token_baseline")],
    ids=str,
)
def test_raises_a_toy_reward(run, chosen, capsys):
    rewards = column(run(TOY | {"reward.function": letters} | chosen), "reward/mean")
    assert min(rewards[-3:]) > 1.5 * rewards[0]
    assert "no effect" not in capsys.readouterr().err


def test_the_recipes_are_the_documented_ones():
    assert RECIPES == ["dapo", "dr_grpo", "grpo", "gspo", "ppo", "reinforce_plus_plus", "rloo"]


@pytest.mark.parametrize(
    "chosen",
    [{"algorithm.advantage": name} for name in ADVANTAGES]
    + [{"algorithm.loss": name, "train.epochs_per_step": 2} for name in LOSSES],
    ids=str,
)
def test_one_key_is_enough_and_no_tensor_takes_the_default_device(run, chosen, monkeypatch):
    injection.train_with_meta_as_default_device(monkeypatch)
    (line,) = run(chosen | {"train.steps": 1}).metrics
    assert line["optim/grad_norm"] > 0
    assert ("critic/loss" in line) == ("gae" in chosen.values())


def test_recipe_stands_in_for_the_file_and_yields_to_other_settings(model_path, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = [f"model.path={model_path}", f"data.train={tmp_path}/rows.jsonl", "train.steps=1"]
    settings += ["reward.function=exact", "reward.workers=0", "rollout.max_response_tokens=2"]
    settings += ["algorithm.max_refills=0", f"output_dir={tmp_path}/out"]
    result = injection.command("train", "dapo", *settings)
    assert result.exit_code == 0
    assert "recipe dapo, but with your algorithm.max_refills=0\n" in result.stdout
    algorithm = yaml.safe_load((tmp_path / "out/config.yaml").read_text())["algorithm"]
    assert (algorithm["clip_high"], algorithm["max_refills"]) == (0.28, 0)
    result = injection.command("train", "recipe=REINFORCE++", *settings)
    assert (result.exit_code, "Did you mean reinforce_plus_plus?" in result.stderr) == (2, True)


@pytest.mark.usefixtures("on_cpu")
def test_users_file_with_the_same_formulas_gives_the_built_in_run(run, tmp_path):
    (tmp_path / "own.py").write_text(
        "def centred(rewards):\n    return rewards - rewards.mean()\n"
        "def scaled(logprobs, advantages, *, by):\n"
        "    return -by * advantages * logprobs, {'sure': logprobs > -1e9, 'no': logprobs[:0]}\n"
    )
    own = run(
        {
            "algorithm.advantage": f"{tmp_path}/own.py:centred",
            "algorithm.loss": f"{tmp_path}/own.py:scaled",
            "algorithm.loss_kwargs.by": 1,
        }
    )
    built_in = run({"algorithm.loss": "gpg", "algorithm.divide_by_std": False})
    torch.testing.assert_close(own.weights, built_in.weights, atol=0, rtol=0)
    assert column(own, "policy/sure") == [1, 1]
    assert "policy/no" not in own.metrics[0]


def test_gdpo_takes_the_rewards_own_parts_and_weights(run):
    def noise(response):
        return zlib.crc32(response.encode())

    def advantages(settings):
        return [r["advantage"] for r in run({"algorithm.advantage": "gdpo"} | settings).rollouts()]

    both = {"reward.function": [noise, letters]}
    assert advantages(both | {"reward.weights": [0, 1]}) == advantages({"reward.function": letters})
    assert advantages(both) != advantages({"reward.function": noise})


def test_remax_subtracts_the_reward_of_the_greedy_response(run):
    result = run({"algorithm.advantage": "remax", "data.train": ROWS[:2], "data.val": ROWS[:2]})
    greedy = {line["prompt"]: line["reward"] for line in result.lines("validation/step_0.jsonl")}
    for line in result.rollouts():
        expected = line["reward"] - greedy[line["prompt"]]
        assert line["advantage"] == [pytest.approx(expected)] * len(line["response_ids"])


@pytest.mark.parametrize(
    ("settings", "loads"),
    [
        ({}, 1),
        ({"algorithm.kl_coef": 0.1}, 2),
        ({"algorithm.kl_coef": 0.1, "model.lora_rank": 2}, 1),
        ({"algorithm.advantage": "gae", "rollout.group_size": 1}, 2),
    ],
    ids=str,
)
def test_a_model_is_loaded_only_when_it_is_used(run, monkeypatch, settings, loads):
    seen = injection.record_model_loads(monkeypatch)
    run(settings | {"train.steps": 1})
    assert len(seen) == loads


@pytest.mark.parametrize("place", ["loss", "reward"])
@pytest.mark.parametrize("more", [{}, {"model.lora_rank": 4}], ids=str)
def test_kl_starts_at_zero_at_any_temperature_and_holds_the_policy_back(run, place, more):
    settings = TOY | more | {"reward.function": letters, "rollout.temperature": 1.5}
    settings |= {"algorithm.kl_in": place, "algorithm.kl_estimator": "k2", "train.steps": 6}
    free, held = (column(run(settings | {"algorithm.kl_coef": c}), "kl/mean") for c in (1e-9, 10))
    assert free[0] < 1e-9
    assert 0 < held[-1] < free[-1] * 0.8


def test_critic_warms_up_alone_and_its_values_approach_the_returns(run, model_path):
    settings = {"algorithm.advantage": "gae", "critic.lr": 3e-3, "critic.warmup_steps": 8}
    result = run(settings | {"train.steps": 9, "reward.function": lambda: 1})
    assert ["optim/grad_norm" in line for line in result.metrics] == [False] * 8 + [True]
    assert all(line["logprob_gap/max"] < 1e-4 for line in result.metrics)
    losses, values = column(result, "critic/loss"), column(result, "critic/value")
    assert (losses[0], values[0]) == (pytest.approx(0.5), 0)
    assert losses[-1] < 0.25


def test_student_moves_towards_its_teacher_without_any_reward(run, tmp_path):
    teacher = tiny.model("qwen3", seed=1)
    settings = {"algorithm.teacher": tiny.save(tmp_path, teacher), "reward.function": None}
    result = run(TOY | settings | {"rollout.temperature": 0.7})
    for line in result.rollouts():
        theirs = reference.logprobs(teacher, line["prompt_ids"], line["response_ids"], 0.7)
        lead = theirs - torch.tensor(line["logprobs"])
        assert line["advantage"] == pytest.approx(lead.tolist(), abs=1e-4)
    divergence = column(result, "teacher/kl")
    assert divergence[-1] < 0.7 * divergence[0]


@pytest.mark.parametrize("key", ["algorithm.teacher", "algorithm.reference", "critic.path"])
def test_companion_that_cannot_read_the_policys_ids_is_refused(run, tmp_path, key):
    settings = {"algorithm.kl_coef": 0.1, "algorithm.advantage": "gae", key: str(tmp_path)}
    with pytest.raises(ConfigError, match=f"{key} is .* no config.json"):
        run(settings)
    tiny.save(tmp_path, tiny.model(max_position_embeddings=12))
    with pytest.raises(ConfigError, match=f"{key} is .* whose context is 12"):
        run(settings)
    tiny.save(tmp_path, tiny.model(vocab_size=100))
    with pytest.raises(ConfigError, match=f"{key} is .* has 100 embeddings"):
        run(settings)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace("<eot>", "<end>"))
    with pytest.raises(ConfigError, match=f"{key} is .* id 3 is '<eot>' here and '<end>' there"):
        run(settings)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize(("metric", "is_kept"), [(None, {1, 3}), ("fourth", {0})])
def test_dynamic_sampling_takes_each_useful_prompt_once_and_in_order(run, lag, metric, is_kept):
    settings = {"algorithm.refill_metric": metric, "rollout.max_lag": lag, "train.steps": 5}
    result = run(REFILLED | settings)
    trained = [r["group"] for step in range(1, 6) for r in result.rollouts(step)[::4]]
    dropped = sum(column(result, "refill/dropped_groups"))
    drawn = injection.drawn_rows(len(ROWS), 10 + dropped)
    assert trained == [group for group, row in drawn if row % 4 in is_kept]
    assert max(column(result, "lag/max")) <= lag


def test_dynamic_sampling_is_bounded(run, capsys):
    calls = []
    with pytest.raises(TrainingError, match="Step 1 tried 8 prompts, and none gave a group"):
        run({"reward.function": lambda: calls.append(1) or 1, "algorithm.max_refills": 3})
    assert len(calls) == 8 * 4
    settings = {"data.shuffle": False, "algorithm.refill_metric": "fourth", "train.steps": 1}
    result = run(REFILLED | settings | {"algorithm.max_refills": 1})
    assert [r["group"] for r in result.rollouts()[::4]] == ["0-0", "0-1"]
    assert "tried 4 prompts, and 1 gave a group whose fourth differs" in capsys.readouterr().err
    with pytest.raises(RewardError, match="Did you mean fourth"):
        run(REFILLED | {"algorithm.refill_metric": "forth"})


ADAPTIVE = {"algorithm.kl_coef": 0.1, "algorithm.kl_target": 0.01, "algorithm.kl_horizon": 8}
STATEFUL = {
    "critic": {"recipe": "ppo", "critic.warmup_steps": 2, "critic.lr": 1e-2},
    "adaptive": ADAPTIVE | {"algorithm.loss": "clip_cov", "train.epochs_per_step": 2},
    "refills": REFILLED,
    "lora": {"model.lora_rank": 2, "algorithm.kl_coef": 0.1},
}
STATEFUL["all"] = {key: value for each in STATEFUL.values() for key, value in each.items()}
STATEFUL["all, rounded"] = STATEFUL["all"] | {"model.dtype": "bfloat16", "train.offload": True}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("case", STATEFUL)
def test_resumed_after_every_step_it_is_the_unbroken_run(run, tmp_path, case):
    unbroken = run(STATEFUL[case] | {"train.steps": 4})
    for steps in (1, 2, 3, 4):
        resumed = run(STATEFUL[case] | {"train.steps": steps, "output_dir": tmp_path})
    resumed.assert_is(unbroken)
    if "algorithm.kl_target" in STATEFUL[case]:
        assert len(set(column(resumed, "kl/coef"))) == 4


def test_resumed_with_a_lag_it_takes_the_same_prompts_and_coefficient(run):
    settings = STATEFUL["all"] | {"rollout.max_lag": 2, "train.steps": 4, "train.offload": True}
    first = run(settings | {"checkpoint.every": 2})
    second = run(settings | {"checkpoint.resume": first.path / "checkpoints/global_step_2"})
    for step in (3, 4):
        ours, theirs = ([r["group"] for r in each.rollouts(step)] for each in (first, second))
        assert ours == theirs
    assert first.metrics[2]["kl/coef"] == second.metrics[2]["kl/coef"] != 0.1


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"algorithm.advantage": "gae"}, "the critic is not the same .algorithm.advantage"),
        ({"algorithm.advantage": "gae"}, {}, "the critic is not the same"),
        ({}, {"model.lora_rank": 2}, "model.lora_rank was null"),
        ({"model.lora_rank": 2}, {"model.lora_rank": 2, "model.lora_alpha": 1}, "model.lora_alpha"),
    ],
)
def test_resume_refuses_other_trained_weights(run, tmp_path, before, after, named):
    run(before | {"train.steps": 1, "output_dir": tmp_path})
    with pytest.raises(ConfigError, match=named):
        run(after | {"output_dir": tmp_path})


@pytest.mark.gpu
@pytest.mark.parametrize("case", STATEFUL)
def test_on_an_accelerator_in_bfloat16(run, tmp_path, case):
    settings = STATEFUL[case] | {"model.dtype": "auto", "output_dir": tmp_path}
    run(settings)
    result = run(settings | {"train.steps": 4})
    assert all(line["logprob_gap/mean"] < 0.05 for line in result.metrics)
    assert result.metrics[-1]["optim/grad_norm"] > 0


def test_chosen_loss_brings_its_defaults_over_a_recipes(run):
    path = run({"recipe": "dapo", "algorithm.loss": "gspo", "train.steps": 1}).path
    algorithm = yaml.safe_load((path / "config.yaml").read_text())["algorithm"]
    assert (algorithm["clip_low"], algorithm["clip_high"]) == (3e-4, 4e-4)
    assert (algorithm["aggregation"], algorithm["max_refills"]) == ("seq-mean-token-mean", 10)


def test_flat_reward_is_reported_though_a_critic_gives_advantages(run, capsys):
    run({"recipe": "ppo", "reward.function": lambda: 1})
    assert "no group's rewards differed" in capsys.readouterr().err


def test_resumed_run_says_that_its_teacher_has_changed(run, tmp_path, capsys):
    teacher = tiny.save(tmp_path / "teacher", tiny.model(seed=1))
    settings = {"algorithm.teacher": teacher, "output_dir": tmp_path / "run"}
    run(settings | {"train.steps": 1})
    tiny.save(teacher, tiny.model(seed=2))
    with pytest.raises(ConfigError, match=r"algorithm\.teacher has changed"):
        run(settings)
    run(settings | {"checkpoint.allow_changes": True})
    assert "algorithm.teacher has changed" in "".join(capsys.readouterr())
