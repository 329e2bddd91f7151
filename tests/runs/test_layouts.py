"""Whole runs with tensor, sequence and expert parallelism, and with a mixture's routing."""

import asyncio

import injection
import pytest
import routed
import tiny
import torch
from transformers import AutoModelForCausalLM

import baton
from baton.errors import ConfigError

MIXTURE = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
SETTINGS = {"recipe": "ppo", "critic.lr": 1e-3, "optim.lr": 1e-3, "checkpoint.every": 1}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return {"model.path": tiny.save(tmp_path_factory.mktemp("mixture"), MIXTURE)}


def ray(trainers, **sizes):
    keys = {f"{axis}_parallel": size for axis, size in sizes.items()}
    return {"cluster": {"runtime": "ray", "address": "local", "trainers": trainers, **keys}}


def assert_same_run(result, expected, step=3):
    for name in ("response_ids", "reward"):
        assert [r[name] for r in result.rollouts(step)] == [
            r[name] for r in expected.rollouts(step)
        ]
    torch.testing.assert_close(result.weights, expected.weights, atol=1e-4, rtol=0)
    for name in ("optim/grad_norm", "critic/grad_norm", "critic/loss", "kl/mean"):
        assert result.metrics[-1][name] == pytest.approx(expected.metrics[-1][name], rel=1e-3)
    assert result.metrics[-1]["logprob_gap/max"] < 1e-4


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_mixture", [False, True], ids=["dense", "mixture"])
def test_checkpoint_of_one_layout_resumes_on_another_and_on_local(
    run, mixture, tmp_path, is_mixture
):
    settings = SETTINGS | {"train.steps": 3, "train.replay_routing": is_mixture}
    settings |= (
        mixture
        if is_mixture
        else {"model.path": tiny.save(tmp_path, tiny.model(tie_word_embeddings=True))}
    )
    first = ray(4, tensor=2, expert=2) if is_mixture else ray(4, tensor=2)
    other = ray(2, expert=2) if is_mixture else ray(2, tensor=2)
    local, split = run(settings), run(settings | first | {"train.offload": True})
    assert_same_run(split, local)
    saved = {"checkpoint.resume": split.path / "checkpoints/global_step_1"}
    assert_same_run(run(settings | saved), local)
    assert_same_run(run(settings | saved | other | {"cluster.colocate": False}), local)


@pytest.mark.cluster
@pytest.mark.timeout(900)
def test_adapter_on_a_split_model_reaches_an_engine_and_the_export(run, request):
    engine = f"{request.path.with_name('own_engine.py')}:Engine"
    settings = SETTINGS | {"train.steps": 3, "model.lora_rank": 3, "rollout.engine": engine}
    settings |= {"rollout.engine_kwargs.devices": 1, "optim.name": "sgd", "optim.lr": 0.3}
    assert_same_run(run(settings | ray(4, tensor=2, sequence=2)), run(settings))


@pytest.mark.cluster
def test_sft_on_a_split_model(model_path, tmp_path, result_at):
    rows = [{"prompt": f"Say {n}.", "answer": str(n) * n} for n in range(1, 7)]
    config = {"model.path": model_path, "data.train": rows, "data.val": rows, "train.steps": 2}
    local, split = (
        baton.sft(config | layout | {"optim.lr": 1e-2, "output_dir": tmp_path / str(n)}).metrics[-1]
        for n, layout in enumerate([{}, ray(2, sequence=2)])
    )
    for name in ("loss", "val/loss"):
        assert split[name] == pytest.approx(local[name], rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (ray(4, tensor=4), "its 2 key-value heads do not divide among 4 ranks"),
        (ray(8, tensor=2, sequence=4), "its 4 attention heads do not divide among 8 ranks"),
        (ray(6, sequence=4), r"their product, 4, does not divide cluster.trainers \(6\)"),
        (ray(4, expert=2), "no mixture of experts"),
    ],
)
def test_layout_that_cannot_work_is_refused_with_those_that_would(run, layout, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        run(layout)
    assert "\n  cluster.tensor_parallel=2\n" in f"{refusal.value}\n"
    assert "cluster.tensor_parallel=4" not in str(refusal.value).partition("these would")[2]


def test_each_model_of_a_run_must_fit_the_layout(run, mixture, tmp_path):
    with pytest.raises(ConfigError, match="its 4 experts do not divide among 3 ranks"):
        run(mixture | ray(3, expert=3))
    teacher = tiny.save(tmp_path, tiny.model("bloom"))
    with pytest.raises(ConfigError, match=r"algorithm.teacher, the fast path does not cover"):
        run(ray(2, sequence=2) | {"algorithm.teacher": teacher})


def test_loading_counts_as_progress(run, monkeypatch):
    reports = injection.record_progress_of_loading(monkeypatch)
    result = run({"train.steps": 1})
    assert reports["weights"] >= len(result.weights)
    assert reports["probe"] >= tiny.SIZES["num_hidden_layers"]


async def agent(chat):
    for _ in range(2):
        await chat.generate(max_tokens=20, stop=list("aeiou"))
        await asyncio.sleep(0.01)
        chat.add({"role": "user", "content": "More"})


@pytest.mark.parametrize(
    "settings",
    [{}, {"rollout.agent": agent, "rollout.max_response_tokens": 60, "rollout.cache_mb": 0.03}],
    ids=["one turn", "agent"],
)
@pytest.mark.usefixtures("on_cpu")
def test_learner_gets_the_experts_that_the_sampler_chose(run, mixture, monkeypatch, settings):
    seen = injection.record_trained_examples(monkeypatch)
    result = run(mixture | settings | {"train.replay_routing": True})
    model = AutoModelForCausalLM.from_pretrained(mixture["model.path"])
    for example in seen[0]:
        expected = routed.stored(
            routed.choices(model, example.prompt_ids + example.response_ids[:-1])
        )
        assert example.routes[: len(expected)] == expected
    assert [line["routing/tokens_differ"] for line in result.metrics] == [0, 0]


def test_rounding_routes_some_tokens_elsewhere_and_a_lag_more(run, mixture):
    settings = mixture | {"train.prompts_per_step": 6, "rollout.group_size": 8}
    fresh = run(settings | {"model.dtype": "bfloat16"}).metrics[-1]
    stale = run(settings | {"rollout.max_lag": 1, "train.replay_routing": True}).metrics[-1]
    assert fresh["routing/tokens_differ"] < 0.1 < stale["routing/tokens_differ"]
