"""Whole runs with agents."""

import asyncio
import random
import runpy
import shutil
import signal
import zlib

import injection
import openai
import pytest
import torch
from parts import tree_size
from plain_update import SGD, assert_update_is_plain

from baton.cli.launch import launch
from baton.config import load_config
from baton.model import Policy

LONG = {"rollout.max_response_tokens": 120}


async def three_turns(chat):
    for turn in range(3):
        reply = await chat.generate(max_tokens=3 + turn)
        chat.add({"role": "user", "content": "no" * (1 + zlib.crc32(reply.text.encode()) % 3)})


async def forgetful(chat):
    """Some episodes have one sequence, and some up to three."""
    for turn in range(3):
        reply = await chat.generate(max_tokens=3 + turn)
        if reply.token_ids[0] % 2:
            chat.messages = chat.messages[:1]
        chat.add({"role": "user", "content": f"Try {turn}"})


async def waiting(chat):
    for _ in range(3):
        await chat.generate(max_tokens=6)
        await asyncio.sleep(random.random() / 50)
        chat.add({"role": "user", "content": "More"})


@pytest.mark.parametrize("micro_batch_tokens", [40, 4000])
@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean"])
@pytest.mark.parametrize("agent", [three_turns, forgetful])
def test_update_equals_the_plain_reference(run, model_path, agent, aggregation, micro_batch_tokens):
    settings = {"rollout.agent": agent, "algorithm.aggregation": aggregation}
    result = run(SGD | LONG | settings | {"train.micro_batch_tokens": micro_batch_tokens})
    lines, (metrics,) = result.rollouts(), result.metrics
    assert {line["turns"] for line in lines} == {3}
    assert len({len(line["restarts"]) for line in lines}) == (3 if agent is forgetful else 1)
    assert metrics["tokens/response"] == sum(sum(line["response_mask"]) for line in lines)
    assert_update_is_plain(result, model_path, aggregation)


@pytest.mark.cluster
@pytest.mark.parametrize("layout", [{}, {"trainers": 1, "samplers": 2, "colocate": False}])
def test_episodes_on_several_workers_give_the_plain_update(run, model_path, layout):
    settings = {"rollout.agent": forgetful, "algorithm.aggregation": "seq-mean-token-mean"}
    cluster = {"cluster": {"runtime": "ray", "trainers": 2, **layout}}
    assert_update_is_plain(run(SGD | LONG | settings | cluster), model_path, "seq-mean-token-mean")


@pytest.mark.usefixtures("on_cpu")
def test_each_token_passes_through_the_model_once_in_each_phase(run, monkeypatch, tune):
    passed, embed = {True: 0, False: 0}, torch.nn.Embedding.forward

    def counting(self, tokens):
        ids = tuple(tokens.flatten().tolist())
        passed[torch.is_grad_enabled()] += len(ids) * (ids not in probes)
        return embed(self, tokens)

    probes = set()
    probe = Policy.probe
    monkeypatch.setattr(Policy, "probe", lambda *a: probes.add(ids := probe(*a)) or ids)
    monkeypatch.setattr(torch.nn.Embedding, "forward", counting)
    tune(draft_rows=0)  # a wrong draft is no token of the episode
    injection.before_first_step(monkeypatch, lambda: passed.update({0: 0, 1: 0}))
    lines = run(SGD | LONG | {"rollout.agent": waiting}).rollouts()
    wholes = [line["prompt_ids"] + line["response_ids"][:-1] for line in lines]
    prompts = [line["prompt_ids"] for line in lines]
    assert passed[True] == tree_size(wholes)
    # Siblings that happen to sample the same token each decode it.
    once = tree_size(prompts) + sum(len(line["response_ids"]) - 1 for line in lines)
    assert tree_size(wholes) <= passed[False] <= once


@pytest.mark.usefixtures("on_cpu")
def test_timing_and_a_small_cache_change_no_token(run):
    def tokens(settings):
        lines = run(LONG | {"rollout.agent": waiting} | settings).rollouts(2)
        return [line["response_ids"] for line in lines]

    assert tokens({}) == tokens({"rollout.cache_mb": 0.04})


@pytest.mark.usefixtures("on_cpu")
def test_single_turn_is_the_trivial_agent(run):
    async def agent(chat):
        await chat.generate()

    torch.testing.assert_close(run({"rollout.agent": agent}).weights, run().weights)


@pytest.mark.parametrize("advantage", ["gae", "reinforce_plus_plus", "optimal_token_baseline"])
def test_token_advantages_and_references_follow_every_sequence(run, advantage):
    settings = {"rollout.agent": forgetful, "algorithm.advantage": advantage}
    result = run(LONG | settings | {"algorithm.kl_coef": 0.1})
    assert result.metrics[0]["kl/mean"] == pytest.approx(0, abs=1e-6)
    for line in result.rollouts(2):
        assert not any(
            a for a, m in zip(line["advantage"], line["response_mask"], strict=True) if not m
        )


@pytest.mark.usefixtures("on_cpu")
def test_run_with_an_agent_resumes_bit_for_bit(run, base, tmp_path):
    settings = LONG | {"rollout.agent": forgetful, "data.val": base["data.train"][:2]}
    settings |= {"train.eval_every": 1}
    run(settings | {"output_dir": tmp_path})
    resumed = run(settings | {"output_dir": tmp_path, "train.steps": 4})
    resumed.assert_is(run(settings | {"train.steps": 4}))


def test_episodes_outlive_hand_overs_with_a_lag(run, base):
    settings = {"rollout.agent": waiting, "rollout.max_lag": 1, "train.steps": 4}
    result = run(LONG | settings | {"data.val": base["data.train"][:2], "train.eval_every": 1})
    assert max(line.get("lag/max", 0) for line in result.metrics) == 1
    assert {line["turns"] for line in result.rollouts(4)} == {3}


def test_sigterm_lets_agents_in_flight_clean_up(run):
    begun, cleaned = [], []

    async def agent(chat):
        await chat.generate(max_tokens=2)
        try:
            begun.append(chat)
            if len(begun) == 8:
                signal.raise_signal(signal.SIGTERM)
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(chat)

    with pytest.raises(SystemExit, match="143"):
        run({"rollout.agent": agent})
    assert len(cleaned) == 8


def test_agent_of_the_openai_client_learns(run):
    async def agent(endpoint, prompt):
        messages, letters = [{"role": "user", "content": prompt}], 0
        async with openai.AsyncOpenAI(
            base_url=endpoint.base_url,
            api_key=endpoint.api_key,
            http_client=openai.DefaultAsyncHttpxClient(verify=False),  # certificates load slowly
        ) as client:
            for _ in range(2):
                reply = await client.chat.completions.create(
                    model=endpoint.model, messages=messages, max_tokens=6
                )
                messages += [reply.choices[0].message, {"role": "user", "content": "More"}]
                letters += sum(
                    c in "abcdefghijklmnopqrstuvwxyz" for c in messages[-2].content or ""
                )
        return letters

    settings = {"rollout.agent": agent, "reward.function": None, "rollout.group_size": 8}
    metrics = run(LONG | settings | {"train.steps": 10, "optim.lr": 0.02}).metrics
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 3
    assert max(line["agent/restarts"] for line in metrics) == 0


def test_calculator_example_trains(base, tmp_path, request):
    folder = shutil.copytree(request.config.rootpath / "examples/calculator", tmp_path / "example")
    runpy.run_path(str(folder / "calculator.py"), run_name="__main__")
    keys = [f"model.path={base['model.path']}", f"output_dir={tmp_path / 'run'}", "train.steps=1"]
    keys += ["data.val=null", "rollout.max_response_tokens=4", "reward.workers=0"]
    (metrics,) = launch(load_config(folder / "config.yaml", keys)).history
    assert (metrics["turns/max"], metrics["tools/calls"]) == (1, 0)
