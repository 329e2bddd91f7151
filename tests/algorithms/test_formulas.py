import math

import parts
import pytest
import torch

from baton.algorithms import grpo, ppo


def test_grpo_divides_by_the_unbiased_deviation():
    assert grpo(torch.tensor([1.0, 0.0, 0.0, 0.0])).tolist() == pytest.approx(
        [1.5, -0.5, -0.5, -0.5], abs=1e-5
    )


@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.1] * 7, [1e9 + 0.1] * 7, [5.0]])
def test_group_without_spread_has_no_advantage(rewards):
    assert not grpo(torch.tensor(rewards, dtype=torch.float64)).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [
        (1.25, 2, -2.5, True),
        (1.5, 2, -2.6, False),
        (0.5, 2, -1.0, True),
        (0.5, -2, 1.8, False),
        (2.5, -2, 5.0, True),
        (4.0, -2, 6.0, False),
    ],
)
def test_ppo_clips_each_side_at_its_own_limit(ratio, advantage, loss, has_gradient):
    new = torch.tensor([math.log(ratio)], requires_grad=True)
    found, numbers = ppo(
        new, torch.zeros(1), torch.tensor([advantage]), clip_low=0.1, clip_high=0.3, dual_clip=3
    )
    found.backward()
    assert found.item() == pytest.approx(loss)
    assert new.grad.item() == pytest.approx(loss if has_gradient else 0)
    assert numbers["clip_fraction"].item() != has_gradient


def test_huge_log_ratio_gives_finite_gradients():
    new = torch.tensor([100.0, 100.0, -100.0, -100.0], requires_grad=True)
    loss, _ = parts.PPO(new, torch.zeros(4), torch.tensor([1.0, -1.0, 1.0, -1.0]))
    loss.sum().backward()
    assert loss.isfinite().all()
    assert new.grad.isfinite().all()
