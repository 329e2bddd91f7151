"""Each warning, on a real run that has its fault."""

import time

import injection
import pytest
import yaml

from baton.errors import RewardError
from baton.tracking.health import findings

VAL = [{"prompt": f"Check {n}.", "answer": "held out"} for n in range(8)]


def digits(response):
    return sum(map(str.isdigit, response)) / 8


@pytest.fixture
def warned(run, capsys):
    """A run's findings by name, which must be those that its terminal has shown."""

    def train(settings):
        result = run(settings)
        found = findings(result.metrics, yaml.safe_load((result.path / "config.yaml").read_text()))
        lines = capsys.readouterr().err.splitlines()
        shown = [line for line in lines if line.startswith("warning: ") and "no effect" not in line]
        assert shown == [f"warning: {finding.text}" for finding in found]
        return {finding.name: finding for finding in found}

    return train


def test_no_spread(warned):
    found = warned({"train.steps": 7, "reward.function": "exact"})["no_spread"]
    assert found.step == 5
    assert "In steps 1 to 5 no group's rewards differed" in found.text
    assert "The mean reward is 0," in found.text


def test_short_run_is_judged_at_its_end(warned):
    assert warned({"reward.function": "exact"})["no_spread"].step == 2


def test_cut_off(warned):
    found = warned({"train.steps": 6})
    assert found.keys() == {"cut_off"}
    assert "at up to 8 tokens" in found["cut_off"].text
    assert "Raise rollout.max_response_tokens" in found["cut_off"].text


def test_entropy_collapse(warned):
    settings = {"reward.function": lambda response: response.count("7"), "rollout.group_size": 16}
    found = warned(settings | {"train.steps": 25, "algorithm.entropy_coef": 1e-6})
    assert "optim.lr" in found["entropy_collapse"].text


def test_gamed_reward_and_honest_one(warned):
    def gamed(response, answer):
        return 1 - digits(response) if answer == "held out" else digits(response)

    settings = {"rollout.group_size": 16, "train.steps": 12, "train.eval_every": 4, "data.val": VAL}
    assert "while validation fell" in (
        warned(settings | {"reward.function": gamed})["validation_falls"].text
    )
    assert "validation_falls" not in warned(settings | {"reward.function": digits})


def test_slow_reward_leaves_all_idle(warned):
    def slow(completions, **_):
        time.sleep(0.25)
        return [len(text) for text in map(str, completions)]

    settings = {"reward.function": slow, "train.steps": 5, "rollout.max_response_tokens": 1}
    assert "Raise reward.workers" in warned(settings)["trainers_idle"].text


def test_warning_is_not_repeated_after_a_resume(run, tmp_path, capsys, monkeypatch):
    calls = []

    def flat():
        calls.append(1)
        return None if len(calls) > 6 * 8 and is_broken else 1

    settings = {"reward.function": flat, "output_dir": tmp_path, "checkpoint.every": 4}
    is_broken = True
    with monkeypatch.context() as patch, pytest.raises(RewardError):
        injection.skip_save_at_stop(patch)
        run(settings | {"train.steps": 8})
    is_broken = False
    run(settings | {"train.steps": 8, "checkpoint.allow_changes": True})
    out, err = capsys.readouterr()
    assert out.count("step 5/8") == 2
    assert err.count("no group's rewards differed") == 1


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "settings", "fix"),
    [
        ("trainers_idle", {"rollout.max_response_tokens": 300}, "Set rollout.max_lag=1"),
        ("samplers_idle", {"train.epochs_per_step": 40, "rollout.max_lag": 1}, "cluster.trainers"),
    ],
)
def test_one_side_waits_for_the_other(warned, name, settings, fix):
    found = warned(
        {"cluster.runtime": "ray", "cluster.colocate": False, "train.steps": 7} | settings
    )
    assert found.keys() - {"cut_off"} == {name}
    assert fix in found[name].text
