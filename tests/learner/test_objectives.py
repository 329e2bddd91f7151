"""Every loss and aggregation has the gradient of the whole batch in one piece, in any layout."""

import copy
import functools
from dataclasses import replace

import full_updates
import methods
import parts
import pytest
import reference
import tiny
import torch
from full_updates import CASES, KL_COEF, on_mask

from baton.config import OptimConfig, TrainConfig
from baton.learner import Learner, Optimizer
from baton.learner.objective import MiniBatch
from baton.model import Policy
from baton.parallel.mesh import ParallelDims

MODEL = tiny.model()
BATCH = full_updates.batch(MODEL)
PRESENT = [example for example in BATCH if any(example.response_mask)]
LENGTHS = torch.tensor([sum(example.response_mask) for example in PRESENT])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), MODEL)


@functools.cache
def forward():
    """transformers' log-probabilities and entropies, a sequence at a time."""
    chosen, entropies = [], []
    for prompt, response, *_ in PRESENT:
        logprobs = MODEL(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        logprobs = logprobs.log_softmax(-1)
        chosen.append(logprobs[range(len(response)), list(response)])
        entropies.append(-(logprobs.exp() * logprobs).sum(-1))
    return on_mask(chosen, PRESENT), on_mask(entropies, PRESENT)


@functools.cache
def expected(loss, aggregation):
    objective, (new, entropy) = full_updates.objective(loss, aggregation), forward()
    old = on_mask([torch.tensor(e.sampler_logprobs) for e in PRESENT], PRESENT)
    rows = zip(PRESENT, LENGTHS, strict=True)
    advantages = torch.cat([torch.tensor(e.advantage).expand(length) for e, length in rows])

    def picked():
        update = MiniBatch(objective, PRESENT, [1.0] * len(PRESENT))
        rows = new.detach().split(LENGTHS.tolist())
        found = torch.cat(update.pick_tokens(rows, ParallelDims(), "0/1/0"))
        assert found.sum() == len(found) // 5
        return found

    losses, _ = objective.token_losses(
        {
            "logprobs": lambda: new,
            "old_logprobs": lambda: old,
            "advantages": lambda: advantages,
            "lengths": lambda: LENGTHS,
            "picked": picked,
        }
    )
    lead = torch.tensor([p for example in PRESENT for p in example.reference_logprobs]) - new
    losses = losses - 0.2 * entropy + KL_COEF * (lead.exp() - lead - 1).clamp(max=10)
    rows = losses.split(LENGTHS.tolist())
    total = {
        "token-mean": losses.mean(),
        "token-sum": losses.sum(),
        "seq-mean-token-mean": sum(row.mean() for row in rows) / len(rows),
        "seq-mean-token-sum": losses.sum() / len(rows),
        "seq-mean-token-sum-norm": losses.sum() / len(rows) / 16,
    }[aggregation]
    names, weights = zip(*MODEL.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(total, weights, retain_graph=True), strict=True))


def assert_expected(gradients, cases=CASES):
    for case, found in zip(cases, gradients, strict=True):
        try:
            reference.assert_same(found, expected(*case))
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from None


@pytest.mark.parametrize("tokens", [None, 24, 1])
def test_at_any_micro_batch_size(path, tokens):
    assert_expected(full_updates.every_gradient(1, path, BATCH, tokens=tokens))


@pytest.mark.slow
@pytest.mark.parametrize(("shard_size", "tokens"), [(2, 40), (1, None)])
def test_on_two_ranks(on, path, shard_size, tokens):
    layout = {"shard_size": shard_size, "tokens": tokens}
    assert_expected(on(2, full_updates.every_gradient, path=path, examples=BATCH, **layout)[1])


def test_on_the_plain_path(path, monkeypatch):
    monkeypatch.setattr("baton.model.policy.why_not_fast", lambda _: "it is under test")
    assert_expected(full_updates.every_gradient(1, path, BATCH, CASES[::6]), CASES[::6])


@pytest.mark.slow
def test_rank_without_examples_takes_part_in_picking(on, path):
    cases, one = [("kl_cov", "token-mean")], PRESENT[1:2]
    found, _ = on(2, full_updates.every_gradient, path=path, examples=one, cases=cases)
    reference.assert_same(found[0], full_updates.every_gradient(1, path, one, cases)[0])


def test_each_epoch_clips_against_the_weights_that_began_the_step():
    examples = parts.batch(MODEL)
    batches = [examples[:4], examples[4:]]
    rig = parts.Rig(MODEL, optim={"name": "sgd", "lr": 0.05}, epochs_per_step=2)
    metrics, model = rig.learner.step(1, batches), copy.deepcopy(MODEL)
    assert metrics["optim/updates"] == 4
    assert metrics["policy/clip_fraction"] > 0
    for batch, found in zip(batches * 2, rig.gradients, strict=True):
        old = [torch.tensor(example.sampler_logprobs) for example in batch]
        reference.assert_same(found, reference.gradients(model, batch, old=old))
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad


def learner_of(objective, **train):
    policy = Policy(copy.deepcopy(MODEL))
    optimizer = Optimizer(policy.model, OptimConfig(lr=1e-2), 9)
    return Learner(policy, optimizer, objective, TrainConfig(**train))


def test_rejected_token_leaves_the_kl_and_the_entropy_too():
    objective = methods.objective(rejection={"token_k2": 1e-12}, entropy_coef=1, kl_coef=1)
    assert learner_of(objective).step(1, [BATCH], kl_coef=1)["optim/grad_norm"] == 0


def test_importance_weights_leave_the_kl_and_the_entropy_alone():
    def norm(importance, batch):
        objective = methods.objective(importance=importance, entropy_coef=1, kl_coef=1)
        return learner_of(objective).step(1, [batch], kl_coef=1)["optim/grad_norm"]

    without = [example._replace(advantage=0.0) for example in BATCH]
    assert norm("token", without) == pytest.approx(norm("none", without), rel=1e-5)
    assert norm("token", BATCH) != pytest.approx(norm("none", BATCH), rel=1e-3)


def test_each_update_picks_with_new_draws_against_the_weights_that_began_the_step():
    draws, moves = [], []

    def pick(logprobs, old_logprobs, generator):
        draws.append(torch.rand((), generator=generator).item())
        moves.append(bool((logprobs - old_logprobs).abs().max() > 1e-3))
        return logprobs > 0

    objective = replace(methods.objective(loss="clip_cov"), pick=pick)
    for seed in (0, 1):
        learner = learner_of(objective, epochs_per_step=2, seed=seed)
        for step in (1, 2):
            learner.step(step, [BATCH])
    assert (len(set(draws)), moves) == (8, [False, True] * 4)
