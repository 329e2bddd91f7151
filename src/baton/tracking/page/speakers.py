"""Who said each of an episode's messages, and in which tokens. No message's text has a say."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from baton.records import Message, Span


def speakers_of(messages: Sequence[Message]) -> Iterator[str]:
    """A result without a name, as OpenAI's clients send it, has that of the call it answers."""
    calls: Sequence[Mapping[str, Any]] = ()
    for message in messages:
        role, name, answers = message["role"], message.get("name"), message.get("tool_call_id")
        calls = message.get("tool_calls") or calls
        if answers and not name:
            names = [c.get("function", c).get("name") for c in calls if c.get("id") == answers]
            name = names[0] if len(names) == 1 else None
        yield f"{role} {name}" if name and role != "assistant" else str(role)


def stretches(mask: Sequence[int]) -> Iterator[tuple[bool, Span]]:
    """Each run of tokens that were all sampled, or all given."""
    start = 0
    for is_sampled, run in groupby(mask):
        end = start + len(list(run))
        yield bool(is_sampled), (start, end)
        start = end


def spans_of(line: Mapping[str, Any]) -> dict[int, Span | None]:
    """By the message's index, where it is known. None for one that the model never saw."""
    if "message_spans" in line:
        return {n: span and (span[0], span[1]) for n, span in enumerate(line["message_spans"])}
    return _spans_by_order(line)


def _spans_by_order(line: Mapping[str, Any]) -> dict[int, Span | None]:
    """For a line without spans. Order settles them if the model wrote every assistant's message."""
    is_own = [message["role"] == "assistant" for message in line.get("messages", ())]
    runs = groupby(range(len(is_own)), is_own.__getitem__)
    answers = [list(run) for own, run in runs if not own]
    spans: dict[int, Span | None] = {}
    if is_own and not is_own[-1]:
        spans |= dict.fromkeys(answers.pop())
    if answers and not line.get("restarts") and sum(is_own) == line.get("turns"):
        given = [span for is_sampled, span in stretches(line["response_mask"]) if not is_sampled]
        if len(given) == len(answers):
            spans |= {n: span for run, span in zip(answers, given, strict=True) for n in run}
    return spans
