"""Losses in cases that are worked out from the formulas."""

import math

import methods
import pytest
import torch

from baton.algorithms import losses
from baton.algorithms.losses import kl
from baton.config.sections.algorithm import LOSSES
from baton.errors import ConfigError


def evaluate(loss, new, old, advantages, picked=None, **settings):
    """The tokens' losses and their gradients, for one response."""
    new = torch.tensor(new, dtype=torch.float64, requires_grad=True)
    values, _ = methods.objective(loss=loss, **settings).token_losses(
        {
            "logprobs": lambda: new,
            "old_logprobs": lambda: new.new_tensor(old),
            "advantages": lambda: new.new_tensor(advantages),
            "lengths": lambda: torch.tensor([len(new)]),
            "picked": lambda: torch.tensor(picked or [False] * len(new)),
        }
    )
    values.sum().backward()
    return values.tolist(), new.grad.tolist()


def test_the_config_knows_every_loss():
    assert sorted(LOSSES) == sorted(losses.LOSSES)


@pytest.mark.parametrize(
    ("old", "new", "advantage", "learns"),
    [
        (0.4, 0.65, 1, ["dppo_kl"]),  # it has moved by 0.25, at a KL of 0.129
        (0.6, 0.35, -1, ["dppo_kl"]),
        (0.85, 0.9995, 1, ["dppo_tv"]),  # by 0.1495, at a KL of 0.718
        (0.15, 0.0005, -1, ["dppo_tv"]),
        (0.1, 0.9, 1, []),
        (0.1, 0.9, -1, ["dppo_tv", "dppo_kl"]),  # against the advantage, nothing is held back
    ],
)
@pytest.mark.parametrize("loss", ["dppo_tv", "dppo_kl"])
def test_dppo_variants_stop_different_tokens(loss, old, new, advantage, learns):
    _, gradient = evaluate(loss, [math.log(new)], [math.log(old)], [advantage])
    assert gradient == pytest.approx([-advantage * min(new / old, 3) * (loss in learns)])


def test_dro_pulls_back_even_without_an_advantage():
    values, gradient = evaluate("dro", [-1, -1], [-3, -3], [2, 0], loss_kwargs={"beta": 0.5})
    assert (values, gradient) == ([3, 1], [-1, 1])


def test_cov_losses_treat_picked_tokens_alone():
    case = [-1, -1], [-1.1, -1.1], [2, 2], [True, False]
    plain = -2 * math.exp(0.1)
    assert evaluate("clip_cov", *case) == (pytest.approx([0, plain]),) * 2
    values, gradient = evaluate("kl_cov", *case, loss_kwargs={"coef": 3})
    assert (values, gradient) == (
        pytest.approx([plain + 0.3, plain]),
        pytest.approx([plain + 3, plain]),
    )


LOGPROBS = torch.tensor([2.0, -1.0, 1.5, -3.0, 0.5, 0.0]) - 4
ADVANTAGES = torch.tensor([1.0, -2.0, 1.0, -2.0, 1.0, 1.0])  # covariances: 2, 2, 1.5, 6, 0.5, 0


@pytest.mark.parametrize(("share", "places"), [(1e-9, [3]), (0.55, [0, 1, 3])])
def test_kl_cov_picks_the_largest_covariances_and_at_least_one(share, places):
    picked = losses.pick_for_kl_cov(LOGPROBS, ADVANTAGES, share=share)
    assert picked.nonzero().flatten().tolist() == places


def test_clip_cov_draws_among_unclipped_tokens_in_range():
    def pick(share, seed):
        old = LOGPROBS - torch.tensor([1.0, 0, 0, 0, 0, 0])  # the first is clipped already
        generator = torch.Generator().manual_seed(seed)
        picked = losses.pick_for_clip_cov(
            LOGPROBS, old, ADVANTAGES, generator, clip_low=0.2, clip_high=0.2, share=share
        )
        return tuple(picked.nonzero().flatten().tolist())

    assert pick(1, 0) == (1, 2)
    assert {pick(0.01, seed) for seed in range(20)} == {(1,), (2,)}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("gap", [100, -100])
def test_huge_log_ratio_gives_finite_losses_and_gradients(loss, gap):
    new, old = [min(gap, 0)] * 2, [min(-gap, 0)] * 2
    for advantage in (1, -1):
        values, gradient = evaluate(loss, new, old, [advantage] * 2)
        assert torch.tensor([values, gradient], dtype=torch.float32).isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
def test_only_losses_that_vanish_let_a_response_skip_the_model(loss):
    _, gradient = evaluate(loss, [-1, -2], [-2, -1], [0, 0], [True, True])
    assert (losses.LOSSES[loss] in losses.VANISHING) == (not any(gradient) and loss != "clip_cov")


@pytest.mark.parametrize("name", ["k1", "abs", "k2", "k3"])
def test_plus_keeps_the_value_and_takes_the_gradient_of_k2(name):
    new, reference = torch.tensor([-1.0, -90.0], requires_grad=True), torch.tensor([-1.5, -1.0])
    found = kl(new, reference, f"{name}+")
    found.sum().backward()
    assert found.tolist() == kl(new, reference, name).tolist()
    assert new.grad.tolist() == [0.5, -89]


def test_choosing_a_loss_brings_its_defaults_and_yields_to_the_users():
    algorithm = methods.configured(loss="gspo", clip_high=0.01)[0].algorithm
    assert (algorithm.clip_low, algorithm.clip_high) == (3e-4, 0.01)
    assert algorithm.aggregation == "seq-mean-token-mean"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logprobs: logprobs.mean(), "Return each token's loss"),
        (lambda advantages: advantages, "without a gradient"),
        (lambda logprobs: (logprobs, 3), "dict of tensors"),
        (lambda log_probs: log_probs, "Did you mean logprobs"),
    ],
)
def test_mistake_in_a_users_loss_is_named(function, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(function, [-1], [-1], [1])
