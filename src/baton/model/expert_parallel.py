"""Send each token to the ranks that have its experts, and bring their outputs back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.model import exchanges
from baton.model.exchanges import Group

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # from states, choices and their weights


def spread_experts(layer: Any, experts: Group, tensor: Group | None) -> None:
    """`layer` is transformers' own, and holds this rank's run of the experts."""
    layer.num_experts //= experts.size()
    forward: Experts = partial(_dispatched, layer.forward, layer.num_experts, experts)
    vars(layer)["forward"] = partial(_dealt, forward, tensor) if tensor else forward


def _dealt(
    forward: Experts, group: Group, states: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Tensor ranks have the same tokens, so each sees to a share of them."""
    ranks, count = group.size(), len(states)

    def own(rows: Tensor) -> Tensor:
        return exchanges.own_part(
            F.pad(rows, (0, 0, 0, -count % ranks)).unflatten(0, (ranks, -1)), group
        )

    outputs = exchanges.stacked(forward(own(states), own(choices), own(weights)), group)
    return outputs.flatten(0, 1)[:count].clone()  # FSDP2 warns of a view


def _dispatched(
    forward: Experts, held: int, group: Group, states: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    if group.size() == 1:
        return forward(states, choices, weights)
    wanted, order = choices.flatten().sort(stable=True)
    counts = torch.zeros(group.size() * held, dtype=torch.int64, device=states.device)
    counts.index_add_(0, wanted, torch.ones_like(wanted))
    arriving = exchanges.swapped(counts, group)
    sent, received = torch.stack([counts, arriving]).view(2, -1, held).sum(2).tolist()
    rows = exchanges.swapped(states[order // choices.shape[1]], group, sent, received)
    own = torch.arange(held, device=states.device).repeat(group.size())
    own = own.repeat_interleave(arriving, output_size=len(rows))
    # One row more, since experts that got none would have no gradient for FSDP2 to reduce.
    rows, own = F.pad(rows, (0, 0, 0, 1)), F.pad(own, (0, 1))
    outputs = forward(rows, own[:, None], weights.new_ones(len(rows), 1))[:-1]
    outputs = exchanges.swapped(outputs, group, received, sent)[order.argsort()]
    return (outputs.unflatten(0, choices.shape) * weights[..., None]).sum(1).to(states.dtype)
