"""The batched path equals transformers, and its probes refuse what would not."""

import asyncio
import copy
import inspect
from functools import cache

import on_ranks
import parts
import pytest
import reference
import shrinking
import tiny
import torch
from own_model import WINDOW, OwnConfig, OwnModel
from parts import Rig, assert_sampled_from, count_tokens, request, sample
from transformers import AutoModelForCausalLM

from baton.errors import ConfigError
from baton.model import Policy, own_scans
from baton.model.own_scans import functions
from baton.records import Example
from baton.sampler import NativeSampler
from baton.sampler.cohorts import probe_decoding

AWKWARD = [
    "cohere2",  # windows
    "llama4_text",  # chunks, and queries that grow with the column
    "bart",  # positions by column
    "granitemoehybrid",
    "jamba",
    "deepseek_v32",  # chooses tokens by keys that a short sequence never reads
]


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


@cache
def model_of(kind):
    return shrinking.build(kind, shrinking.WIDE_WINDOWS)


@pytest.mark.parametrize("kind", AWKWARD)
def test_long_uneven_batches_are_exact(kind):
    policy = parts.assert_exact_at_length(model_of(kind), micro_batch_tokens=300)
    assert policy.path == "batched"
    width, limited = probe_decoding(policy, 2**20).padded_width, {"bart": 0, "deepseek_v32": 40}
    assert width == limited[kind] if kind in limited else width > 0


@pytest.mark.parametrize("kind", ["mamba2", *slow("cohere2", "bloom", "bart", "recurrent_gemma")])
def test_draws_survive_a_full_cache_and_new_weights(kind, tune):
    model = model_of(kind)
    policy = Policy(copy.deepcopy(model))
    asked = [request(range(4, 6 + 7 * (n % 3)), n, 100 - 15 * n) for n in range(5)]
    roomy = sample(policy, asked, 2**20)
    # Two of them at their full length, or for a model without keys two rows.
    sampler = NativeSampler(policy, probe_decoding(policy, 2**20).bytes_of(2, 100))

    async def twice():
        first = await asyncio.gather(*map(sampler.generate, asked))
        await sampler.sleep()
        await sampler.load([(n, 1.1 * w) for n, w in model.named_parameters()])
        await sampler.wake(1)
        return first, await asyncio.gather(*map(sampler.generate, asked[3:]))

    passes = count_tokens(policy)
    first, second = asyncio.run(twice())
    assert passes.count(5) < 10
    assert [each.token_ids for each in first] == [each.token_ids for each in roomy]
    assert_sampled_from(model, asked, first)
    assert_sampled_from(policy.model, asked[3:], second)
    assert second[0].logprobs != first[3].logprobs


def test_paused_row_is_filled_in_again():
    model = model_of("cohere2")
    policy, asked = Policy(copy.deepcopy(model)), [request([5, 6], n, 90) for n in range(2)]
    sampler = NativeSampler(policy, probe_decoding(policy, 2**20).bytes_of(2, 70))

    async def both():
        return await asyncio.gather(*map(sampler.generate, asked))

    passes = count_tokens(policy)
    assert_sampled_from(model, asked, asyncio.run(both()))
    assert max(passes) == 71


@pytest.mark.parametrize(
    ("kind", "expected"), [("cohere2", [4, 4, 3, 3, 2]), ("bart", [2, 2, 3, 3, 3, 2, 1])]
)
def test_rows_decode_together_and_leave_when_they_end(kind, expected):
    """Where padding is not exact, the longer prompt waits for the shorter."""
    policy = Policy(copy.deepcopy(model_of(kind)))
    sampler = NativeSampler(policy, 2**20)
    shapes = [(7, 3), (7, 6), (9, 5), (9, 6)]
    asked = [request(range(4, 4 + size), n, most) for n, (size, most) in enumerate(shapes)]

    async def together():
        await asyncio.gather(*map(sampler.generate, asked))

    passes = count_tokens(policy)
    asyncio.run(together())
    assert passes == [7, 9, *expected]


@pytest.mark.parametrize(("recompute", "copies"), [(False, 1), (True, 6)])
def test_long_prompt_is_trained_once_unless_layers_rerun(recompute, copies):
    model = model_of("cohere2")
    examples = [parts.example(model, range(4, 104), [n, 9, n], n - 6.5) for n in range(4, 10)]
    rig = Rig(model, False, recompute=recompute)
    passes = count_tokens(rig.policy)
    reference.assert_same(rig.gradient(examples), reference.gradients(model, examples))
    assert sum(passes) == 100 * copies + 6 * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prompts_are_not_shared_through_a_cache_that_loses_a_state_or_a_gradient(dtype):
    model = tiny.model("olmo", initializer_range=0.002).to(dtype)  # too little for a gap to show
    assert Policy(copy.deepcopy(model)).branching
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *call: call[2].detach())
    assert not Policy(model).branching
    # Zamba's scan starts from zeros, whatever the cache has.
    assert not Policy(copy.deepcopy(model_of("zamba")).to(dtype)).branching


def test_model_with_its_own_code_and_habits_is_batched():
    torch.manual_seed(0)
    policy = parts.assert_exact_at_length(OwnModel(OwnConfig()))
    assert (policy.path, policy.split.module) == ("batched", "unembed")
    decoding = probe_decoding(policy, 2**20)
    assert decoding.has_cache and decoding.has_rows
    assert 0 < decoding.padded_width <= WINDOW
    assert policy.batched_cost(100).cache == 48 * 4  # its keys and values are views of these


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cohere2", "falcon_h1", "mamba", "olmo_hybrid", "kimi_linear"])
def test_bfloat16_keeps_every_speed_up(kind):
    model = shrinking.build(kind, shrinking.WIDE_WINDOWS | {"initializer_range": 0.05})
    rig = Rig(copy.deepcopy(model).bfloat16(), False, micro_batch_tokens=300)
    assert rig.policy.branching and rig.policy._has_own_scans
    assert probe_decoding(rig.policy, 2**20).padded_width
    asked = [request(e.prompt_ids, n, 20) for n, e in enumerate(parts.long_batch(model))]
    examples = [
        Example(each.prompt_ids, got.token_ids, (1,) * 20, got.logprobs, each.seed - 5.5)
        for each, got in zip(asked, sample(rig.policy, asked), strict=True)
    ]
    rig.gradient(examples)
    assert rig.metrics["logprob_gap/mean"] < 0.02


def test_bfloat16_takes_the_best_way_to_decode_and_not_the_first_that_agrees():
    """Given the whole mask, Mamba repeats the new token for each of its columns."""
    model = shrinking.build("mamba", shrinking.TINY | {"initializer_range": 0.05})
    decoding = probe_decoding(Policy(model.bfloat16()), 2**20)
    assert decoding.has_cache and not decoding.takes_mask


def with_capacity(_, __, output):
    """Like experts that drop the tokens for which they have no room."""
    order = torch.arange(output[..., 0].numel()).view(*output.shape[:2], 1)
    return output * (order < 200)


def test_model_whose_rows_affect_each_other_takes_the_plain_path(caplog):
    model = tiny.model("olmo")
    model.model.layers[0].mlp.register_forward_hook(with_capacity)
    assert parts.assert_exact_at_length(model).path == "plain"
    assert "depend on the others in its batch" in caplog.text


@pytest.mark.parametrize("kernels", ["auto", *slow("torch")])
@pytest.mark.parametrize(
    "kind", ["mamba", "kimi_linear", *slow("zamba2", "olmo_hybrid", "lfm2_moe")]
)
def test_own_scans_replace_transformers_in_this_model_alone(kind, kernels, monkeypatch):
    model, callers = model_of(kind), []
    monkeypatch.setattr(functions, "_caller", lambda: callers.append(1) or functions.CALLER.get())
    policy = parts.assert_exact_at_length(model, kernels=kernels)
    assert policy._has_own_scans
    assert probe_decoding(policy, 2**20).padded_width
    if callers:
        callers.clear()
        reference.logprobs(model, [5, 6], [7])
        assert not callers
    else:  # another version of transformers has other names
        assert not own_scans.REPLACEMENTS.keys() & vars(inspect.getmodule(model)).keys()


def test_own_scan_that_gives_other_logits_is_not_used(monkeypatch):
    scan = functions.selective_scan
    monkeypatch.setattr(functions, "selective_scan", lambda s, *a, **k: scan(9 * s, *a, **k))
    model = copy.deepcopy(model_of("mamba"))
    model.backbone.layers[0].mixer.x_proj.weight.data *= 4
    assert not parts.assert_exact(model, fast=False)._has_own_scans


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "kind", [*AWKWARD, "olmoe", "mamba2", "kimi_linear", "deepseek_v2", "ergo"]
)
def test_two_ranks_with_other_passes_are_exact(on, tmp_path, kind, recompute):
    """One shares its prompts, and the other has none to share."""
    path = tiny.save(tmp_path, model_of(kind))
    model = AutoModelForCausalLM.from_pretrained(path).eval()
    batch = parts.long_batch(model)
    steps, settings = (
        [[[batch[:2], batch[2:]]]],
        {"micro_batch_tokens": 300, "recompute": recompute},
    )
    for result in on(2, on_ranks.train, path=path, steps=steps, **settings):
        reference.assert_same(result["gradients"][0], reference.gradients(model, batch))


def test_experts_that_run_without_a_gradient_can_sample_but_are_not_trained():
    class Mixture(torch.nn.Module):
        def __init__(self, expert):
            super().__init__()
            self.experts = torch.nn.ModuleList([expert])

        def forward(self, states):
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.has_gradient):
                return self.experts[0](states)

    model = tiny.model("olmo")
    model.model.layers[1].mlp = Mixture(model.model.layers[1].mlp)
    Mixture.has_gradient = True
    parts.assert_exact(model, fast=False)
    Mixture.has_gradient = False
    assert Policy(copy.deepcopy(model)).path == "batched"
    with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.experts\.0 without a gradient"):
        Rig(model, fast=False)
