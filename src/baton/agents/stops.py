"""End a turn at a string. Samplers know only ids, so the turn is sampled in pieces."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import replace

from baton.records import Completion, Request, StopReason, TokenIds

Generate = Callable[[Request], Awaitable[Completion]]
Decode = Callable[[TokenIds], str]

_PIECE_TOKENS = 16  # the most that are sampled in vain


async def generate_until(
    generate: Generate, request: Request, stop: tuple[str, ...], decode: Decode
) -> tuple[Completion, str]:
    """The turn up to the token that completes a stop string, and its text before that string.

    A closing id is trained on, but is no part of the text. Other special tokens are.
    """
    turn, text = Completion((), (), (), StopReason.LENGTH), ""
    while turn.stop_reason is StopReason.LENGTH and len(turn.token_ids) < request.max_tokens:
        done = len(turn.token_ids)
        more = await generate(
            replace(
                request,
                prompt_ids=request.prompt_ids + turn.token_ids,
                max_tokens=min(request.max_tokens - done, _PIECE_TOKENS if stop else 2**62),
                sampled=request.sampled + done,
            )
        )
        turn = Completion(
            turn.token_ids + more.token_ids,
            turn.logprobs + more.logprobs,
            turn.policy_versions + more.policy_versions,
            more.stop_reason,
        )
        text = decode(turn.token_ids[: -1 if turn.stop_reason is StopReason.STOP else None])
        if any(string in text for string in stop):
            return _cut(turn, stop, decode)
    return turn, text


def _cut(turn: Completion, stop: tuple[str, ...], decode: Decode) -> tuple[Completion, str]:
    def holds(count: int) -> bool:
        text = decode(turn.token_ids[:count])
        return any(string in text for string in stop)

    count = bisect_left(range(len(turn.token_ids)), True, key=holds)
    ids, text = turn.token_ids[:count], decode(turn.token_ids[:count])
    end = min(text.find(string) for string in stop if string in text)
    cut = Completion(ids, turn.logprobs[:count], turn.policy_versions[:count], StopReason.STOP)
    return cut, text[:end]
