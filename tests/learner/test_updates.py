import copy
import math

import parts
import pytest
import reference
import tiny
import torch
from parts import Rig

from baton.config import OptimConfig
from baton.errors import TrainingError
from baton.learner.optimizer import learning_rate

MODEL = tiny.model(tie_word_embeddings=True)
UNCHECKED = {"max_logprob_gap": 1e9}  # for batches that the present weights did not sample


def test_clipped_adamw_steps_equal_torchs():
    optim = {"lr": 1e-2, "weight_decay": 0.1, "betas": (0.8, 0.9)}
    rig = Rig(MODEL, optim={**optim, "max_grad_norm": 0.1}, **UNCHECKED)
    model = copy.deepcopy(MODEL)
    adamw = torch.optim.AdamW(model.parameters(), **optim)
    for step in (1, 2, 3):
        examples = parts.batch(MODEL, seed=step)
        expected = reference.gradients(model, examples)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        metrics = rig.learner.step(step, [examples])
        assert metrics["optim/grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert norm > 0.1
        reference.assert_same(rig.gradients[-1], expected)
        for name, weight in model.named_parameters():  # Adam magnifies rounding near zero
            weight.grad = rig.gradients[-1][name]
        adamw.step()
    reference.assert_same(rig.weights(), dict(model.named_parameters()), 1e-6)


def test_schedule_warms_up_and_then_follows_a_cosine():
    config = OptimConfig(lr=1, warmup_steps=2, schedule="cosine", min_lr_ratio=0.2)
    rates = [learning_rate(config, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.6 + 0.08**0.5, 0.6, 0.6 - 0.08**0.5])
    assert learning_rate(OptimConfig(lr=3), 6, 6) == 3
    assert [learning_rate(OptimConfig(lr=3, warmup_steps=2), n, None) for n in (1, 99)] == [1.5, 3]
    assert [learning_rate(config, 9, steps) for steps in (2, 6)] == pytest.approx([0.2, 0.2])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_gradient_is_skipped_and_repeats_stop_the_run(poison):
    good = parts.batch(MODEL)
    bad = [*good, good[1]._replace(advantage=poison)]
    rig = Rig(MODEL, optim={"lr": 1e-2, "weight_decay": 0.1}, **UNCHECKED)
    rig.learner.step(1, [bad, bad, bad, bad, good])
    weights, state = rig.weights(), copy.deepcopy(rig.optimizer.inner.state_dict()["state"])
    metrics = rig.learner.step(2, [bad] * 4)
    assert (metrics["optim/skipped_updates"], metrics["optim/updates"]) == (4, 0)
    torch.testing.assert_close(rig.weights(), weights, atol=0, rtol=0)
    torch.testing.assert_close(rig.optimizer.inner.state_dict()["state"], state, atol=0, rtol=0)
    with pytest.raises(TrainingError, match="not finite in 5 updates in a row"):
        rig.learner.step(3, [bad])


def test_bfloat16_keeps_small_updates_in_float32_masters():
    half = copy.deepcopy(MODEL).bfloat16()
    examples = parts.batch(MODEL)
    moves = []
    for model in (half, copy.deepcopy(half).float()):
        rig = Rig(model, optim={"lr": 1e-6}, micro_batch_tokens=30, **UNCHECKED)
        before = rig.weights()["model.norm.weight"]
        for step in range(1, 21):
            rig.learner.step(step, [examples])
        moves.append(rig.weights()["model.norm.weight"] - before)
        moments = [state["exp_avg"] for state in rig.optimizer.inner.state.values()]
        assert {moment.dtype for moment in moments} == {torch.float32}
    assert moves[1].abs().min() > 1e-5
    assert (moves[0] - moves[1]).abs().median() < 1e-6


def test_bfloat16_gradient_is_near_float32s_and_reaches_the_model(tune):
    tune(head_chunk=3 * tiny.VOCAB)
    examples = parts.batch(MODEL)
    rig = Rig(copy.deepcopy(MODEL).bfloat16(), optim={"lr": 0.1}, micro_batch_tokens=30)
    reference.assert_same(rig.gradient(examples), reference.gradients(MODEL, examples), 0.1)
    for name, weight in rig.policy.model.named_parameters():
        assert torch.equal(weight, rig.weights()[name].bfloat16())


@pytest.mark.parametrize("advantage", [1.0, 0.0])
@pytest.mark.parametrize("place", [0, 1])
def test_stale_sampler_stops_the_run_before_the_update(advantage, place):
    rig = Rig(MODEL, optim={"lr": 1e-3})
    stale = [e._replace(advantage=advantage) for e in parts.batch(MODEL)]
    rig.learner.step(1, [parts.batch(MODEL)])
    weights = rig.weights()
    with pytest.raises(TrainingError, match=r"(?s)step 2 the log-probability gap.*older weights"):
        rig.learner.step(2, [[]] * place + [stale])
    torch.testing.assert_close(rig.weights(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_stored_transposed_get_the_same_update(dtype):
    usual, transposed = copy.deepcopy(MODEL).to(dtype), copy.deepcopy(MODEL).to(dtype)
    weight = transposed.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    rigs = [Rig(model, optim={"lr": 0.01}) for model in (usual, transposed)]
    for rig in rigs:
        rig.gradient(parts.batch(MODEL))
    reference.assert_same(rigs[1].weights(), rigs[0].weights())
