"""Let a loss choose among an update's tokens, whichever ranks and micro-batches they are in."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from baton.algorithms.calls import call
from baton.learner.reader import per_token
from baton.model.ranks import Ranks
from baton.records import Example


def pick_tokens(
    pick: Callable[..., Tensor],
    examples: Sequence[Example],
    logprobs: Sequence[Tensor],
    old_logprobs: Sequence[Tensor],
    ranks: Ranks,
    seed: str,
) -> list[Tensor]:
    """For each of this rank's examples, which of its tokens are picked. All ranks call this."""
    host = torch.device("cpu")
    own = [
        (
            # Ordered by content, so that a draw falls on the same token on any number of ranks.
            xxh3_64_intdigest(repr((e.prompt_ids, e.response_ids, e.response_mask)).encode()),
            torch.stack([new.to(host), old.to(host), per_token([e.advantage], [e], host)]),
        )
        for e, new, old in zip(examples, logprobs, old_logprobs, strict=True)
    ]
    shares = ranks.gather(own)
    if not own:
        return []
    rows = [row for share in shares for row in share]
    order = sorted(range(len(rows)), key=lambda index: (rows[index][0], rows[index][1][2].sum()))
    new, old, advantages = torch.cat([rows[index][1] for index in order], dim=1).double()
    offer = {
        "logprobs": lambda: new,
        "old_logprobs": lambda: old,
        "advantages": lambda: advantages,
        "generator": lambda: torch.Generator().manual_seed(xxh3_64_intdigest(seed.encode())),
    }
    picked = call(pick, offer, "algorithm.loss").split([rows[i][1].shape[1] for i in order])
    by_row, first = dict(zip(order, picked, strict=True)), sum(map(len, shares[: ranks.team]))
    return [by_row[first + index].to(row.device) for index, row in enumerate(logprobs)]
