"""Current families in SGLang: after each hand-over it samples as transformers does."""

import asyncio

import engine_families
import pytest
from engine_rig import DTYPE, Rig, request

pytestmark = [pytest.mark.sglang, pytest.mark.slow]


@pytest.mark.parametrize("case", ["gemma3", "mistral3", "qwen2_5_vl"])
def test_sglang_samples_from_each_hand_over(case, tmp_path):
    model = engine_families.save(tmp_path / "model", case)
    rig = Rig("sglang", tmp_path / "unused", model=model, max_tokens=700)

    async def run():
        for seed in range(2):
            await rig.update(engine_families.trained(model, seed, DTYPE))
            for length in (600, 600, 7):
                await rig.checked(request([10 + i % 200 for i in range(length)]))

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()
