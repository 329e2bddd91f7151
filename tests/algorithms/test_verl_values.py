"""Numbers that verl returned, against what a config with the same settings computes."""

import json
from itertools import compress, groupby
from pathlib import Path

import methods
import pytest
import torch

from baton.algorithms import response_weights
from baton.algorithms.losses import kl, value_loss

VALUES = json.loads(Path(__file__).with_name("verl_values.json").read_text())
INPUTS = VALUES["inputs"]
MASK = torch.tensor(INPUTS["mask"], dtype=torch.bool)
LENGTHS = MASK.sum(1)
KEYS = {
    "norm_adv_by_std_in_grpo": "divide_by_std",
    "clip_ratio_low": "clip_low",
    "clip_ratio_high": "clip_high",
    "clip_ratio_c": "dual_clip",
    "loss_agg_mode": "aggregation",
    "loss_scale_factor": "limit",
}


def entries(kind):
    return pytest.mark.parametrize("entry", VALUES[kind], ids=lambda e: e.get("name", kind))


def settings(entry):
    return {KEYS.get(key, key): value for key, value in entry["settings"].items()}


def flat(rows):
    return torch.tensor(rows, dtype=torch.float64)[MASK]


def assert_close(found, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(
        torch.as_tensor(found, dtype=torch.float64), expected, atol=1e-5, rtol=0
    )


def assert_loss(losses, weights, leaf, loss, gradient):
    total = (losses * weights.repeat_interleave(LENGTHS)).sum()
    total.backward()
    assert_close(total.detach(), loss)
    assert_close(leaf.grad, flat(gradient))


@entries("advantages")
def test_advantages(entry):
    rollouts = [
        methods.rollout(
            score,
            mask[:length],
            greedy=methods.rollout(greedy) if entry["name"] == "remax" else None,
        )
        for score, mask, length, greedy in zip(
            *(INPUTS[key] for key in ("score", "mask", "length", "greedy_score")), strict=True
        )
    ]
    named = groupby(zip(INPUTS["group"], rollouts, strict=True), key=lambda pair: pair[0])
    groups = [[rollout for _, rollout in members] for _, members in named]
    values = [list(compress(*pair)) for pair in zip(INPUTS["values"], INPUTS["mask"], strict=True)]
    readings = {"values": values} if "returns" in entry else None
    chosen = {"advantage": entry["name"], **settings(entry)}
    found = methods.advantages(groups, readings, **chosen)
    assert_close([row + [0] * (6 - len(row)) for row in found], entry["advantages"])
    if readings:
        (examples,) = methods.assign(groups, readings, **chosen).updates
        assert_close([value for e in examples for value in e.returns], flat(entry["returns"]))


@entries("policy_losses")
def test_policy_losses(entry):
    chosen = settings(entry) | {"loss": entry["name"].replace("vanilla", "ppo")}
    if entry["name"] == "geo_mean":
        del chosen["aggregation"]  # verl ignores it, and takes what is baton's default here
    objective, logprobs = methods.objective(**chosen), flat(INPUTS["logp"]).requires_grad_()
    losses, _ = objective.token_losses(
        {
            "logprobs": lambda: logprobs,
            "old_logprobs": lambda: flat(INPUTS["old_logp"]),
            "advantages": lambda: flat(INPUTS["advantages"]),
            "lengths": lambda: LENGTHS,
        }
    )
    assert_loss(losses, objective.weights(LENGTHS), logprobs, entry["loss"], entry["grad_logp"])


@entries("kl")
def test_kl(entry):
    logprobs = flat(INPUTS["logp"]).requires_grad_()
    estimates = kl(logprobs, flat(INPUTS["ref_logp"]), entry["name"])
    estimates.sum().backward()
    assert_close(estimates.detach(), flat(entry["per_token"]))
    assert_close(logprobs.grad, flat(entry["grad_logp_of_sum"]))


@entries("value_loss")
def test_value_loss(entry):
    values, given = flat(INPUTS["new_values"]).requires_grad_(), entry["settings"]
    losses, _ = value_loss(
        values, flat(INPUTS["values"]), flat(INPUTS["returns"]), clip=given["cliprange_value"]
    )
    weights = response_weights(LENGTHS, given["loss_agg_mode"], 6)
    assert_loss(losses, weights, values, entry["loss"], entry["grad_new_values"])
