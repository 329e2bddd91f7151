"""`baton eval`, and validation, which is the same code."""

import json
import re
import zlib
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import injection
import pytest
import tiny

import baton
from baton.errors import ConfigError

ROWS = [{"prompt": f"Say {n}.", "answer": n % 3, "data_source": "ab"[n % 2]} for n in range(5)]


def guess(response, answer):
    """In verl's form. Some responses have no answer."""
    pred = zlib.crc32(response.encode()) % 4
    text = "[INVALID]" if pred == 3 else str(pred)
    return {"score": 1 if pred == answer else -1, "acc": pred == answer, "pred": text}


SETTINGS = {"data.val": ROWS, "reward.function": guess, "eval.samples": 6}


@pytest.fixture
def evaluate(model_path, result_at, tmp_path):
    def run(settings=None):
        config = {"model.path": model_path, "model.dtype": "float32", "output_dir": tmp_path}
        config |= {"reward.workers": 0, "rollout.max_response_tokens": 8} | SETTINGS
        return result_at(baton.evaluate(config | (settings or {})).output_dir)

    return run


def responses(result):
    return [line["response_ids"] for line in result.lines("responses.jsonl")]


def scores(metrics):
    return {key: value for key, value in metrics.items() if key.startswith("val/")}


def test_metrics_follow_from_the_responses(evaluate, monkeypatch, capsys):
    injection.forbid_optimizers(monkeypatch)
    pass_at, majority_at = injection.estimators()
    result, groups = evaluate(), defaultdict(list)
    for line in result.lines("responses.jsonl"):
        row = ROWS[int(line["group"].partition("-")[2])]
        groups[row["prompt"]].append(guess(line["response"], row["answer"]))
    (metrics,) = result.metrics
    for prefix, rows in (("val", ROWS), ("val/a", ROWS[::2]), ("val/b", ROWS[1::2])):
        chosen = [groups[row["prompt"]] for row in rows]
        right = [[each["acc"] for each in group] for group in chosen]
        answers = [[each["pred"].replace("[INVALID]", "") for each in group] for group in chosen]
        expected = {"reward/mean": fmean(each["score"] for group in chosen for each in group)}
        expected |= {f"pass@{k}": fmean(pass_at(k, 6, sum(r)) for r in right) for k in (1, 2, 4, 6)}
        votes = list(map(majority_at, answers, right))
        expected |= {f"majority@{k}": fmean(vote[k] for vote in votes) for k in (2, 4, 6)}
        for name, value in expected.items():
            key = f"{prefix}/{name}"
            assert metrics[key] == pytest.approx(value)
            assert metrics[f"{key}/low"] <= metrics[key] <= metrics[f"{key}/high"]
    assert 0 < metrics["val/pass@1"] < metrics["val/pass@6"]
    shown = capsys.readouterr().out
    assert re.search(rf"^all +5 +reward mean +{metrics['val/reward/mean']:.3f} ", shown, re.M)
    assert re.search(rf"majority@6 +{metrics['val/b/majority@6']:.3f} +\S+ to \S+\n", shown)


@pytest.mark.parametrize(
    "setting",
    [{"eval.temperature": 0.5}, {"eval.top_p": 0.5}, {"eval.top_k": 3}, {"train.seed": 1}],
    ids=str,
)
def test_key_changes_the_responses(evaluate, setting):
    first, second = evaluate(), evaluate(setting)
    assert responses(first) != responses(second)
    assert second.path.name == f"{first.path.name}-2"


def test_outages_are_left_out(evaluate, capsys):
    def fails(response, answer):
        if answer == 0 and zlib.crc32(response.encode()) % 2:
            raise ConnectionError
        return {"score": 1, "pred": 1}

    (metrics,) = evaluate({"reward.function": fails}).metrics
    assert metrics["val/reward/failed"] > 0
    assert [metrics[f"val/{key}"] for key in ("reward/mean", "pass@1", "majority@6")] == [1, 1, 1]
    assert "rewards failed: 0 count as wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"reward.function": lambda: 0.7}, None),
        ({"reward.function": lambda: 0.7, "eval.pass_reward": 0.7}, 1),
        ({"reward.function": lambda: 1, "reward.weights": [3]}, 1),
        ({"reward.function": lambda: {"score": 1, "acc": False}}, 0),
        ({"reward.function": [lambda: 1, lambda: 0]}, None),
        ({"reward.function": [lambda: 1, "exact"]}, 0),
        ({"reward.function": [lambda: 0, lambda: {"score": 0.2, "acc": 1}]}, 1),
    ],
)
def test_what_passes(evaluate, settings, expected, capsys):
    (metrics,) = evaluate(settings | {"eval.samples": 1}).metrics
    assert metrics.get("val/pass@1") == expected
    assert ("There is no pass@k" in capsys.readouterr().out) == (expected is None)


@pytest.mark.usefixtures("on_cpu")
def test_runs_config_gives_its_last_validation_and_leaves_the_run_alone(run, monkeypatch):
    """In batches of two prompts, against a run in one batch."""
    settings = SETTINGS | {"reward.function": f"{__file__}:guess", "recipe": "ppo"}
    whole = run(settings)
    injection.set_validation_batch(monkeypatch, 12)
    batched = run(settings)
    assert scores(batched.metrics[-1]) == pytest.approx(scores(whole.metrics[-1]))
    assert sorted(path.name for path in (batched.path / "validation").iterdir()) == [
        "step_0.jsonl",
        "step_2.jsonl",
    ]

    def files():
        return {path: path.read_bytes() for path in whole.path.rglob("*") if path.is_file()}

    before, model = files(), f"model.path={whole.path / 'model'}"
    done = injection.command("eval", str(whole.path / "config.yaml"), model)
    assert (done.exit_code, done.stderr) == (0, "")
    result = type(whole)(Path(done.output.split()[-1]))
    assert result.path.parent == whole.path / "eval"
    assert {
        path: data for path, data in files().items() if result.path not in path.parents
    } == before
    assert scores(result.metrics[0]) == pytest.approx(scores(whole.metrics[-1]))
    for validated in (whole, batched):
        lines = validated.lines("validation/step_2.jsonl")
        assert responses(result) == [line["response_ids"] for line in lines]
    assert scores(baton.evaluate(result.path / "config.yaml").metrics[0]) == scores(
        result.metrics[0]
    )


@pytest.mark.usefixtures("on_cpu")
def test_another_engine_gives_the_same(evaluate):
    engine = {"rollout.engine": f"{Path(__file__).with_name('own_engine.py')}:Engine"}
    result = evaluate(engine | {"rollout.engine_kwargs": {"devices": 1}, "train.offload": True})
    assert responses(result) == responses(evaluate())


def test_evaluation_that_fails_leaves_no_folder(evaluate, tmp_path):
    with pytest.raises(baton.BatonError, match="rewards failed"):
        evaluate({"reward.function": lambda: None})
    assert not list((tmp_path / "eval").iterdir())


def test_dry_run_writes_nothing(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    settings = [f"model.path={model_path}", "data.val=rows.json", "reward.function=exact"]
    done = injection.command("eval", *settings, "reward.workers=0", "--dry-run")
    assert "5 x 1 = 5 responses of up to 512 tokens, greedy" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["rows.json"]


def test_help_names_every_recipe():
    words = re.findall(r"\w+", injection.command("train", "--help").output)
    assert set(injection.choices_of_config()["recipe"]) <= set(words)


@pytest.mark.cluster
@pytest.mark.parametrize(
    "layout",
    [
        {"cluster.trainers": 2},
        {"cluster.trainers": 2, "cluster.shard_size": 2, "train.offload": True},
        {"cluster.colocate": False},
    ],
    ids=["copies", "sharded", "separate"],
)
def test_ray_gives_the_same(evaluate, layout):
    assert responses(evaluate({"cluster.runtime": "ray"} | layout)) == responses(evaluate())


@pytest.mark.parametrize("method", [{}, {"model.lora_rank": 2}], ids=["full", "lora"])
def test_checkpoint_is_evaluated_as_its_run_validated_it(run, base, tmp_path, method):
    own = {"data.val": [{"prompt": "Check."}], "data.chat_template": f"X{tiny.TEMPLATE}"}
    result = run(own | method | {"checkpoint.every": 1, "train.eval_every": 1})
    settings = base | {"data.val": own["data.val"], "output_dir": tmp_path}
    for path, step in ((result.path / "checkpoints/global_step_1", 1), (result.path, 2)):
        folder = baton.evaluate(settings | {"model.path": path}).output_dir
        found = json.loads((folder / "responses.jsonl").read_text())
        (expected,) = result.lines(f"validation/step_{step}.jsonl")
        assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-5)
        assert f"path: {path}\n" in (folder / "config.yaml").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["eval"]
    with pytest.raises(ConfigError, match=r"is a checkpoint or a run.*checkpoint\.resume"):
        run({"model.path": result.path})


def test_merged_adapter_is_not_rounded_by_default(run, base, tmp_path):
    merged = run({"model.lora_rank": 2, "train.steps": 1}).path / "model"
    settings = base | {"data.val": [{"prompt": "Check."}], "output_dir": tmp_path}
    folder = baton.evaluate(settings | {"model.path": merged, "model.dtype": "auto"}).output_dir
    assert "dtype: float32" in (folder / "config.yaml").read_text()
