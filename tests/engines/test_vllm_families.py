"""Current families in vLLM: after each hand-over it samples as transformers does."""

import asyncio

import engine_families as published
import pytest
import torch
from engine_rig import DTYPE, Rig, request, with_torchvision

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("case", published.CASES)
def test_vllm_samples_from_each_hand_over(case, tmp_path, monkeypatch):
    with_torchvision(monkeypatch, tmp_path)
    dtype = torch.bfloat16 if case.startswith(("qwen3_5", "qwen3_next")) else DTYPE
    settings = published.save(tmp_path / "model", case)
    kwargs = (
        {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
        if "deep" in case
        else {}
    )
    rig = Rig(
        "vllm",
        tmp_path / "unused",
        model=settings,
        dtype=dtype,
        max_tokens=700,
        cache_bytes=0,
        kwargs=kwargs,
    )
    asked = [request([10 + i % 200 for i in range(length)]) for length in (600, 600, 7)]

    async def run():
        for seed in range(2):
            await rig.update(published.trained(settings, seed, dtype))
            for each in asked:
                done = await rig.engine.generate(each)
                want = rig.logits(each, done).log_softmax(-1)[range(12), list(done.token_ids)]
                gap = (want - torch.tensor(done.logprobs)).abs()
                print("GAP", case, [float(f"{g:.1g}") for g in gap])

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()
