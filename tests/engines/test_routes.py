"""An engine's choices of experts. Of vLLM only the V2 runner tells them: see `test_vllm_v2.py`."""

import asyncio
import zlib

import engine_families as published
import injection
import numpy as np
import pytest
import routed
import torch
from engine_rig import ENGINES, ON_CPU, Rig, as_on_a_gpu, request
from transformers import AutoModelForCausalLM

import baton
from baton.engines.routes import routes_of
from baton.errors import ConfigError, TrainingError
from baton.records import StopReason

pytestmark = pytest.mark.skipif(not ON_CPU, reason="bfloat16 has near ties")


@pytest.fixture(params=[each for each in ENGINES if each.values != ("trtllm",)])
def name(request, tmp_path, monkeypatch):
    if request.param == "vllm":
        as_on_a_gpu(monkeypatch, tmp_path)
    return request.param


def assert_routes(stored, net, tokens):
    expected = routed.choices(net, tokens)
    found = torch.frombuffer(bytearray(stored), dtype=torch.int16).view(-1, *expected.shape[1:])
    assert found.sort().values.tolist() == expected.sort().values.tolist()


def test_routes_are_the_models_own_for_each_token_and_routed_layer(name, tmp_path):
    settings = published.save(tmp_path / "model", "glm4_moe")  # its first layer has no router
    rig = Rig(name, tmp_path / "unused", model=settings, wants_routes=True)

    async def checked(asked):
        completion = await rig.checked(asked)
        assert_routes(completion.routes, rig.net, asked.prompt_ids + completion.token_ids[:-1])
        return completion

    async def run():
        first = request(range(10, 80), max_tokens=3, wants_routes=True)
        for seed in range(2):  # no route of older weights stays in the cache
            await rig.update(published.trained(settings, seed))
            turn, _ = await asyncio.gather(checked(first), checked(first))
            later = [*first.prompt_ids, *turn.token_ids, *range(100, 140)]  # partly cached
            stop = frozenset(turn.token_ids[1:2])  # with the next pass under way
            await checked(request(later, max_tokens=2, wants_routes=True))
            await checked(request(first.prompt_ids, stop_ids=stop, wants_routes=True))
        flying = asyncio.create_task(checked(request(max_tokens=1000, wants_routes=True)))
        await asyncio.sleep(0)
        assert not (await rig.checked(request(max_tokens=3))).routes
        await rig.engine.sleep()
        assert (await flying).stop_reason == StopReason.ABORT

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()


@pytest.mark.parametrize(
    ("told", "fault"),
    [([[[0, 1]]], "for 1 of 2 tokens"), ([[[0, 1]], [[0, 0]]], "one expert twice")],
)
def test_routes_that_the_engine_did_not_record_are_refused(told, fault):
    with pytest.raises(TrainingError, match=fault):
        routes_of(np.array(told), passed=2, layers=[0])


@pytest.mark.vllm
def test_runner_that_tells_no_routes_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"train\.replay_routing is true, but vLLM tells"):
        Rig("vllm", tmp_path, "experts", wants_routes=True)


async def agent(chat):
    for _ in range(2):
        await chat.generate(max_tokens=2)
        chat.add({"role": "user", "content": "More"})


@pytest.mark.timeout(600)
def test_learner_replays_the_routes_of_each_turn(name, tmp_path, monkeypatch):
    seen = injection.record_trained_examples(monkeypatch)
    model = published.save(tmp_path / "model", "glm4_moe")
    settings = {
        "model.path": model.path,
        "data.train": [{"prompt": "Go."}],
        "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
        "reward.workers": 0,
        "rollout": {"engine": name, "agent": agent, "group_size": 2, "max_response_tokens": 40},
        "train": {"replay_routing": True, "prompts_per_step": 1, "steps": 2},
        "optim.lr": 1e-3,
        "output_dir": str(tmp_path / "run"),
    }
    metrics = baton.train(settings).metrics
    assert [line["routing/tokens_differ"] for line in metrics] == [0, 0]
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-4
    net = AutoModelForCausalLM.from_pretrained(model.path)
    assert len(seen[0]) == 2
    for example in seen[0]:
        assert 0 in example.response_mask
        assert_routes(example.routes, net, example.prompt_ids + example.response_ids[:-1])
