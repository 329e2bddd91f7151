"""Whole runs that a reward model or a judge scores."""

import os
import signal
from statistics import fmean

import injection
import pytest
import tiny
import yaml
from rewards.classifiers import Plain, save
from rewards.judges import by_length, serving

import baton
from baton.errors import RewardError

pytestmark = pytest.mark.usefixtures("on_cpu")

KEY = "sk-made-up-0123456789"
VAL = [{"prompt": f"Check {n}."} for n in range(3)]
NO_FUNCTION = {"reward.function": None, "reward.workers": None}
ON_RAY = {"cluster.runtime": "ray", "cluster.address": "local"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save(tmp_path_factory.mktemp("classifier"), "bert", ("BAD", "GOOD"), seed=1)


@pytest.fixture
def model(classifier):
    return {"reward_model.path": classifier, "reward_model.label": "GOOD"}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running


@pytest.fixture
def judge(server):
    return {"judge.url": server.url, "judge.model": "wise"}


def ordinary(rows):
    """Those whose text reaches a scorer unchanged, as it has no special token."""
    found = [row for row in rows if not any(token in row["response"] for token in tiny.SPECIAL)]
    assert len(found) > len(rows) / 2
    return found


def of_model(classifier, rows):
    plain = Plain(classifier)
    return [float(plain.of_text(f"{r['prompt']}\n\n{r['response']}").softmax(0)[1]) for r in rows]


def of_judge(rows):
    return [len(row["response"]) % 11 / 10 for row in rows]


def rewards(rows):
    return pytest.approx([row["reward"] for row in rows], abs=1e-5)


def test_reward_is_the_weighted_sum_of_functions_model_and_judge(run, classifier, model, judge):
    weights = {"reward.weights": [0.5], "reward_model.weight": 2, "judge.weight": -3}
    result = run(model | judge | weights | {"reward.function": lambda answer: int(answer)})
    rows = ordinary(result.rollouts(2))
    parts = zip(rows, of_model(classifier, rows), of_judge(rows), strict=True)
    assert [0.5 * int(row["prompt"][4]) + 2 * m - 3 * j for row, m, j in parts] == rewards(rows)
    line = result.metrics[1]
    means = [line[f"reward/{name}/mean"] for name in ("lambda", "reward_model", "judge")]
    assert line["reward/mean"] == pytest.approx(0.5 * means[0] + 2 * means[1] - 3 * means[2])


def test_policy_learns_what_the_model_rewards(run, model):
    settings = {"reward_model.text": "response", "rollout.max_response_tokens": 2}
    settings |= {"rollout.group_size": 16, "train.steps": 12, "optim.lr": 3e-2}
    means = [line["reward/mean"] for line in run(NO_FUNCTION | model | settings).metrics]
    assert min(means[-3:]) > fmean(means[:2]) + 0.05, means


@pytest.mark.parametrize("part", ["model", "judge"])
def test_eval_scores_with_either_alone(request, model_path, classifier, result_at, tmp_path, part):
    config = {"model.path": model_path, "data.val": VAL, "output_dir": tmp_path, "eval.samples": 3}
    config |= {"rollout.max_response_tokens": 8} | request.getfixturevalue(part)
    result = result_at(baton.evaluate(config).output_dir)
    every = result.lines("responses.jsonl")
    rows = ordinary(every)
    assert (of_model(classifier, rows) if part == "model" else of_judge(rows)) == rewards(rows)
    assert result.metrics[0]["val/reward/mean"] == pytest.approx(fmean(r["reward"] for r in every))


def test_run_that_an_outage_stopped_resumes_bit_for_bit(run, model, judge, server, tmp_path):
    settings = model | judge | {"train.steps": 4, "data.val": VAL}
    whole = run(settings)
    half, settings["output_dir"] = len(server.asked) * 3 // 2 + 2, tmp_path
    server.answer = lambda asked: by_length(asked) if asked.number < half else (503, "down", {})
    with pytest.raises(RewardError, match="status 503, down"):
        run(settings | {"reward.max_failure_rate": 0})
    assert list(tmp_path.glob("checkpoints/global_step_[123]"))
    server.answer = by_length
    run(settings).assert_is(whole)


def test_sampling_ahead_leaves_each_response_its_own_reward(run, classifier, model):
    result = run(NO_FUNCTION | model | {"train.steps": 3, "rollout.max_lag": 1})
    rows = ordinary([row for step in (1, 2, 3) for row in result.rollouts(step)])
    assert of_model(classifier, rows) == rewards(rows)


def test_response_without_a_verdict_is_left_out_and_not_zero(run, judge, server):
    server.answer = lambda asked: (500, "", {}) if asked.number == 0 else by_length(asked)
    result = run(NO_FUNCTION | judge | {"judge.retries": 0, "train.steps": 1})
    [failed] = [row for row in result.rollouts() if row["reward"] is None]
    scored = [row["reward"] for row in result.rollouts() if row != failed]
    assert (failed["advantage"], result.metrics[0]["reward/failed"]) == (None, 1)
    assert result.metrics[0]["reward/mean"] == pytest.approx(fmean(scored))


def test_key_is_in_no_file_and_no_output(run, judge, server, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    server.answer = lambda asked: (
        (500, asked.headers["Authorization"], {}) if asked.number < 2 else by_length(asked)
    )
    settings = {"judge.key_env": "JUDGE_KEY", "judge.retries": 1, "judge.concurrency": 1}
    result = run(judge | settings)
    shown = "".join(capfd.readouterr())
    assert "<redacted>" in shown
    assert KEY not in shown
    assert "JUDGE_KEY" in (result.path / "config.yaml").read_text()
    files = [path for path in result.path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_dry_run_asks_the_judge_and_reads_no_weights(
    model_path, model, judge, server, tmp_path, monkeypatch
):
    injection.forbid_loading_reward_models(monkeypatch)
    (tmp_path / "rows.csv").write_text("prompt,answer\nSay 1.,one\n")
    config = model | judge | {"model.path": model_path, "data.train": "rows.csv"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"output_dir": str(tmp_path)}))
    result = injection.command("train", str(tmp_path / "config.yaml"), "--dry-run")
    assert result.exit_code == 0, result.output
    assert "gives 0.3 on trial responses, without the reward model" in result.output
    assert [asked.response for asked in server.asked] == ["one"]


@pytest.mark.cluster
@pytest.mark.parametrize("more", [{}, {"cluster.colocate": False, "rollout.max_lag": 1}])
def test_trainers_on_ray_share_the_scoring(run, classifier, model, more):
    result = run(NO_FUNCTION | model | ON_RAY | more | {"cluster.trainers": 2, "train.steps": 3})
    rows = ordinary([row for step in (1, 2, 3) for row in result.rollouts(step)])
    assert of_model(classifier, rows) == rewards(rows)


@pytest.mark.cluster
def test_own_pool_gives_the_local_run_though_it_loses_a_worker(run, model, monkeypatch, capfd):
    seen = []

    def lose_a_worker(pids):
        seen.append(pids)
        if len(seen) == 2:
            os.kill(pids[1], signal.SIGKILL)

    settings = NO_FUNCTION | model | {"train.steps": 3, "optim.name": "sgd"}
    local = run(settings)
    injection.before_reward_model_scores(monkeypatch, lose_a_worker)
    result = run(settings | ON_RAY | {"reward_model.workers": 2})
    shown = "".join(capfd.readouterr())
    assert "Starting the reward model's workers again" in shown
    assert "Starting the trainers again" not in shown
    assert [len(pids) for pids in seen] == [2, 2, 2]
    for step in (1, 2, 3):
        assert [row["reward"] for row in local.rollouts(step)] == rewards(result.rollouts(step))
