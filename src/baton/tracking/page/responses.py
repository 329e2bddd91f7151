"""A line of `rollouts/` as the page shows it: a list of turns.

A turn has a `role` and `text`. One that the policy sampled has instead, where the tokenizer is at
hand, `tokens` with their `surprisals`: minus the log-probability, in thousandths. Any other
in a response is `given`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from baton.records import Message, Span
from baton.support.secrets import hide
from baton.tracking.page.encoding import fair_share, short
from baton.tracking.page.speakers import spans_of, speakers_of, stretches
from baton.tracking.page.vocabulary import Vocabulary

Line = dict[str, Any]
Turn = dict[str, Any]

MOST_CHARACTERS = 40_000  # of one text, or of an episode's texts
MOST_TOKENS = 16_000
_MOST_FRAME = 400  # characters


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
        plain = [{"role": "assistant", "text": line["response"]}]
        turns = [turn for turn, _ in _of_episode(line)] or plain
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
    ids, restarts = line["response_ids"], line.get("restarts", ())
    said = defaultdict(list)
    for turn, span in _of_episode(line):
        said[span].append(turn)
    for is_sampled, (start, end) in stretches(line["response_mask"]):
        if is_sampled:
            yield _sampled(ids[start:end], line["logprobs"][start:end], vocabulary)
            continue
        pieces = [piece for piece, _ in vocabulary.pieces(ids[start:end])]
        if start in restarts:
            yield {"role": "new sequence", "text": "".join(pieces), "given": True}
        else:
            yield from _framed(said[start, end], pieces, vocabulary.special)
    yield from (turn for turn in said[None] if turn.get("unseen"))


def _of_episode(line: Line) -> Iterator[tuple[Turn, Span | None]]:
    """Each message as it is stored, and its place if that is known."""
    turns, spans = _of_messages(line.get("messages", ())), spans_of(line)
    for index, turn in enumerate(turns):
        if index not in spans:
            yield turn | ({} if turn["role"] == "assistant" else {"given": True}), None
        elif (span := spans[index]) is None:
            yield turn | {"given": True, "unseen": True}, None
        else:
            is_sampled = any(line["response_mask"][slice(*span)])
            yield turn | ({} if is_sampled else {"given": True}), span


def _sampled(ids: Sequence[int], logprobs: Sequence[float], vocabulary: Vocabulary) -> Turn:
    tokens, surprisals, start = [], [], 0
    for text, count in vocabulary.pieces(ids):
        logprob = sum(logprobs[start : start + count])
        tokens.append(text)
        surprisals.append(round(-1000 * logprob) if math.isfinite(logprob) else None)
        start += count
    return {"role": "assistant", "tokens": tokens, "surprisals": surprisals}


def _framed(turns: Sequence[Turn], pieces: Sequence[str], special: Container[str]) -> list[Turn]:
    """The turns that were given in these tokens, with the template's text `before` and `after`."""
    text, framed, done = "".join(pieces), [], 0
    ends = zip(pieces, accumulate(map(len, pieces)), strict=True)
    inside = {at for p, end in ends if p in special for at in range(end - len(p) + 1, end)}
    for turn in turns:
        if not (place := _find(turn["text"], text, done, inside)):  # the template has changed it
            break
        before = _clipped(text[done : place[0]], _MOST_FRAME)
        framed.append(turn | {"before": before, "text": text[slice(*place)]})
        done = place[1]
    if not turns or len(framed) < len(turns):
        role = ", ".join(dict.fromkeys(turn["role"] for turn in turns)) or "context"
        return [{"role": role, "text": text, "given": True}]
    framed[-1]["after"] = _clipped(text[done:], _MOST_FRAME)
    return framed


def _find(said: str, text: str, start: int, inside: Container[int]) -> Span | None:
    """As it is or as JSON spells it, and with neither end `inside` a special token."""
    for spelling in (said.strip(), json.dumps(said, ensure_ascii=False)[1:-1]):
        at = start - 1
        while (at := text.find(spelling, at + 1)) >= 0:
            if at not in inside and at + len(spelling) not in inside:
                return at, at + len(spelling)
    return None


def _of_messages(messages: Sequence[Message]) -> list[Turn]:
    pairs = zip(speakers_of(messages), messages, strict=True)
    return [{"role": speaker, "text": _content(message)} for speaker, message in pairs]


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
    """responses.js knows this sentence."""
    return f"\n[… the report leaves out {count:,} {unit} …]\n"
