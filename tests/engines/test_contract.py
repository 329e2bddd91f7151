"""What every engine promises, against transformers on the same weights."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from engine_rig import ENGINES, MAX_TOKENS, ON_CPU, TOLERANCE, Rig, request, running

from baton.errors import ConfigError, SyncError
from baton.records import StopReason
from baton.sampler.sampling import sample_tokens

LONG = request(max_tokens=MAX_TOKENS - 100)


@pytest.fixture(scope="module", params=ENGINES)
def name(request):
    return request.param


@pytest.fixture(
    scope="module",
    params=[("tied", 1), ("untied", 2), ("experts", 1)],
    ids="{0[0]}-tp{0[1]}".format,
)
def started(name, request, tmp_path_factory):
    if name == "trtllm" and ON_CPU:
        pytest.skip("needs an accelerator")
    rig = Rig(name, tmp_path_factory.mktemp("model"), *request.param)
    try:
        with pytest.raises(RuntimeError, match="asleep"):
            asyncio.run(rig.engine.generate(LONG))
        with pytest.raises(SyncError, match="not loaded"):
            asyncio.run(rig.engine.wake(0))
        yield rig
    finally:
        rig.engine.close()
    assert rig.processes
    assert not running(rig.processes)


@pytest.fixture
def rig(started):
    asyncio.run(started.update())
    return started


def on_loop(test):
    def run(rig):
        asyncio.run(test(rig))

    return run


@on_loop
async def test_logprobs_follow_the_temperature_and_precede_any_cut(rig):
    cuts = [{}, {"top_p": 0.5}, {"top_k": 3}, {"top_k": 20, "top_p": 0.8}]
    asked = [request(temperature=t, **cut) for t in (0, 0.5, 1, 1.5) for cut in cuts]
    results = await asyncio.gather(*map(rig.engine.generate, asked), return_exceptions=True)
    for each, completion in zip(asked, results, strict=True):
        if isinstance(completion, ConfigError) and rig.name != "vllm":
            assert (each.temperature, each.top_p, each.top_k) != (1, 1, None)
            continue
        rig.check(each, completion)
        assert (len(completion.token_ids), completion.stop_reason) == (12, StopReason.LENGTH)
        logits = rig.logits(each, completion) / (each.temperature or 1)
        better = logits > logits[range(12), list(completion.token_ids)][:, None] + TOLERANCE
        assert better.sum(-1).max() < (1 if each.temperature == 0 else each.top_k or torch.inf)
        assert (logits.softmax(-1) * better).sum(-1).max() < each.top_p


@on_loop
async def test_seed_alone_decides_the_draws(rig):
    asked = [request(seed=seed) for seed in range(6)]
    together = await asyncio.gather(*map(rig.checked, asked))
    assert len({completion.token_ids for completion in together}) == 6
    assert (await rig.checked(asked[3])).token_ids[:3] == together[3].token_ids[:3]


@on_loop
async def test_vllm_draws_what_the_native_sampler_would(rig):
    if rig.name != "vllm" or not ON_CPU:
        pytest.skip("other engines have their own generators, as vLLM has on a GPU")
    # Together they outgrow the cache, so one is put back and computed again.
    settings = {"temperature": 0.7, "top_p": 0.9, "sampled": 5, "max_tokens": 40}
    batch = [request([10 + seed] * 990, seed=seed, **settings) for seed in range(4)]
    for asked, completion in zip(
        batch, await asyncio.gather(*map(rig.checked, batch)), strict=True
    ):
        tokens, _ = sample_tokens(rig.logits(asked, completion), [asked] * 40, range(5, 45))
        assert completion.token_ids == tuple(tokens)


@on_loop
async def test_only_the_requests_stop_ids_end_a_response(rig):
    free = await rig.checked(request(max_tokens=60))
    assert len(free.token_ids) == 60  # past the ids in the model's generation config
    stop = free.token_ids[4]
    end = free.token_ids.index(stop) + 1
    for room in (60, end):
        stopped = await rig.checked(request(max_tokens=room, stop_ids=frozenset([stop])))
        assert (stopped.token_ids, stopped.stop_reason) == (free.token_ids[:end], StopReason.STOP)


@on_loop
async def test_aborted_response_is_returned_and_continues_under_new_weights(rig):
    flying = [asyncio.create_task(rig.checked(replace(LONG, seed=seed))) for seed in range(3)]
    await asyncio.sleep(0)
    await rig.checked(request())  # the others have had as long
    await rig.engine.abort()
    parts = await asyncio.gather(*flying)
    assert {part.stop_reason for part in parts} == {StopReason.ABORT}
    assert all(0 < len(part.token_ids) < LONG.max_tokens for part in parts)
    await rig.update()
    so_far = parts[0].token_ids
    rest = await rig.checked(request(LONG.prompt_ids + so_far, seed=0, sampled=len(so_far)))
    assert len(rest.token_ids) == 12


@on_loop
async def test_request_aborted_at_once_returns_too(rig):
    flying = asyncio.create_task(rig.checked(LONG))
    await asyncio.sleep(0)
    await rig.engine.abort()
    assert (await flying).stop_reason == StopReason.ABORT


def stepping_seconds(host):
    """The CPU time of its main thread. Gloo's threads poll even while nothing runs."""
    (main,) = (thread for thread in host.threads() if thread.id == host.pid)
    return main.user_time + main.system_time


@on_loop
async def test_cancelled_request_stops_costing_time(rig):
    flying = [asyncio.create_task(rig.engine.generate(replace(LONG, seed=s))) for s in range(8)]
    await rig.checked(request())
    for task in flying:
        task.cancel()
    await asyncio.wait(flying)
    await rig.checked(request(max_tokens=1))
    if rig.name == "vllm":  # its host steps the engine for as long as any request is left
        time.sleep(0.2)
        before = stepping_seconds(rig.host)
        time.sleep(2)
        assert stepping_seconds(rig.host) - before < 0.02 * 2


def test_idle_sglang_spins_on_no_core_opens_no_public_port_and_can_leave_no_file(started):
    if started.name != "sglang":
        pytest.skip("baton sets this for no other engine")
    processes = running(started.processes)
    before = sum(map(stepping_seconds, processes))
    time.sleep(1)
    assert sum(map(stepping_seconds, processes)) - before < 0.1
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    shared = {m.path for p in processes for m in p.memory_maps() if "/dev/shm/sgl" in m.path}
    assert shared and not any(Path(path).exists() for path in shared)


@on_loop
async def test_no_weights_or_cached_prefix_outlive_an_update(rig):
    asked = request([10 + i % 200 for i in range(600)])  # several blocks of any engine's cache
    for _ in range(2):
        before = await rig.checked(asked)
        await rig.checked(asked)
        await rig.update()
        assert (await rig.checked(asked)).logprobs != before.logprobs


@on_loop
async def test_waking_without_an_update_keeps_the_weights(rig):
    rig.version += 1
    await rig.engine.wake(rig.version)
    await rig.checked(request())
    await rig.engine.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        await rig.engine.generate(request())
    await rig.engine.wake(rig.version)
    await rig.checked(request())


@on_loop
async def test_half_loaded_engine_serves_nothing_until_it_is_whole(rig):
    await rig.send(keep=lambda name: "1.self_attn.k_proj.weight" not in name)
    for _ in range(2):
        with pytest.raises(SyncError, match=r"layers\.1\.self_attn\.k_proj\.weight"):
            await rig.engine.wake(rig.version)
    with pytest.raises(RuntimeError, match="asleep"):
        await rig.engine.generate(request())
    await rig.update()
    await rig.checked(request())


@on_loop
async def test_unknown_name_or_shape_is_refused(rig):
    await rig.engine.begin()
    with pytest.raises(SyncError, match=r"Did you mean model\.norm\.weight"):
        await rig.engine.load([("module.model.norm.weight", torch.ones(256))])
    with pytest.raises(SyncError, match=r"shape \[64\]"):
        await rig.engine.load([("model.norm.weight", torch.ones(64))])


@on_loop
async def test_request_may_fill_the_context_but_not_exceed_it(rig):
    prompt = [10 + i % 200 for i in range(MAX_TOKENS - 3)]
    assert (await rig.checked(request(prompt, max_tokens=3))).stop_reason == StopReason.LENGTH
    with pytest.raises(ConfigError, match=f"started for {MAX_TOKENS}"):
        await rig.engine.generate(request(prompt, max_tokens=4))
