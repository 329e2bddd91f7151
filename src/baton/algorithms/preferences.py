"""Losses on pairs of answers, of which one is preferred: DPO and its relatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.config.sections.algorithm import PreferenceLoss


def pair_terms(
    log_ratios: Tensor, lengths: Tensor, kind: PreferenceLoss, beta: float
) -> dict[str, Tensor]:
    """Each pair's loss and metrics, [pairs].

    `log_ratios` is log(policy / reference) of each whole answer, and `lengths` its tokens. Both are
    [pairs, 2], with the chosen answer first. With d as the difference within a pair:

    sigmoid       -log sigmoid(beta d)
    sigmoid_norm  the same, with each log-ratio divided by its length
    ipo           (d - 1 / (2 beta))^2, divided likewise
    """
    chosen, rejected = (log_ratios if kind == "sigmoid" else log_ratios / lengths).unbind(1)
    lead = chosen - rejected
    return {
        "loss": (lead - 1 / (2 * beta)).square() if kind == "ipo" else -F.logsigmoid(beta * lead),
        "accuracy": (lead.sign() + 1) / 2,  # a tie counts half
        "margin": beta * lead,
        "chosen_reward": beta * chosen,
        "rejected_reward": beta * rejected,
    }


def dpo(
    logprobs: Tensor, advantages: Tensor, lengths: Tensor, *, kind: PreferenceLoss, beta: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Its pair's loss on each token, [tokens], where answers come as chosen, rejected, chosen, ...

    `advantages` holds, on each token, the reference's mean log-probability of that answer.
    """
    answers = (logprobs - advantages).split(lengths.tolist())
    log_ratios, lengths = torch.stack([each.sum() for each in answers]), lengths.view(-1, 2)
    terms = pair_terms(log_ratios.view(-1, 2), lengths, kind, beta)
    return terms.pop("loss").repeat_interleave(lengths.sum(1), output_size=len(logprobs)), terms
