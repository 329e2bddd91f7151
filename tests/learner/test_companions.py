"""The critic, the reference, the teacher and LoRA, against plain transformers and peft."""

import copy

import full_updates
import parts
import pytest
import reference
import tiny
import torch
from full_updates import on_mask, two_steps
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from baton.config import ModelConfig, TrainConfig
from baton.config.sections.algorithm import CriticConfig
from baton.errors import ConfigError
from baton.model.lora import add_adapter
from baton.parallel.mesh import ParallelSizes

MODEL, OTHER = tiny.model(tie_word_embeddings=True), tiny.model("qwen3", seed=1)
BATCH = full_updates.batch(MODEL)
PRESENT = [example for example in BATCH if any(example.response_mask)]
LAYOUTS = [
    (1, {}),
    (1, {"tokens": 24}),
    (2, {}),
    (2, {"tokens": 24}),
    pytest.param(
        4,
        {"tokens": 24, "job": {"parallel": ParallelSizes(tensor=2, sequence=2)}},
        marks=pytest.mark.slow,
    ),
    (2, {"shard_size": 1}),
]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [tiny.save(tmp_path_factory.mktemp("model"), model) for model in (MODEL, OTHER)]


@pytest.fixture
def steps(request, paths):
    def run(size=1, path=paths[0], **settings):
        settings = {"path": path, "examples": BATCH, **settings}
        if size == 1:
            return two_steps(1, **settings)
        return request.getfixturevalue("on")(size, two_steps, **settings)[1]

    return run


def outputs(model):
    rows = [model(torch.tensor([p + r])).logits[0, len(p) - 1 : -1] for p, r, *_ in PRESENT]
    return on_mask(rows, PRESENT)


def logprobs(model):
    return on_mask([reference.logprobs(model, *example[:2]) for example in PRESENT], PRESENT)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)


def assert_critic_follows(result, critic):
    old, returns = (
        torch.tensor([v for e in PRESENT for v in getattr(e, name)])
        for name in ("values", "returns")
    )
    for read, gradient in zip(result["read"], [*result["gradients"][1], None], strict=True):
        values = outputs(critic).squeeze(1)
        assert_close(read["values"], values)
        if gradient:
            held = old + (values - old).clamp(-0.5, 0.5)
            critic.zero_grad()
            (torch.maximum((values - returns) ** 2, (held - returns) ** 2).mean() / 2).backward()
            reference.assert_same(gradient, {n: w.grad for n, w in critic.named_parameters()})
            for weight in critic.parameters():
                weight.data -= 0.1 * weight.grad
    assert values.std() > 0.01


def new_critic(path):
    critic = AutoModelForTokenClassification.from_pretrained(path, num_labels=1)
    for name, weight in critic.named_parameters():
        if name.startswith(("score.", "classifier.")):
            weight.data.zero_()
    return critic


@pytest.mark.parametrize(("size", "layout"), LAYOUTS, ids=str)
def test_every_model_reads_and_learns_as_the_plain_one(steps, paths, size, layout):
    companions = {"critic": paths[0], "reference": paths[0], "teacher": paths[1]}
    readings = ["values", "reference", "teacher", "logprobs", "energies"]
    result = steps(size, companions=companions, readings=readings, **layout)
    assert result["fast"] == [True, True]
    assert_critic_follows(result, new_critic(paths[0]))
    first, _, last = result["read"]
    assert_close(last["reference"], logprobs(MODEL))
    assert_close(last["teacher"], logprobs(OTHER))
    assert (last["logprobs"] - last["reference"]).abs().mean() > 0.01
    energies = 1 - 2 * logprobs(MODEL).exp() + outputs(MODEL).softmax(-1).square().sum(-1)
    assert_close(first["energies"], energies)


@pytest.mark.parametrize("size", [1, 2])
def test_critic_on_the_plain_path(steps, size, tmp_path):
    path = tiny.save(tmp_path, tiny.model("stablelm"))
    result = steps(size, companions={"critic": path}, readings=["values"])
    assert result["fast"] == [True, False]
    assert_critic_follows(result, new_critic(path))


def test_critic_follows_the_aggregation_and_the_epochs(steps, paths):
    job = {"objective": full_updates.objective(aggregation="token-sum")}
    job |= {"train": TrainConfig(epochs_per_step=2), "critic": CriticConfig(lr=1e-4)}
    settings = {"companions": {"critic": paths[0]}, "readings": []}
    summed, mean = (steps(job=each, **settings)["gradients"][1] for each in (job, {}))
    tokens = sum(sum(example.response_mask) for example in PRESENT)
    reference.assert_same(summed[0], {name: tokens * g for name, g in mean[0].items()})
    assert (len(summed), len(mean)) == (4, 2)


def test_energies_are_those_at_the_sampling_temperature(paths):
    models, _ = full_updates.load(1, paths[0])
    chosen = on_mask([reference.logprobs(MODEL, *e[:2], 0.5) for e in PRESENT], PRESENT).exp()
    squares = (outputs(MODEL) / 0.5).softmax(-1).square().sum(-1)
    assert_close(models.read(PRESENT, "energies", 0.5), 1 - 2 * chosen + squares)


def test_offload_takes_all_but_the_weights_that_sample(paths):
    models, _ = full_updates.load(1, paths[0], companions={"critic": paths[0], "teacher": paths[1]})
    parked = {tensor.data_ptr() for tensor in models.idle_while_sampling()}
    found = [
        {weight.data_ptr() in parked for weight in m.parameters()}
        for m in (each.model for each in models.models)
    ]
    assert found == [{False}, {True}, {True}]


def classifier(folder, model=OTHER, labels=1):
    path = tiny.save(folder / "language", model)
    return AutoModelForSequenceClassification.from_pretrained(path, num_labels=labels)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("model", "head"),
    [(OTHER, "score"), (tiny.model("gpt_neox", head_dim=...), "classifier")],
    ids=["qwen3", "gpt_neox"],
)
def test_critic_can_start_from_a_reward_model(steps, size, model, head, tmp_path):
    scorer = classifier(tmp_path, model)
    result = steps(size, companions={"critic": tiny.save(tmp_path, scorer)}, readings=["values"])
    critic = new_critic(tmp_path)
    getattr(critic, head).weight.data.copy_(scorer.score.weight)
    assert_critic_follows(result, critic)


def test_reward_model_whose_head_a_critic_cannot_keep_is_refused(steps, tmp_path):
    scorer = classifier(tmp_path, labels=2)
    with pytest.raises(ConfigError, match=r"^critic.path is .* with 2 labels"):
        steps(companions={"critic": tiny.save(tmp_path, scorer)}, readings=[])
    scorer = classifier(tmp_path)
    scorer.score = torch.nn.Sequential(torch.nn.Linear(32, 32), scorer.score)
    with pytest.raises(ConfigError, match=r"^critic.path is .* would be lost"):
        steps(companions={"critic": tiny.save(tmp_path, scorer)}, readings=[])


def test_rank_without_examples_takes_part_in_the_critics_update(steps, paths):
    settings = {"companions": {"critic": paths[0]}, "readings": [], "examples": PRESENT[1:2]}
    found, expected = (steps(size, **settings)["gradients"][1] for size in (2, 1))
    reference.assert_same(found[1], expected[1])


@pytest.mark.parametrize("kind", dict(tiny.FAST))
def test_each_fast_architecture_has_a_critic_and_an_adapter(steps, kind, tmp_path):
    model = tiny.model(kind, **dict(tiny.FAST)[kind])
    path, readings = tiny.save(tmp_path, model), ["values", "reference", "logprobs"]
    result = steps(path=path, companions={"critic": path}, readings=readings, lora_rank=2)
    assert result["fast"] == [True, True]
    first, _, last = result["read"]
    assert not first["values"].any()
    assert last["values"].std() > 0
    assert_close(last["reference"], logprobs(model))
    assert not last["logprobs"].equal(first["logprobs"])


@pytest.mark.parametrize("targets", [None, ["v_proj", "mlp.down_proj"]], ids=str)
@pytest.mark.parametrize(("size", "layout"), LAYOUTS[:5], ids=str)
def test_adapter_learns_alone_and_as_on_one_rank(steps, size, layout, targets):
    lora = {"lora_rank": 3, "lora_alpha": 7, "lora_targets": targets}
    readings = ["logprobs", "reference"]
    result, one = (
        steps(n, readings=readings, **lora, **more) for n, more in [(size, layout), (1, {})]
    )
    for found, expected in zip(result["gradients"][0], one["gradients"][0], strict=True):
        assert len(found) == 2 * 2 * len(targets or range(7))
        reference.assert_same(found, expected)
    (weights,), (first, _, last) = result["weights"], result["read"]
    config = LoraConfig(r=3, lora_alpha=7, target_modules=targets or "all-linear")
    model = inject_adapter_in_model(config, copy.deepcopy(MODEL))
    for name, weight in model.named_parameters():
        assert ".lora_" in name or weight.equal(weights[name])
        weight.data.copy_(weights[name])
    assert_close(last["logprobs"], logprobs(model))
    assert (last["logprobs"] - first["logprobs"]).abs().mean() > 0.01
    assert last["reference"].equal(first["reference"])
    assert_close(last["reference"], logprobs(MODEL))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "targets",
    # All but the first leave some of a layer's queries, keys, values or factors without a gradient.
    [None, ["q_proj"], ["k_proj"], ["v_proj"], ["up_proj"], ["gate_proj"], ["1.mlp.down_proj"]],
    ids=str,
)
def test_adapters_gradient_is_pefts(targets, recompute):
    ours = copy.deepcopy(MODEL)
    add_adapter(ours, ModelConfig(path="m", lora_rank=3, lora_alpha=7, lora_targets=targets))
    config = LoraConfig(r=3, lora_alpha=7, target_modules=targets or "all-linear")
    theirs = inject_adapter_in_model(config, copy.deepcopy(MODEL))
    for name, weight in theirs.named_parameters():
        if weight.requires_grad:
            ours.get_parameter(name).data.copy_(weight.data.normal_(std=0.1))
    examples = parts.batch(theirs)
    rig = parts.Rig(ours, micro_batch_tokens=24, recompute=recompute)
    reference.assert_same(rig.gradient(examples), reference.gradients(theirs, examples))


@pytest.mark.parametrize("size", [1, 2])
def test_bfloat16_stays_near_float32_and_keeps_frozen_weights_small(steps, paths, size):
    settings = {"companions": {"critic": paths[0], "teacher": paths[1]}, "lora_rank": 3}
    settings |= {"readings": ["values", "teacher", "logprobs"]}
    found, expected = steps(size, dtype="bfloat16", **settings), steps(**settings)
    for name, values in found["read"][1].items():
        assert 0 < (values - expected["read"][1][name]).abs().mean() < 0.1
    frozen = [weight for name, weight in found["weights"][0].items() if ".lora_" not in name]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
