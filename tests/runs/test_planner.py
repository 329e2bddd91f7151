"""What a dry run says of memory, and that it is true."""

import asyncio
import json
import re
import shlex
from pathlib import Path

import families
import injection
import parts
import pytest
import shrinking
import tiny
import torch
from injection import advice, place, plan_of, preview
from transformers import AutoConfig

import baton
from baton.cli.summary import summarise
from baton.errors import ConfigError
from baton.model import Policy
from baton.sampler import NativeSampler

GIB = 2**30
QWEN = {"vocab_size": 151936, "num_attention_heads": 64, "head_dim": 128}
QWEN |= {"max_position_embeddings": 40960, "tie_word_embeddings": False}
LARGE = {
    "Qwen3-32B": {
        "model_type": "qwen3",
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_key_value_heads": 8,
    },
    "Qwen3-235B-A22B": {
        "model_type": "qwen3_moe",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 94,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 1536,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
}
DENSE, MIXTURE = LARGE
RAY = {"cluster.runtime": "ray"}
VLLM = {"rollout.engine": "vllm", "rollout.tensor_parallel": 8}


def rows(count, tokens):
    """The tiny tokenizer has a token for each byte, and its template adds 6."""
    return [{"prompt": f"{n:03}".ljust(tokens - 6, "x"), "answer": "1"} for n in range(count)]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Folders with a config and a tokenizer, and no weights."""
    root = tmp_path_factory.mktemp("hub")
    for name, sizes in LARGE.items():
        AutoConfig.for_model(**QWEN | sizes).save_pretrained(root / "Qwen" / name)
        tiny.tokenizer().save_pretrained(root / "Qwen" / name)
    return root


@pytest.fixture(scope="module")
def large(hub, base):
    def plan(name, trainers, settings=None, command="train"):
        own = {"model.path": str(hub / "Qwen" / name), "model.dtype": "auto", **RAY}
        own |= {"cluster.trainers": trainers, "cluster.device_gb": 80, "data.train": rows(64, 1024)}
        own |= {"rollout.max_response_tokens": 7168, "train.prompts_per_step": 64}
        return plan_of(base | own | (settings or {}), command)

    return plan


def test_the_docs_show_what_the_command_prints(hub, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/large-models.md").read_text()
    page = page.partition("## Planning")[2].partition("\n## ")[0]
    monkeypatch.chdir(hub)
    (hub / "plan.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    (hub / "questions.json").write_text(json.dumps(rows(256, 1024)))
    (hub / "reward.py").write_text("def compute_score(response):\n    return 0\n")
    shown = re.findall(r"^\$ baton (.*?)\n(memory .*?)```", page.replace("\\\n", ""), re.S | re.M)
    assert len(shown) == 4
    for command, memory in shown:
        done = injection.command(*shlex.split(command), "reward.workers=0")
        assert done.exit_code == 0, done.output
        assert f"{memory}reward " in done.output
        assert "bfloat16 on" in done.output


@pytest.mark.parametrize(
    ("name", "trainers", "settings", "expected"),
    [
        (DENSE, 1, {"cluster.runtime": "local", "cluster.device_gb": 40}, "cluster.runtime"),
        (DENSE, 16, VLLM | {"cluster.shard_size": 2}, "cluster.shard_size"),
        (DENSE, 16, VLLM | {"train.recompute": False}, "train.recompute"),
        (DENSE, 16, VLLM | {"rollout.cache_mb": 2**20}, "rollout.cache_mb"),
        (DENSE, 16, VLLM | {"train.micro_batch_tokens": 2**17}, "train.micro_batch_tokens"),
        (DENSE, 16, VLLM | {"rollout.max_response_tokens": 39000}, "cluster.sequence_parallel"),
        (DENSE, 16, {"cluster.device_gb": 86}, "rollout.tensor_parallel"),
        (DENSE, 64, {"cluster.device_gb": 68, "rollout.max_response_tokens": 64}, "rollout.engine"),
    ],
)
def test_advice_fits_when_it_is_followed(large, name, trainers, settings, expected):
    plan = large(name, trainers, settings)
    placement = preview(plan)
    assert placement.estimate.peak > placement.hardware.free
    changes = advice(plan, placement)
    assert expected in changes, changes
    followed = preview(large(name, trainers, settings | changes))
    assert followed.estimate.peak < followed.hardware.free


def test_a_model_that_no_layout_fits_says_so(large):
    plan = large(DENSE, 1024, {"cluster.device_gb": 4})
    assert "No layout leaves room on up to 1,024" in injection.memory_summary(plan)


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ({}, 16),
        ({"optim.name": "sgd"}, 8),
        ({"cluster.shard_size": 4}, 32),
        ({"cluster.tensor_parallel": 4, "cluster.sequence_parallel": 2}, 16),
        ({"algorithm.kl_coef": 0.1}, 16 + 2),
        ({"model.lora_rank": 1, "algorithm.kl_coef": 0.1}, 2),
        # A critic has no head, which is 2.4% of this model, and their gradients take turns.
        ({"algorithm.advantage": "gae"}, 16 + 12 * 0.976),
    ],
)
def test_state_in_bytes_a_parameter(large, settings, each):
    plan = large(DENSE, 8, settings)
    state = preview(plan).estimate.update.state
    assert state * 8 / plan.plan.parameters == pytest.approx(each, rel=0.015)


@pytest.mark.parametrize(("trainers", "sharing_experts"), [(256, 256), (160, 128)])
def test_more_ranks_than_experts_share_their_rows_if_those_divide(large, trainers, sharing_experts):
    plan, experts = large(MIXTURE, trainers), 94 * 128 * 3 * 4096 * 1536
    expected = 16 * (experts / sharing_experts + (plan.plan.parameters - experts) / trainers)
    assert preview(plan).estimate.update.state == pytest.approx(expected, rel=0.005)


def test_advice_for_one_real_device_reckons_with_nodes_of_several(large):
    plan = large(DENSE, 1, {"cluster.runtime": "local"})
    changes = advice(plan, place(plan, [injection.gpu_hardware(40)], "a"))
    assert changes["rollout.tensor_parallel"] > 1


def test_model_that_also_sees_images_is_planned_by_its_text_part(large, hub):
    text = {k: v for k, v in (QWEN | LARGE[DENSE]).items() if k != "model_type"}
    AutoConfig.for_model("gemma3", text_config=text).save_pretrained(hub / "Qwen/sees")
    tiny.tokenizer().save_pretrained(hub / "Qwen/sees")
    plan = large("sees", 16, {"rollout.max_response_tokens": 256})
    placement = preview(plan)
    # The weights leave no room for more than the least cache, which holds one sequence.
    assert placement.estimate.sampling.cache == (1024 + 256) * 64 * 2 * 8 * 128 * 2
    assert advice(plan, placement)["rollout.tensor_parallel"] > 1


def test_separate_samplers_take_their_share_of_a_hosts_memory(base, on_cpu, monkeypatch):
    injection.set_free_bytes(monkeypatch, 12 * GIB)
    apart = {"cluster.trainers": 2, "cluster.colocate": False, "cluster.samplers": 4}
    assert preview(plan_of(base | RAY | apart)).hardware.free == 2 * GIB


def test_hand_over_and_sampling(large):
    whole, settings = 2 * 32.76e9, VLLM | {"model.lora_rank": 1}
    native, offloaded, merged = (
        preview(large(DENSE, 32, each)) for each in ({}, {"train.offload": True}, settings)
    )
    assert native.estimate.sampling[:2] == pytest.approx((6 * whole / 32, whole), rel=0.01)
    assert offloaded.estimate.sampling.resting == 0
    assert offloaded.estimate.hand_over == native.estimate.hand_over > whole * (1 + 6 / 32)
    # One node holds a copy: its shards, the engine's, and two blocks of the largest weight.
    copy, blocks = native.estimate.hand_over - whole * (1 + 6 / 32), 2 * 2 * 151936 * 5120
    assert merged.estimate.hand_over == pytest.approx(2 * whole / 8 + copy + blocks, rel=0.01)


def test_an_engines_cache_is_bounded_by_the_room(large):
    """It is allocated at once, and a full batch would need about 1 TiB."""
    placement = preview(large(DENSE, 8, VLLM | {"model.lora_rank": 1}))
    assert 40 * GIB < placement.cache_bytes / 8 < 80 * GIB - 2 * 2 * 32.76e9 / 8


def test_nodes_are_as_given(large):
    settings = {"model.lora_rank": 1, "cluster.devices_per_node": 4}
    placement = preview(large(DENSE, 16, settings | VLLM | {"rollout.tensor_parallel": 4}))
    assert (placement.nodes, placement.shard_size) == (4, 4)
    with pytest.raises(ConfigError, match="lie on one node, which has 4"):
        preview(large(DENSE, 16, settings | VLLM))


def test_a_real_run_says_that_it_ignores_the_given_devices(base, tmp_path, capsys):
    given = {"cluster.device_gb": 1e-6, "cluster.devices_per_node": 2}
    baton.train(base | given | {"train.steps": 1, "output_dir": tmp_path})
    printed = capsys.readouterr()
    assert all(f"{key} has no effect, because only --dry-run" in printed.err for key in given)
    assert "does not fit" not in printed.out


SMALL = {"hidden_size": 96, "intermediate_size": 336, "num_hidden_layers": 4, "head_dim": 24}
SMALL |= {"vocab_size": 1024, "initializer_range": 0.02}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def estimated_and_measured(call, base, folder, kind, settings):
    if isinstance(model := kind, str):
        model = tiny.model(kind, **SMALL, **(EXPERTS if "moe" in kind else {}))
    path = tiny.save(folder, model)
    own = {"model.path": path, "data.train": rows(2, 96), "rollout.max_response_tokens": 64}
    plan = plan_of(base | own | {"train.max_logprob_gap": 1e9} | settings)
    tokens = range(plan.plan.max_response_tokens)
    responses = [(tuple(n + at % 200 for at in tokens), n - 9.5) for n in range(8, 12)]
    load = injection.update_on_rank(plan, responses)

    def peak(size):
        held, update = load(size)
        return parts.peak_bytes(update) + sum(tensor.nbytes for tensor in held)

    return preview(plan).estimate.update.total, max(call(settings.get("cluster.trainers", 1), peak))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"train.recompute": True}),
        ("qwen2", {"model.dtype": "bfloat16", "train.micro_batch_tokens": 224}),
        ("llama", {"model.lora_rank": 4}),
        ("qwen3_moe", {}),
    ],
)
def test_estimate_is_near_the_measured_peak(base, tmp_path, on_cpu, kind, settings):
    estimated, measured = estimated_and_measured(
        lambda size, peak: [peak(size)], base, tmp_path, kind, settings
    )
    print("RATIO", estimated / measured)
    assert estimated == pytest.approx(measured, rel=0.2)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def sized(kind):
    if kind == "nemotron_h":
        mamba = {"mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 16, "n_groups": 2}
        mamba |= {"num_hidden_layers": ..., "hybrid_override_pattern": "M-ME*-"}
        return tiny.model(
            kind, **SMALL | tiny.GROUPED | mamba, moe_shared_expert_intermediate_size=64
        )
    if kind in families.FAMILIES:
        return families.build(kind)
    return shrinking.build(kind, shrinking.sizes(128, 384, 64, 4, window=100))


RECOMPUTED, LONG = {"train.recompute": True}, {"rollout.max_response_tokens": 900}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5", {}),
        ("granitemoehybrid", {}),
        *(slow(kind, {}) for kind in families.FAMILIES if kind != "qwen3_5"),
        *(slow(kind, {}) for kind in ("nemotron_h", "olmo", "olmoe", "jamba", "deepseek_v2")),
        *(slow(kind, RECOMPUTED) for kind in ("qwen3_5", "deepseek_v3", "olmo", "kimi_linear")),
        *(slow(kind, LONG) for kind in ("qwen3_5", "deepseek_v3", "cohere2", "bloom")),
        slow("olmo", {"model.dtype": "bfloat16"}),
        slow("olmo", {"model.lora_rank": 4}),
    ],
)
def test_estimate_holds_for_each_kind_of_layer(base, tmp_path, on_cpu, kind, settings):
    """At length, BLOOM keeps a score for each pair of tokens, and Cohere 2's window a mask."""
    estimated, measured = estimated_and_measured(
        lambda size, peak: [peak(size)], base, tmp_path, sized(kind), settings
    )
    print("RATIO", estimated / measured)
    assert 0.9 < estimated / measured < 1.4


def test_estimate_bounds_the_plain_path(base, tmp_path, on_cpu, monkeypatch):
    monkeypatch.setattr("baton.model.policy.why_not_batched", lambda _: "a test says so")
    estimated, measured = estimated_and_measured(
        lambda size, peak: [peak(size)], base, tmp_path, tiny.model("stablelm"), {}
    )
    assert estimated > measured


@pytest.mark.parametrize(
    "kind", ["qwen3_5", "granitemoehybrid", *map(slow, ["lfm2", "deepseek_v3", "olmo", "mamba2"])]
)
def test_planned_cache_holds_a_whole_step(base, tmp_path, on_cpu, kind):
    """Every response runs at once and none is paused, within the estimate."""
    model, own = sized(kind), {"data.train": rows(4, 40), "train.prompts_per_step": 4}
    own |= {"model.path": tiny.save(tmp_path, model), "rollout.max_response_tokens": 24}
    loop = plan_of(base | own)
    placement, policy = preview(loop), Policy(model)
    sampler = NativeSampler(policy, placement.cache_bytes)
    requests = [parts.request(p.token_ids, seed, 24) for p in loop.train for seed in range(4)]

    async def step():
        await sampler.generate(parts.request([5], max_tokens=2))  # it checks its kernels
        await sampler.wake(1)
        return await asyncio.gather(*map(sampler.generate, requests))

    asyncio.run(step())
    passes = parts.count_tokens(policy)
    measured, estimate = parts.peak_bytes(lambda: asyncio.run(step())), placement.estimate.sampling
    assert passes[-23:] == [16] * 23
    print("RATIO", (estimate.cache + estimate.working) / measured)
    assert measured < 1.1 * (estimate.cache + estimate.working)


def test_least_cache_of_a_hybrid_is_named_and_is_enough(base, run, tmp_path):
    wide = {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    own = {"model.path": tiny.save(tmp_path, tiny.model("qwen3_5_text", **tiny.DELTA | wide))}
    with pytest.raises(ConfigError, match="Set it to 6 or more"):
        preview(plan_of(base | own | {"rollout.cache_mb": 5}))
    small = {"rollout.cache_mb": 6, "train.steps": 1, "rollout.max_response_tokens": 3}
    assert run(own | small).metrics[0]["logprob_gap/max"] < 1e-4


def test_dry_run_names_the_path_and_counts_a_large_model_without_its_weights(large, hub):
    sizes = {k: v for k, v in (QWEN | LARGE[DENSE]).items() if k != "model_type"}
    AutoConfig.for_model("helium", **sizes | {"hidden_size": 8192}).save_pretrained(
        hub / "Qwen/new"
    )
    tiny.tokenizer().save_pretrained(hub / "Qwen/new")
    loop = large("new", 64, {"rollout.max_response_tokens": 256})
    placement = preview(loop)
    facts = summarise(loop, placement)
    assert facts["model"].endswith("batched path")
    assert "does not cover the helium architecture" in facts["path"]
    rows = 1.5 * 64 * 4 / 64  # a sampler's share of the responses, each with its own prompt
    assert placement.cache_bytes == rows * (1024 + 256) * 64 * 2 * 8 * 128 * 2
    dense = large(DENSE, 64)
    assert summarise(dense, preview(dense))["model"].endswith("fast path")


@pytest.mark.cluster
@pytest.mark.skipif(torch.accelerator.is_available(), reason="it reads the host's allocations")
@pytest.mark.parametrize(
    ("kind", "trainers", "axes"),
    [
        ("llama", 2, ["sequence"]),
        ("qwen3", 4, ["tensor", "sequence"]),
        ("qwen3_moe", 2, ["expert"]),
        ("qwen3_moe", 4, ["tensor", "expert"]),
    ],
)
def test_estimate_is_near_the_measured_peak_on_ranks(on, base, tmp_path, kind, trainers, axes):
    settings = RAY | {"cluster.trainers": trainers} | {f"cluster.{a}_parallel": 2 for a in axes}
    estimated, measured = estimated_and_measured(on, base, tmp_path, kind, settings)
    print("RATIO", estimated / measured)
    assert estimated == pytest.approx(measured, rel=0.2)
