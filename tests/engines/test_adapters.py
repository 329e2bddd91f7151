"""A LoRA adapter reaches an engine as an adapter, or else merged into the weights."""

import asyncio
from copy import deepcopy

import mixtures
import pytest
import tiny
import torch
from engine_rig import DTYPE, ON_CPU, Rig, as_on_a_gpu, model, request

from baton.config import ModelConfig
from baton.engines.adapters import AdapterLayout, AdapterSplitter
from baton.errors import SyncError
from baton.model import lora
from baton.model.handover import handed_over

RANK, ALPHA = 3, 7.0


def layout_of(base, targets=None):
    layers = lora.targets(base, ModelConfig(path="base", lora_rank=RANK, lora_targets=targets))
    return AdapterLayout(RANK, ALPHA, {n: lora.layer_shape(base, n) for n in layers})


def adapted(base, layout, seed, size=0.05):
    net, generator = deepcopy(base), torch.Generator().manual_seed(seed)
    lora.inject(net, list(layout.shapes), RANK, ALPHA, "base")
    for name, weight in net.named_parameters():
        if ".lora_" in name:
            scale = size if ".lora_B" in name else 0.05
            weight.data.copy_((torch.randn(weight.shape, generator=generator) * scale).to(DTYPE))
    return net


def sent_by(net):
    return [(name, weight.detach()) for name, weight in handed_over(net).items()]


async def update(rig, layout, net, *, with_base, dtype=DTYPE):
    rig.net, rig.version = net, rig.version + 1
    splitter = AdapterSplitter(net_without(net), layout, dtype, merges=not rig.engine.takes_adapter)
    base = splitter.split((name, weight.to(dtype)) for name, weight in sent_by(net))
    await rig.engine.sleep(update_follows=True)
    await rig.engine.begin()
    if with_base:
        await rig.engine.load(base)
    if rig.engine.takes_adapter:
        await rig.engine.load_adapter(splitter.take_factors())
    await rig.engine.wake(rig.version)


def net_without(net):
    with torch.device("meta"):
        return type(net)(net.config)


# With biases, with transposed weights, and with experts in each of their layouts.
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "glm4_moe", "gpt_oss", "nemotron_h"])
def test_merged_weights_compute_what_the_adapter_does(kind):
    base = tiny.model(kind, **mixtures.SETTINGS.get(kind, {"head_dim": ...}))
    layout = layout_of(base, ["all-linear", "experts"] if kind in mixtures.SETTINGS else None)
    net, ids = adapted(base, layout, 0), torch.arange(10, 30)[None]
    splitter = AdapterSplitter(base, layout, torch.float32, merges=True)
    shapes = {name: weight.shape for name, weight in sent_by(net)}
    assert {name: weight.shape for name, weight in splitter.expected.items()} == shapes
    assert not torch.allclose(base(ids).logits, net(ids).logits, atol=1e-3)
    for name, weight in sent_by(net):
        for own, merged in splitter.split([(name, bucket := weight.clone())]):
            base.state_dict()[own].copy_(merged)
        bucket.fill_(torch.nan)
    torch.testing.assert_close(base(ids).logits, net(ids).logits, atol=1e-5, rtol=0)
    with pytest.raises(SyncError, match="before its adapter"):  # and not merged with the last one
        splitter.split(reversed(sent_by(net)))


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("shape", "ranks", "targets"),
    [("untied", 2, None), ("tied", 1, ["q_proj", "v_proj", "up_proj"])],
)
def test_vllm_keeps_its_base_and_takes_each_adapter(shape, ranks, targets, tmp_path, monkeypatch):
    if ranks == 1:
        as_on_a_gpu(monkeypatch, tmp_path)
    base = model(shape, seed=0)
    layout, asked = layout_of(base, targets), request(range(10, 80), max_tokens=3)
    rig = Rig("vllm", tmp_path / "model", shape, ranks, layout)

    async def run():
        assert rig.engine.takes_adapter
        with pytest.raises(SyncError, match="not loaded"):
            await update(rig, layout, adapted(base, layout, 0), with_base=False)
        seen = set()
        for seed, net in enumerate([base, base, base, model(shape, seed=1)]):
            await update(rig, layout, adapted(net, layout, seed), with_base=seed in (0, 3))
            seen.add((await rig.checked(asked)).logprobs)
        assert len(seen) == 4
        await rig.engine.begin()
        with pytest.raises(SyncError, match=r"factors of \{\} for model\.layers\.0"):
            await rig.engine.load_adapter({})
        with pytest.raises(SyncError, match="brings its adapter"):
            await rig.engine.wake(9)
        await rig.engine.load([("model.norm.weight", torch.ones(256, dtype=DTYPE))])
        with pytest.raises(SyncError, match="not loaded"):  # a part of the base will not do
            await rig.engine.wake(9)

    try:
        asyncio.run(run())
    finally:
        rig.engine.close()


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("shape", "kwargs", "said"),
    [
        ("tied", {"enable_lora": False}, "enable_lora is false"),
        ("tied", {"lora_target_modules": ["o_proj"]}, "would leave out that of model.layers.0"),
        pytest.param(
            "experts", {}, "GPU only", marks=pytest.mark.skipif(not ON_CPU, reason="of a CPU")
        ),
    ],
)
def test_adapter_that_vllm_cannot_take_is_merged_with_a_notice(shape, kwargs, said, tmp_path):
    base, asked = model(shape, seed=0).bfloat16().float(), request()
    layout = layout_of(base)
    rig = Rig("vllm", tmp_path, shape, adapter=layout, dtype=torch.bfloat16, kwargs=kwargs)

    async def gaps():
        await update(rig, layout, adapted(base, layout, 0), with_base=True, dtype=torch.bfloat16)
        completion = await rig.engine.generate(asked)
        for net in (rig.net, base):
            rig.net = net
            logprobs = rig.logits(asked, completion).log_softmax(-1)
            expected = logprobs[range(12), list(completion.token_ids)]
            yield (expected - torch.tensor(completion.logprobs)).abs().mean()

    async def run():
        return [gap async for gap in gaps()]

    try:
        to_adapted, to_base = asyncio.run(run())
    finally:
        rig.engine.close()
    assert to_adapted < 0.05 < 0.1 < to_base
    assert not rig.engine.takes_adapter
    assert [said in notice for notice in rig.engine.notices] == [True]
