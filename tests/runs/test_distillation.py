"""Whole runs with several teachers, each way of distilling, and two KL terms."""

from io import BytesIO
from pathlib import Path

import injection
import pytest
import reference
import tiny
import torch
import vision
from plain_update import RANKS, SGD
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton import BatonError
from baton.config import load_config

TEACHERS = {"org/a.b": tiny.model("qwen3", seed=1), "2": tiny.model(seed=2)}
ROWS = [{"prompt": f"Say {n}.", "data_source": [*TEACHERS][n % 2]} for n in range(6)]
SOURCES = {row["prompt"]: row["data_source"] for row in ROWS}
TOP = {"algorithm.teacher_in": "loss", "algorithm.teacher_estimator": "top_k"}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    paths = {key: tiny.save(tmp_path_factory.mktemp("t"), net) for key, net in TEACHERS.items()}
    return {"algorithm.teacher": paths, "data.train": ROWS, "data.shuffle": False}


def assert_moved_by(result, model, loss):
    loss.backward()
    start = dict(model.named_parameters())
    found = {name: start[name].detach() - weight for name, weight in result.weights.items()}
    reference.assert_same(found, {name: start[name].grad for name in found})


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param(RANKS | {"cluster.rollout_workers": 1}, marks=pytest.mark.cluster),
        pytest.param(RANKS | {"cluster.colocate": False}, marks=pytest.mark.cluster),
    ],
    ids=str,
)
@pytest.mark.parametrize("place", ["advantage", "policy_gradient"])
def test_each_row_learns_from_its_own_teacher(run, taught, model_path, place, layout):
    settings = {"algorithm.teacher_in": place, "algorithm.teacher_clamp": 1}
    settings |= {"algorithm.teacher_temperature": 1, "rollout.temperature": 0.7}
    result = run(taught | SGD | settings | layout | {"reward.function": None})
    model, own, theirs = AutoModelForCausalLM.from_pretrained(model_path), [], []
    for line in result.rollouts():
        ids = line["prompt_ids"], line["response_ids"]
        own.append(reference.logprobs(model, *ids, 0.7))
        theirs.append(reference.logprobs(TEACHERS[SOURCES[line["prompt"]]], *ids))
    lead = (torch.cat(theirs) - torch.cat(own)).detach()
    assert lead.min() < -1 < lead.max()
    assert_moved_by(result, model, -(lead.clamp(-1, 1) * torch.cat(own)).mean())
    assert result.metrics[0]["teacher/kl"] == pytest.approx(-lead.mean().item(), abs=1e-4)


@pytest.mark.usefixtures("on_cpu")
def test_top_k_descends_without_a_reward_and_resumes_to_the_same_run(run, taught, tmp_path, capsys):
    settings = taught | TOP | {"reward.function": None, "train.steps": 8}
    unbroken = run(settings)
    assert unbroken.metrics[-1]["teacher/loss"] < 0.8 * unbroken.metrics[0]["teacher/loss"]
    assert "nothing was learnt" not in capsys.readouterr().err
    run(settings | {"train.steps": 3, "output_dir": tmp_path})
    swapped = dict(zip(TEACHERS, reversed(taught["algorithm.teacher"].values()), strict=True))
    with pytest.raises(BatonError, match=r"into another: algorithm\.teacher was"):
        run(settings | {"output_dir": tmp_path, "algorithm.teacher": swapped})
    run(settings | {"output_dir": tmp_path}).assert_is(unbroken)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.train": [*ROWS, {"prompt": "?", "data_source": "org/a.c"}]}, "mean org/a.b"),
        ({"algorithm.teacher_key": "topic"}, "has no topic"),
        ({"algorithm.teacher": {}}, "map values of a column"),
        ({"algorithm.teacher": dict.fromkeys(TEACHERS, "./no")}, r"teacher\[2\] is ./no"),
        ({"algorithm.teacher_estimator": "top_k"}, "teacher_in=loss"),
        (TOP | {"algorithm.teacher_estimator": "k1"}, "does not depend on the teacher"),
        (TOP | {"algorithm.teacher_top_k": 999}, "has only 263 tokens"),
        ({"algorithm.kl_loss_coef": 1}, "none in the reward"),
        ({"critic.optim.warmup": 1}, "Did you mean warmup_"),
        ({"critic.optim.eps": 0}, "critic.optim.eps cannot be 0"),
        ({"critic.optim": {"warmup_steps": 1, "warmup_ratio": 0.5}}, "Keep one"),
    ],
)
def test_mistake_is_named_before_any_step(run, taught, tmp_path, settings, cause):
    with pytest.raises(BatonError, match=cause):
        run(taught | settings | {"output_dir": tmp_path})
    assert not (tmp_path / "metrics.jsonl").exists()


def test_teachers_can_be_typed_with_paths_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("near").mkdir()
    typed = ["model.path=m", "data.train=d.csv", "algorithm.teacher={org/a.b: near, 2: org/far}"]
    teachers = load_config(None, typed).algorithm.teacher
    assert teachers == {"org/a.b": str(tmp_path / "near"), "2": "org/far"}


def test_top_k_makes_no_tensor_on_the_default_device(run, taught, monkeypatch):
    injection.train_with_meta_as_default_device(monkeypatch)
    (line,) = run(taught | TOP | {"train.steps": 1, "model.dtype": "bfloat16"}).metrics
    assert 0 < line["teacher/policy_mass"] < line["teacher/mass"] < 1


def test_planner_counts_each_teacher_once_and_their_likeliest_tokens(base, taught):
    def memory(teachers, more=None):
        chosen = taught | {"algorithm.teacher": dict(zip(TEACHERS, teachers, strict=True))}
        return injection.preview(injection.plan_of(base | chosen | (more or {}))).estimate.update

    first, second = taught["algorithm.teacher"].values()
    shared, apart = memory([first, first]), memory([first, second])
    assert apart.state - shared.state == sum(w.nbytes for w in TEACHERS["2"].parameters())
    few, many = (memory([first, first], TOP | {"algorithm.teacher_top_k": k}) for k in (1, 200))
    assert (
        many.total - few.total > 8 * 8 * 199 * 8
    )  # responses, tokens, k, and an id with its number


@pytest.mark.slow
def test_one_teacher_may_see_images_and_another_text_alone(run, tmp_path):
    policy, seeing = (vision.save(tmp_path / name, "qwen3_vl") for name in ("policy", "seeing"))
    net, processor = vision.load(seeing)
    for weight in net.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    net.save_pretrained(seeing)
    reading = tiny.model("qwen3", vocab_size=net.config.text_config.vocab_size)
    reading.save_pretrained(tmp_path / "reading")
    AutoTokenizer.from_pretrained(policy).save_pretrained(tmp_path / "reading")
    vision.picture(0).save(buffer := BytesIO(), "PNG")
    rows = [{"prompt": "What?", "image": buffer.getvalue(), "kind": "picture"}]
    rows += [{"prompt": "Say it.", "kind": "text"}]
    settings = {"model.path": policy, "data.train": rows, "algorithm.teacher_key": "kind"}
    settings |= {"reward.function": None, "train.steps": 1, "model.train_tower": True}
    teachers = {"picture": seeing, "text": tmp_path / "reading"}
    lines = run(settings | {"algorithm.teacher": teachers}).rollouts()
    parts = [{"type": "image", "image": vision.picture(0)}, {"type": "text", "text": "What?"}]
    shown = vision.inputs(processor, [{"role": "user", "content": parts}])
    assert {line["prompt"] == "Say it." for line in lines} == {False, True}
    for line in lines:
        if line["prompt"] == "Say it.":
            theirs = reference.logprobs(reading, line["prompt_ids"], line["response_ids"])
        else:
            theirs = vision.logprobs(net, shown, line["response_ids"])
        lead = theirs - torch.tensor(line["logprobs"])
        assert line["advantage"] == pytest.approx(lead.tolist(), abs=1e-4)
    assert run(settings | TOP | {"algorithm.teacher": teachers}).metrics[0]["optim/grad_norm"] > 0
    with pytest.raises(BatonError, match=r"has an image, but .*teacher\[picture\].* text only"):
        run(settings | {"algorithm.teacher": dict.fromkeys(teachers, teachers["text"])})


def test_kl_in_the_reward_and_another_in_the_loss(run, taught, model_path):
    settings = {"algorithm.reference": taught["algorithm.teacher"]["2"], "algorithm.kl_coef": 0.1}
    settings |= {"algorithm.kl_in": "reward", "algorithm.divide_by_std": False}
    settings |= {"algorithm.kl_loss_coef": 0.3, "algorithm.kl_loss_estimator": "k2"}
    result, model = run(SGD | settings), AutoModelForCausalLM.from_pretrained(model_path)
    lines, rewards, own, gaps = result.rollouts(), [], [], []
    for line in lines:
        ids = line["prompt_ids"], line["response_ids"]
        own.append(reference.logprobs(model, *ids))
        gaps.append(own[-1] - reference.logprobs(TEACHERS["2"], *ids).detach())
        rewards.append(line["reward"] - 0.1 * gaps[-1].sum().item())
    groups = torch.tensor(rewards).view(2, 4)
    advantages = (groups - groups.mean(1, keepdim=True)).flatten()
    gains = torch.cat([advantage * row for advantage, row in zip(advantages, own, strict=True)])
    assert_moved_by(result, model, (0.3 * torch.cat(gaps) ** 2 / 2 - gains).mean())


@pytest.mark.usefixtures("on_cpu")
def test_critic_has_a_schedule_of_its_own_also_over_a_resume(run, tmp_path):
    settings = {"algorithm.advantage": "gae", "train.steps": 4, "checkpoint.every": 2}
    settings |= {"optim.schedule": "linear", "optim.min_lr_ratio": 0.2, "critic.lr": 1e-3}
    settings |= {"critic.optim": {"schedule": "constant", "warmup_ratio": 0.5}}
    first = run(settings)
    rates = [(line["optim/lr"], line["critic/lr"]) for line in first.metrics]
    wanted = [(1e-2, 5e-4), (8e-3, 1e-3), (6e-3, 1e-3), (4e-3, 1e-3)]
    assert rates == [pytest.approx(pair) for pair in wanted]
    second = run(settings | {"checkpoint.resume": first.path / "checkpoints/global_step_2"})
    torch.testing.assert_close(second.weights, first.weights, atol=0, rtol=0)


def test_eps_is_added_to_adams_denominator(run, model_path):
    """In a first step, AdamW moves a weight by lr * g / (|g| + eps)."""
    start = AutoModelForCausalLM.from_pretrained(model_path).state_dict()
    plain, adam = run(SGD), run(SGD | {"optim.name": "adamw", "optim.eps": 0.1})
    gradient = {name: start[name] - weight for name, weight in plain.weights.items()}
    moved = {name: start[name] - weight for name, weight in adam.weights.items()}
    reference.assert_same(moved, {name: g / (g.abs() + 0.1) for name, g in gradient.items()})
