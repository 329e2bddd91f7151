"""Every fast family on two ranks, in each layout: equal to transformers, or refused."""

import full_updates
import on_ranks
import parts
import published
import pytest
import reference
import tiny
import torch
from peft import LoraConfig, get_peft_model

from baton.config import ModelConfig, OptimConfig
from baton.model import ModelSource, lora
from baton.model.architectures import FAST_MODEL_TYPES
from baton.model.routing import expert_count
from baton.parallel.mesh import ParallelSizes
from baton.parallel.plan import why_not_split
from baton.workers.shares import share_out

TEXT = {f"{kind}-{n}": (kind, settings) for n, (kind, settings) in enumerate(tiny.FAST)}
WRAPPED = {
    name: (kind, settings)
    for name, (kind, settings) in published.MODELS.items()
    if "vision_config" in settings and kind in FAST_MODEL_TYPES
}
MODELS = TEXT | WRAPPED
AXES = "shards", *ParallelSizes._fields
SMALL = {"micro_batch_tokens": 24, "recompute": True}
QUICK = {("qwen3_next", "sequence", False), ("nemotron_h", "expert", True)}


def is_refused(name, axis):
    kind, settings = MODELS[name]
    if axis == "expert":
        sizes = {"num_experts", "num_local_experts", "n_routed_experts"}
        is_dense = settings.get("rope_interleave") is False  # it has only its first, dense layers
        return is_dense or not sizes & settings.get("text_config", settings).keys()
    heads = settings.get("num_global_key_value_heads") or settings.get("num_key_value_heads")
    norms_each_head = kind == "cohere" and settings.get("use_qk_norm", False)
    return axis == "tensor" and (kind == "gpt2" or norms_each_head or heads == 1)


def cases():
    for name, (kind, _) in MODELS.items():
        for axis in (axis for axis in AXES if not is_refused(name, axis)):
            for has_adapter in (False, True):
                marks = [] if (kind, axis, has_adapter) in QUICK else [pytest.mark.slow]
                label = f"{name}-{axis}-{'lora' if has_adapter else 'full'}"
                yield pytest.param(name, axis, has_adapter, marks=marks, id=label)


def build(name):
    return published.build(name) if name in WRAPPED else tiny.model(TEXT[name][0], **TEXT[name][1])


def with_adapter(folder, model):
    """An adapter of peft's that has learned something, on all that can have one."""
    names = ["all-linear", *["experts"] * bool(lora.expert_layers(model))]
    layers = lora.targets(model, ModelConfig(path="m", lora_rank=3, lora_targets=names))
    config = LoraConfig(
        r=3,
        lora_alpha=7,
        target_modules=[name for name in layers if not lora.is_of_experts(name)],
        target_parameters=list(filter(lora.is_of_experts, layers)) or None,
    )
    adapted = get_peft_model(model, config).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    adapted.save_pretrained(folder)
    return str(folder)


def in_pefts_form(tensors, model):
    """By the names that peft gives the factors in `model`."""
    found = dict(tensors)
    fused = model.peft_config["default"].target_parameters or ()
    for layer, stored in lora.peft_names(fused).items():
        for part in "AB":
            factor = found.pop(lora.factor_name(layer, part))
            found[f"{stored}.lora_{part}.default.weight"] = lora.as_peft(part, factor)
    return found


def test_every_family_is_here():
    kinds = {kind for kind, _ in MODELS.values()}
    assert {kind.removesuffix("_text") for kind in FAST_MODEL_TYPES.keys() - kinds} <= kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_layouts_that_are_refused(name):
    found = {axis: bool(why) for axis, why in why_not_split(build(name).config).items()}
    assert found == {axis: is_refused(name, axis) for axis in ParallelSizes._fields}


@pytest.mark.parametrize(("name", "axis", "has_adapter"), list(cases()))
def test_step_and_sampling_equal_transformers(on, tmp_path, name, axis, has_adapter):
    path = tiny.save(tmp_path / "base", build(name))
    model = ModelSource.open(ModelConfig(path=path)).load(torch.float32, torch.device("cpu")).eval()
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    if has_adapter:
        path = with_adapter(tmp_path / "adapter", model)
    parallel = ParallelSizes(**{} if axis == "shards" else {axis: 2})
    batch, rate = parts.batch(model), 0.01
    requests = [parts.request(e.prompt_ids, seed, max_tokens=4) for seed, e in enumerate(batch[:3])]
    shares = share_out(batch, 2 // parallel.model_parallel, 100, lambda _: True)
    settings = {"optim": {"name": "sgd", "lr": rate}, "requests": requests, **SMALL}
    settings |= {"model": {"lora_rank": 3} if has_adapter else {}, "parallel": parallel}
    expected = reference.gradients(model, batch)
    results = on(2, on_ranks.train, path=path, steps=[[shares]], **settings)
    for weight_name, gradient in expected.items():
        model.get_parameter(weight_name).data -= rate * gradient
    for result in results:
        (found,), (metrics,) = result["gradients"], result["metrics"]
        assert result["fast"] and metrics["logprob_gap/max"] < 1e-4
        reference.assert_same(in_pefts_form(found, model) if has_adapter else found, expected)
        parts.assert_sampled_from(model, requests, result["sampled"])


# What is new to a layout: a recurrence, sinks, a latent, shared keys, and a tower.
AWKWARD = ["qwen3_5_moe", "gemma4_moe"]
AWKWARD += [n for n in TEXT if n.startswith(("qwen3_next", "nemotron", "lfm2", "gpt_oss", "deep"))]


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["sequence", "tensor"])
@pytest.mark.parametrize("name", AWKWARD)
def test_critic_and_teacher_take_the_layout(on, tmp_path, name, axis):
    model = build(name)
    path = tiny.save(tmp_path, model)
    settings = {"path": path, "companions": dict.fromkeys(["critic", "teacher"], path)}
    settings |= {"readings": ["logprobs", "teacher", "values"], "tokens": 24}
    settings |= {"examples": full_updates.batch(model)[:4]}
    # At the usual rate, Gemma 4's large gradients would blow rounding up a thousandfold.
    job = {"optim": OptimConfig(name="sgd", lr=0.003, max_grad_norm=None)}
    split = job | {"parallel": ParallelSizes(**{axis: 2})}
    found = on(2, full_updates.two_steps, job=split, **settings)
    expected = full_updates.two_steps(1, job=job, **settings)
    assert all(found[1]["fast"])
    torch.testing.assert_close(found[1]["read"], expected["read"], atol=1e-4, rtol=0)
    for ours, theirs in zip(found[1]["gradients"], expected["gradients"], strict=True):
        reference.assert_same(ours[1], theirs[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_bfloat16_on_two_ranks_is_as_on_one(on, tmp_path, name):
    """Each token takes all experts, so rounding cannot send it elsewhere."""
    model = build(name)
    config = model.config.get_text_config(decoder=True)
    for key in vars(config).keys() & {"num_experts_per_tok", "top_k_experts"}:
        setattr(config, key, expert_count(model) or 2)
    batch = [e._replace(sampler_logprobs=()) for e in parts.batch(model)]
    settings = {"path": tiny.save(tmp_path, model), "dtype": torch.bfloat16, "steps": [[[batch]]]}
    found = on(2, on_ranks.train, parallel=ParallelSizes(sequence=2), **settings)[1]
    assert found["fast"]
    expected = on_ranks.train(1, **settings)
    reference.assert_same(found["gradients"][0], expected["gradients"][0], 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in TEXT if n.startswith(("qwen3_next", "nemotron"))])
def test_more_sequence_ranks_than_a_recurrence_has_key_heads(on, tmp_path, name):
    model = build(name)
    batch, path = parts.batch(model), tiny.save(tmp_path, model)
    settings = {"path": path, "steps": [[[batch]]], "parallel": ParallelSizes(sequence=4), **SMALL}
    (found,) = on(4, on_ranks.train, **settings)[3]["gradients"]
    reference.assert_same(found, reference.gradients(model, batch))
