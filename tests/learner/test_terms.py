"""A teacher's terms and a second aggregation have the gradient that plain transformers gives."""

import dataclasses

import full_updates
import methods
import pytest
import reference
import tiny
import torch
from full_updates import KL_COEF, on_mask, two_steps

from baton.device.hardware import tuning
from baton.learner.forward import ForwardRunner
from baton.parallel.mesh import ParallelSizes

MODEL = tiny.model(tie_word_embeddings=True)
# The second has embeddings that the policy lacks, and some are among its likeliest.
TEACHERS = {
    "teacher[a]": tiny.model("qwen3", seed=1),
    "teacher[b]": tiny.model(seed=2, vocab_size=tiny.VOCAB + 41),
}
BATCH = [
    example._replace(teacher="teacher[a]" if place % 4 else "teacher[b]")
    for place, example in enumerate(full_updates.batch(MODEL))
]
PRESENT = [example for example in BATCH if example.trained]
LENGTHS = [example.trained for example in PRESENT]
OWN_TERM, TOP = {"teacher_in": "policy_gradient"}, {"teacher_estimator": "top_k"}
CASES = {
    "k3": {},
    "clamped k2": {"teacher_estimator": "k2", "teacher_clamp": 1, "teacher_temperature": 2},
    "own term": OWN_TERM | {"teacher_clamp": 1, "teacher_clip": [0.1, 0.3]},
    "weighted own term": OWN_TERM | {"bypass": None, "importance": "token"},
    "weighted, but for the teacher": {"bypass": None, "importance": "token"},
    "top-k": TOP | {"teacher_top_k": 20},
    "clamped top-k": TOP | {"teacher_top_k": 200, "teacher_min_logprob": -6, "teacher_clamp": 0.7},
    "top-k's own term": TOP | OWN_TERM,
    "by response": {"aggregation": "seq-mean-token-mean", "term_aggregation": "token-mean"},
}
USUAL = {"teacher": "t", "teacher_in": "loss", "teacher_coef": 0.7, "bypass": "ppo_clip"}
USUAL |= {"entropy_coef": 0.2, "kl_coef": KL_COEF}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return {role: tiny.save(tmp_path_factory.mktemp("t"), net) for role, net in TEACHERS.items()}


@pytest.fixture
def gradient(request, teachers, tmp_path):
    def of(case, size=1, model=MODEL, parallel=None, **layout):
        job = {"objective": methods.objective(**USUAL | CASES[case])}
        job |= {"parallel": parallel} if parallel else {}
        settings = {"path": tiny.save(tmp_path, model), "companions": teachers, "job": job}
        settings |= {"examples": BATCH, "readings": [], **layout}
        if size == 1:
            return two_steps(1, **settings)["gradients"][0][0]
        return request.getfixturevalue("on")(size, two_steps, **settings)[1]["gradients"][0][0]

    return of


def logits(model, example):
    ids = torch.tensor([example.prompt_ids + example.response_ids])
    every = model(ids).logits[0, len(example.prompt_ids) - 1 : -1]
    return every[torch.tensor(example.response_mask).bool()]


def clipped(ratio, advantages, low, high):
    gain = torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - low, 1 + high))
    return -torch.where(advantages < 0, torch.maximum(gain, 3 * advantages), gain)


def k3(own, other):
    return ((other - own).exp() - (other - own) - 1).clamp(max=10)


def expected(case, model=MODEL):
    chosen = USUAL | CASES[case]
    temperature = chosen.get("teacher_temperature", 1)
    every = torch.cat([logits(model, e) for e in PRESENT]).log_softmax(-1)
    rows = [(logits(TEACHERS[e.teacher], e) / temperature).log_softmax(-1) for e in PRESENT]
    theirs = torch.cat([row[:, : tiny.VOCAB] for row in rows]).detach()
    ids = on_mask([torch.tensor(e.response_ids) for e in PRESENT], PRESENT)
    new, taught = (each[range(len(ids)), ids] for each in (every, theirs))
    sampled = on_mask([torch.tensor(e.sampler_logprobs) for e in PRESENT], PRESENT)
    ratio = (new - (sampled if chosen["bypass"] else new.detach())).exp()
    weights = 1 if chosen["bypass"] else (new.detach() - sampled).exp().clamp(max=2)

    match chosen.get("teacher_estimator", "k3" if chosen["teacher_in"] == "loss" else "k1"):
        case "k1":
            divergence = new - taught
        case "k2":
            divergence = (new - taught) ** 2 / 2
        case "k3":
            divergence = k3(new, taught)
        case _:
            best, places = theirs.topk(chosen.get("teacher_top_k", 32))
            floor = chosen.get("teacher_min_logprob", -torch.inf)
            best, own = best.clamp(min=floor), every.gather(1, places).clamp(min=floor)
            divergence = (best.exp() * (best - own)).sum(1).clamp(min=0)
    if limit := chosen.get("teacher_clamp"):
        assert 0 < (divergence.abs() > limit).sum() < len(divergence)
        divergence = divergence.clamp(-limit, limit)
    if chosen["teacher_in"] == "policy_gradient":
        clips = chosen.get("teacher_clip", [0.2, 0.2])
        divergence = weights * clipped(ratio, -divergence.detach(), *clips)

    advantages = torch.cat([torch.tensor(e.advantage).expand(e.trained) for e in PRESENT])
    of_policy = weights * clipped(ratio, advantages, 0.2, 0.2)
    if "aggregation" in chosen:
        of_policy = torch.stack([row.mean() for row in of_policy.split(LENGTHS)])
    held = k3(new, torch.tensor([p for e in PRESENT for p in e.reference_logprobs]))
    terms = 0.7 * divergence + KL_COEF * held + 0.2 * (every.exp() * every).sum(-1)
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(of_policy.mean() + terms.mean(), parameters)
    return dict(zip(names, found, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(gradient, case):
    reference.assert_same(gradient(case, tokens=24), expected(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["own term", "clamped top-k", "top-k", "by response"])
@pytest.mark.parametrize(
    "layout",
    [
        {"tokens": 24},
        {"shard_size": 1},
        {"parallel": ParallelSizes(tensor=2)},
        {"parallel": ParallelSizes(sequence=2), "tokens": 24},
    ],
    ids=str,
)
def test_on_two_ranks(gradient, case, layout):
    """With data parallelism, only the first has examples for the second teacher."""
    reference.assert_same(gradient(case, 2, **layout), expected(case))


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["gemma2", "stablelm"])
def test_top_k_with_a_soft_cap_and_off_the_fast_path(gradient, kind, size):
    model = tiny.model(kind, **{"final_logit_softcapping": 2.0} if kind == "gemma2" else {})
    reference.assert_same(gradient("top-k", size, model, tokens=24), expected("top-k", model))


@pytest.mark.parametrize("is_own_head", [False, True])
def test_top_k_in_chunks_of_a_few_tokens(gradient, monkeypatch, is_own_head):
    small = dataclasses.replace(tuning(torch.device("cpu")), head_chunk=16 * tiny.VOCAB)
    for module in ("head", "policy"):
        monkeypatch.setattr(f"baton.model.{module}.tuning", lambda _: small)
    if is_own_head:
        monkeypatch.setattr("baton.model.policy.why_not_fast", lambda _: "it is under test")
        monkeypatch.setattr("baton.model.split._at_linear_layer", lambda *_: None)
    reference.assert_same(gradient("top-k"), expected("top-k"))


def test_each_token_goes_through_its_own_teacher_once(teachers, tmp_path, monkeypatch):
    job = {"objective": methods.objective(**USUAL)}
    worker, _ = full_updates.load(1, tiny.save(tmp_path, MODEL), companions=teachers, job=job)
    read, seen = ForwardRunner.read_all, []

    def counting(runner, examples, head):
        seen.append([example.teacher for example in examples])
        return read(runner, examples, head)

    monkeypatch.setattr(ForwardRunner, "read_all", counting)
    worker.forward_backward(BATCH, job["objective"], KL_COEF, True)
    worker.update([BATCH], 1, [], KL_COEF)
    assert seen == [[e.teacher for e in PRESENT if e.teacher == role] for role in TEACHERS]


def test_critic_is_summed_as_the_terms_are(tmp_path):
    path = tiny.save(tmp_path, MODEL)
    settings = {"examples": BATCH, "readings": [], "companions": {"critic": path}}
    apart, usual = (
        two_steps(1, path, job={"objective": methods.objective(**chosen)}, **settings)
        for chosen in (CASES["by response"], {})
    )
    reference.assert_same(apart["gradients"][1][0], usual["gradients"][1][0])
