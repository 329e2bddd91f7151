"""Which server gets which request."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from baton.records import Request

S = TypeVar("S", bound=Hashable)

_PROMPT_COST = 1 / 8  # of a prompt's token, beside a sampled one


def cost(request: Request) -> float:
    return len(request.prompt_ids) * _PROMPT_COST + request.max_tokens


def _episode(request: Request) -> str:
    return f"{request.group}/{request.seed}"


def assign(
    requests: Mapping[int, Request], loads: Mapping[S, float], homes: dict[str, S]
) -> dict[S, list[int]]:
    """Each server's tickets, in rising order. A group goes to its home, or else gets one.

    That is the least loaded server. Only a group that exceeds a server's fair share is divided.
    """
    groups: dict[str | int, list[int]] = defaultdict(list)
    for ticket, request in sorted(requests.items()):
        own = _episode(request)
        groups[own if own in homes else request.group or ticket].append(ticket)
    costs = {ticket: cost(request) for ticket, request in requests.items()}
    load = dict(loads)
    shares: dict[S, list[int]] = defaultdict(list)
    fair = (sum(load.values()) + sum(costs.values())) / len(load)
    for name, tickets in groups.items():
        group = name if isinstance(name, str) else ""
        home = homes.get(group) if homes.get(group) in load else None
        whole = sum(costs[ticket] for ticket in tickets)
        pieces = math.ceil(whole / fair - 1e-9) if home is None else 1
        for piece in range(pieces):
            server = min(load, key=load.__getitem__) if home is None else home
            shares[server] += tickets[piece::pieces]
            load[server] += sum(costs[ticket] for ticket in tickets[piece::pieces])
            if group:
                homes[group] = server
            if pieces > 1:  # a later turn goes where the earlier ones are cached
                homes.update({_episode(requests[t]): server for t in tickets[piece::pieces]})
    return {server: sorted(tickets) for server, tickets in shares.items() if tickets}
