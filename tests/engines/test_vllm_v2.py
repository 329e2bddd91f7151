"""vLLM as it runs on a GPU: the V2 model runner with async scheduling.

On a CPU, that runner's kernels go through Triton's interpreter, which is too slow for the whole
contract.
"""

import asyncio
import re
from dataclasses import replace

import pytest
import torch
from engine_rig import ON_CPU, TOLERANCE, Rig, as_on_a_gpu, request

from baton.records import StopReason

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("v2")


@pytest.fixture(scope="module")
def rig(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATON_ENGINE_LOG", str(folder / "log"))
        as_on_a_gpu(patch, folder)
        rig = Rig("vllm", folder / "model")
    try:
        asyncio.run(rig.update())
        yield rig
    finally:
        rig.engine.close()


async def together(rig, asked):
    return await asyncio.gather(*map(rig.checked, asked))


def test_vllm_keeps_its_runner_and_gets_the_batch_limits_of_the_device(rig, folder):
    log = (folder / "log").read_text()
    assert "Using V2 Model Runner" in log
    assert int(re.search(r"max_num_batched_tokens=(\d+)", log)[1]) > 2048  # which is the fallback


def test_logprobs_follow_the_temperature_and_precede_any_cut(rig):
    cuts = [{}, {"top_p": 0.5}, {"top_k": 3}, {"top_k": 20, "top_p": 0.8}]
    asked = [request(temperature=t, max_tokens=3, **cut) for t in (0, 0.5, 1.5) for cut in cuts]
    for each, completion in zip(asked, asyncio.run(together(rig, asked)), strict=True):
        logits = rig.logits(each, completion) / (each.temperature or 1)
        better = logits > logits[range(3), list(completion.token_ids)][:, None] + TOLERANCE
        assert better.sum(-1).max() < (1 if each.temperature == 0 else each.top_k or torch.inf)
        assert (logits.softmax(-1) * better).sum(-1).max() < each.top_p


def test_draws_follow_the_tempered_distribution(rig):
    asked = [request([10, 11], temperature=0.4, max_tokens=1, seed=seed) for seed in range(200)]
    completions = asyncio.run(together(rig, asked))
    logprobs = (rig.logits(asked[0], completions[0])[0] / 0.4).log_softmax(-1)
    mean = (logprobs.exp() * logprobs).sum()
    error = ((logprobs.exp() * (logprobs - mean) ** 2).sum() / len(asked)).sqrt()
    found = logprobs[[each.token_ids[0] for each in completions]].mean()
    assert abs(found - mean) < 4 * error
    for wrong in (0.4, 1 / 0.4):  # tempered never, or twice
        assert abs(((logprobs * wrong).softmax(-1) * logprobs).sum() - mean) > 8 * error


def test_aborted_response_goes_on_with_the_draws_of_an_unbroken_one(rig):
    asked = request(max_tokens=1000, temperature=0.8, seed=2**64 - 1)  # as int64, that is -1

    async def run():
        flying = asyncio.create_task(rig.checked(asked))
        await asyncio.sleep(0)
        await rig.checked(request(max_tokens=3))  # the other has had as long
        await rig.engine.sleep()  # with a batch queued
        part = await flying
        assert part.token_ids
        assert part.stop_reason == StopReason.ABORT
        await rig.engine.wake(rig.version)
        short = replace(asked, max_tokens=len(part.token_ids) + 4)
        return part, *await together(rig, [short.after(part), short])

    part, rest, unbroken = asyncio.run(run())
    if ON_CPU:  # bfloat16 has near ties
        assert part.token_ids + rest.token_ids == unbroken.token_ids


def test_no_batch_that_was_queued_outlives_an_update(rig):
    async def run():
        free = await rig.checked(request(max_tokens=4))
        stop = free.token_ids[1]  # the next token is under way when this one is seen
        stopped = await rig.checked(request(stop_ids=frozenset([stop])))
        assert stopped.token_ids == free.token_ids[: free.token_ids.index(stop) + 1]
        await rig.update()
        assert (await rig.checked(request(max_tokens=4))).logprobs != free.logprobs

    asyncio.run(run())
