"""A line of `rollouts/` as the page shows it: a list of turns.

A turn has a `role` and `text`. One that the policy sampled has instead, where the tokenizer is at
hand, `tokens` with their `surprisals`: minus the log-probability, in thousandths.
"""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from baton.records import Message
from baton.tracking.page.encoding import fair_share, short
from baton.tracking.page.vocabulary import Vocabulary
from baton.tracking.secrets import hide

Line = dict[str, Any]
Turn = dict[str, Any]

MOST_CHARACTERS = 40_000  # of one text, or of an episode's texts
MOST_TOKENS = 16_000


def prompt_of(line: Line, vocabulary: Vocabulary | None) -> dict[str, Any]:
    prompt = line["prompt"]
    turns = _of_messages([{"role": "", "content": prompt}] if isinstance(prompt, str) else prompt)
    seen = vocabulary and _clipped(vocabulary.text(line["prompt_ids"]), MOST_CHARACTERS // 4)
    return {"prompt": _shortened(turns), "templated": seen}


def response_of(line: Line, vocabulary: Vocabulary | None) -> dict[str, Any]:
    mask, advantage = line["response_mask"], line["advantage"]
    if by_token := isinstance(advantage, list):
        advantage = fmean([a for a, own in zip(advantage, mask, strict=True) if own] or [0])
    turns = list(_of_tokens(line, vocabulary)) if vocabulary else []
    if not _agree(turns, line):
        plain = [{"role": "assistant", "content": line["response"]}]
        turns = _of_messages(line.get("messages") or plain)
    sampled = [value for value, own in zip(line["logprobs"], mask, strict=True) if own]
    facts = {
        "extras": {name: short(value) for name, value in line["reward_extras"].items()},
        "error": line["reward_error"] and _clipped(hide(line["reward_error"]), 2000),
        "by_token": by_token,
        "episode": "messages" in line,
    }
    return {
        "id": str(line["id"]),
        "reward": short(line["reward"]),
        "advantage": short(advantage),
        "stop": str(line["stop_reason"]),
        "length": len(mask),
        "logprob": short(fmean(sampled)) if sampled else None,
        "turns": _shortened(turns),
    } | {name: value for name, value in facts.items() if value}


def _agree(turns: Sequence[Turn], line: Line) -> bool:
    """A tokenizer that is not the run's must not put words into the model's mouth."""
    decoded = "".join(token for turn in turns for token in turn.get("tokens", ()))
    decoded, said = ("".join(text.split()) for text in (decoded, line["response"]))
    if "messages" not in line:
        return bool(turns) and decoded.startswith(said)
    rest = iter(decoded)  # an episode's text lacks the ends of its turns
    return bool(turns) and all(character in rest for character in said)


def _of_tokens(line: Line, vocabulary: Vocabulary) -> Iterator[Turn]:
    ids, mask, restarts = line["response_ids"], line["response_mask"], line.get("restarts", ())
    answers = _answers(line.get("messages", ()))
    start = 0
    for is_sampled, run in groupby(mask):
        end = start + len(list(run))
        if is_sampled:
            yield _sampled(ids[start:end], line["logprobs"][start:end], vocabulary)
        else:
            text = "".join(piece for piece, _ in vocabulary.pieces(ids[start:end]))
            is_restart = start in restarts
            yield {"role": "new sequence", "text": text} if is_restart else _given(text, answers)
        start = end
    if line.get("messages") and line["messages"][-1]["role"] != "assistant":
        yield from (turn | {"unseen": True} for turn in _of_messages(answers[-1]))


def _sampled(ids: Sequence[int], logprobs: Sequence[float], vocabulary: Vocabulary) -> Turn:
    tokens, surprisals, start = [], [], 0
    for text, count in vocabulary.pieces(ids):
        logprob = sum(logprobs[start : start + count])
        tokens.append(text)
        surprisals.append(round(-1000 * logprob) if math.isfinite(logprob) else None)
        start += count
    return {"role": "assistant", "tokens": tokens, "surprisals": surprisals}


def _answers(messages: Sequence[Message]) -> list[list[Message]]:
    """What came between the model's turns."""
    runs = groupby(messages, lambda message: message["role"] != "assistant")
    return [list(run) for is_answer, run in runs if is_answer]


def _given(text: str, answers: Sequence[Sequence[Message]]) -> Turn:
    """Tokens that the model was given. The template's own are kept `before` and `after`."""
    found = []
    for messages in answers:
        for spell in (str.strip, lambda said: json.dumps(said, ensure_ascii=False)[1:-1]):
            first, last = spell(_content(messages[0])), spell(_content(messages[-1]))
            if first in text and last in text:
                end = text.rindex(last) + len(last)
                start = min(text.index(first), end) if messages[1:] else end - len(last)
                found.append((end - start, start, end, messages))
    if not found:
        return {"role": "context", "text": text}
    _, start, end, messages = max(found, key=lambda each: each[0])
    role = ", ".join(dict.fromkeys(map(_role, messages)))
    frame = {"before": _clipped(text[:start], 400), "after": _clipped(text[end:], 400)}
    return {"role": role, "text": text[start:end]} | frame


def _of_messages(messages: Sequence[Message]) -> list[Turn]:
    return [{"role": _role(message), "text": _content(message)} for message in messages]


def _role(message: Message) -> str:
    is_named = message["role"] != "assistant" and message.get("name")
    return f"{message['role']} {message['name']}" if is_named else str(message["role"])


def _content(message: Message) -> str:
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    parts = filter(None, [message.get("content"), *calls])
    return "\n".join(p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts)


def _shortened(turns: Sequence[Turn]) -> list[Turn]:
    """The longest turns lose their middles, until all of them fit."""
    tokens = fair_share([len(turn.get("tokens", ())) for turn in turns], MOST_TOKENS) // 2
    characters = fair_share([len(turn.get("text", "")) for turn in turns], MOST_CHARACTERS)
    kept = []
    for turn in turns:
        if "text" in turn:
            turn = turn | {"text": _clipped(turn["text"], characters)}
        elif (extra := len(turn["tokens"]) - 2 * tokens) > 1:
            middles = {"tokens": _omission(extra, "tokens"), "surprisals": None}
            turn = turn | {
                k: [*turn[k][:tokens], m, *turn[k][-tokens:]] for k, m in middles.items()
            }
        kept.append(turn)
    return kept


def _clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return text[:half] + _omission(len(text) - 2 * half, "characters") + text[-half:]


def _omission(count: int, unit: str) -> str:
    return f"\n[… the report leaves out {count:,} {unit} …]\n"
