"""Current families in vLLM: after each hand-over it samples as transformers does."""

import asyncio
import zlib

import engine_families
import pytest
import torch
from engine_rig import DTYPE, ON_CPU, Rig, request, with_torchvision

import baton
from baton.engines.hosted import HostedEngine
from baton.errors import SyncError

pytestmark = pytest.mark.vllm

QUANTIZED = ("gpt_oss", "deepseek_v3")  # in MXFP4 and in FP8
ONLY_BFLOAT16 = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.fixture(autouse=True)
def torchvision(monkeypatch, tmp_path):
    with_torchvision(monkeypatch, tmp_path)


@pytest.mark.parametrize("case", engine_families.CASES)
def test_vllm_samples_from_each_hand_over(case, tmp_path):
    if ON_CPU and case == "nemotron_h_moe":
        pytest.skip("vLLM has experts without a gate on a GPU only")
    dtype = torch.bfloat16 if case in ONLY_BFLOAT16 else DTYPE
    model = engine_families.save(tmp_path / "model", case, quantized=case in QUANTIZED)
    # Its scan for a CPU gives no states from within a prompt.
    kwargs = {"enable_prefix_caching": False} if ON_CPU and case == "nemotron_h" else {}
    sizes = {"dtype": dtype, "max_tokens": 700, "cache_bytes": 0}
    rig = Rig("vllm", tmp_path / "unused", model=model, kwargs=kwargs, **sizes)
    asked = [request([10 + i % 200 for i in range(length)]) for length in (600, 600, 7)]

    async def gaps():
        for each in asked:
            done = await rig.engine.generate(each)
            expected = rig.logits(each, done).log_softmax(-1)[range(12), list(done.token_ids)]
            yield (expected - torch.tensor(done.logprobs)).abs()

    async def run():
        for seed in range(2):
            await rig.update(engine_families.trained(model, seed, dtype))
            found = torch.cat([gap async for gap in gaps()])
            assert found.max() < 1e-4 if dtype == torch.float32 else found.mean() < 0.05

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()


def test_vllm_misses_a_buffer_that_transformers_does_not_know(tmp_path, monkeypatch):
    model = engine_families.save(tmp_path / "model", "gemma4")
    monkeypatch.setattr("baton.model.handover._is_stored", lambda *_: False)
    rig = Rig("vllm", tmp_path / "unused", model=model)
    try:
        with pytest.raises(SyncError, match=r"4 of the engine's .* not loaded, .*layer_scalar"):
            asyncio.run(rig.update(engine_families.trained(model, 0)))
    finally:
        rig.engine.close()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("case", "targets", "is_merged"),
    [
        ("gemma4", ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"], False),
        ("gemma4_moe", ["all-linear", "experts"], True),
        ("qwen3_5", ["q_proj", "v_proj", "gate_proj"], False),
    ],
)
def test_run_hands_its_adapter_over(case, targets, is_merged, tmp_path, monkeypatch):
    names, load = [], HostedEngine.load

    async def note(engine, weights):
        names.extend(name for name, _ in weights)
        await load(engine, weights)

    monkeypatch.setattr(HostedEngine, "load", note)
    is_exact = ON_CPU and case not in ONLY_BFLOAT16
    settings = {
        "model.path": engine_families.save(tmp_path / "model", case).path,
        "model.dtype": "float32" if is_exact else "bfloat16",
        "model.lora_rank": 4,
        "model.lora_targets": targets,
        "data.train": [{"prompt": "Go."}, {"prompt": "Go on."}],
        "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
        "reward.workers": 0,
        "rollout": {"engine": "vllm", "group_size": 4, "max_response_tokens": 8},
        "train": {"prompts_per_step": 2, "steps": 3},
        "algorithm.kl_coef": 1e-3,
        "optim.lr": 0.03,
        "output_dir": str(tmp_path / "run"),
    }
    last = baton.train(settings).metrics[-1]
    assert last["kl/mean"] > 0.01  # so the base model would have shown in the gap
    assert last["logprob_gap/max"] < 1e-4 if is_exact else last["logprob_gap/mean"] < 0.02
    assert (sum(name.endswith(".embed_tokens.weight") for name in names) > 1) == is_merged
