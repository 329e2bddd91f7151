"""A line of `rollouts/` as the page shows it: a list of turns.

A turn has a `role` and `text`. One that the policy sampled has instead, where the tokenizer is at
hand, `tokens` with their `surprisals`: minus the log-probability, in thousandths. Any other
in a response is `given`. Its `images` each have a mark in its text.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from baton.images.values import MARK
from baton.records import Message, Span
from baton.report.runs import fair_share, short
from baton.support.secrets import hide

Line = dict[str, Any]
Turn = dict[str, Any]

MOST_CHARACTERS = 40_000  # of one text, or of an episode's texts
MOST_TOKENS = 16_000
_MOST_FRAME = 400  # characters
# Folders that lack the first may have the others.
_TOKENIZERS = (
    "tokenizer.json",
    "model/tokenizer.json",
    "checkpoints/*/*/description/tokenizer.json",
)
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_JOIN = 64  # tokens; it bounds the work on a stretch of bytes that are no text


class Vocabulary:
    """The text of each token, from the tokenizer file that a run folder keeps."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = {id for id, token in added.items() if token.special}
        self.special = {added[id].content for id in self._special_ids}
        # At the start of a text some tokenizers drop a space, so tokens are decoded after this.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self.text(self._lead))
        self._following = lru_cache(maxsize=2**17)(self._decode_following)

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[str, int]]:
        """Each token's text and 1, but tokens that share a character come with their count."""
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._following(*ids[start:end])
            is_last = end in (len(ids), start + _LONGEST_JOIN)
            if not text.endswith(_UNFINISHED) or is_last or ids[end] in self._special_ids:
                yield text, end - start
                start = end

    def _decode_following(self, *ids: int) -> str:
        return self.text([*self._lead, *ids])[self._lead_length :]


def find_vocabulary(folder: Path) -> Vocabulary | None:
    for path in chain.from_iterable(map(folder.glob, _TOKENIZERS)):
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception:  # that library raises no narrower type
            continue
        tokenizer.no_padding()
        return Vocabulary(tokenizer)
    return None


def prompt_of(line: Line, vocabulary: Vocabulary | None) -> dict[str, Any]:
    prompt = line["prompt"]
    turns = _of_messages([{"role": "", "content": prompt}] if isinstance(prompt, str) else prompt)
    group: dict[str, Any] = {"prompt": _shortened(turns), "templated": None}
    if vocabulary:
        ids, images = line["prompt_ids"], line.get("prompt_images", ())
        pieces = _marked(ids, (0, len(ids)), images, vocabulary) if images else None
        seen = "".join(pieces) if pieces else vocabulary.text(ids)
        group["templated"] = _clipped(seen, MOST_CHARACTERS // 4)
        group |= _with_images(images)
    return group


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
    for is_sampled, (start, end) in _stretches(line["response_mask"]):
        if is_sampled:
            yield _sampled(ids[start:end], line["logprobs"][start:end], vocabulary)
            continue
        images = [i for i in line.get("response_images", ()) if start <= i["runs"][0][0] < end]
        pieces = _marked(ids, (start, end), images, vocabulary)
        turns = [] if start in restarts else said[start, end]
        if framed := _framed(turns, pieces, vocabulary.special):
            yield from framed
            continue
        role = ", ".join(dict.fromkeys(turn["role"] for turn in turns)) or "context"
        role = "new sequence" if start in restarts else role
        yield {"role": role, "text": "".join(pieces), "given": True} | _with_images(images)
    yield from (turn for turn in said[None] if turn.get("unseen"))


def _marked(
    ids: Sequence[int], span: Span, images: Sequence[Mapping[str, Any]], vocabulary: Vocabulary
) -> list[str]:
    """The text of each token in `span`, with one mark for all those of an image."""
    pieces, (start, end) = [], span
    for image in images:
        pieces += [*(text for text, _ in vocabulary.pieces(ids[start : image["runs"][0][0]])), MARK]
        start = image["runs"][-1][1]
    return pieces + [text for text, _ in vocabulary.pieces(ids[start:end])]


def _with_images(images: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    shown = [[str(each["digest"]), int(each["width"]), int(each["height"])] for each in images]
    return {"images": shown} if shown else {}


def _of_episode(line: Line) -> Iterator[tuple[Turn, Span | None]]:
    """Each message as it is stored, and its place if that is known."""
    turns, spans = _of_messages(line.get("messages", ())), _spans(line)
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
    """The turns that were given in these tokens, with the template's text `before` and `after`.

    There are none if the template has changed one.
    """
    text, framed, done = "".join(pieces), [], 0
    ends = zip(pieces, accumulate(map(len, pieces)), strict=True)
    inside = {at for p, end in ends if p in special for at in range(end - len(p) + 1, end)}
    for turn in turns:
        # The template puts tokens of its own around an image.
        parts = re.split(f"({re.escape(MARK)})", turn["text"]) if "images" in turn else []
        places: list[Span] = []
        for part in list(filter(str.strip, parts)) or [turn["text"]]:
            if not (place := _find(part, text, places[-1][1] if places else done, inside)):
                return []
            places.append(place)
        before = _clipped(text[done : places[0][0]], _MOST_FRAME)
        framed.append(turn | {"before": before, "text": text[places[0][0] : places[-1][1]]})
        done = places[-1][1]
    if framed:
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
    turns = []
    for speaker, message in zip(_speakers(messages), messages, strict=True):
        parts = content if isinstance(content := message.get("content"), list) else []
        if images := [p["image"] for p in parts if isinstance(p, dict) and "image" in p]:
            message = message | {"content": "".join(part.get("text", MARK) for part in parts)}
        turns.append({"role": speaker, "text": _content(message)} | _with_images(images))
    return turns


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


def _speakers(messages: Sequence[Message]) -> Iterator[str]:
    """Who said each message. No message's text has a say in that.

    A result without a name, as OpenAI's clients send it, has that of the call it answers.
    """
    calls: Sequence[Mapping[str, Any]] = ()
    for message in messages:
        role, name, answers = message["role"], message.get("name"), message.get("tool_call_id")
        calls = message.get("tool_calls") or calls
        if answers and not name:
            names = [c.get("function", c).get("name") for c in calls if c.get("id") == answers]
            name = names[0] if len(names) == 1 else None
        yield f"{role} {name}" if name and role != "assistant" else str(role)


def _stretches(mask: Sequence[int]) -> Iterator[tuple[bool, Span]]:
    """Each run of tokens that were all sampled, or all given."""
    start = 0
    for is_sampled, run in groupby(mask):
        end = start + len(list(run))
        yield bool(is_sampled), (start, end)
        start = end


def _spans(line: Mapping[str, Any]) -> dict[int, Span | None]:
    """Each message's tokens by its index, where known. None for one that the model never saw."""
    if "message_spans" in line:
        return {n: span and (span[0], span[1]) for n, span in enumerate(line["message_spans"])}
    # Without stored spans, order settles them if the model wrote every assistant's message.
    is_own = [message["role"] == "assistant" for message in line.get("messages", ())]
    runs = groupby(range(len(is_own)), is_own.__getitem__)
    answers = [list(run) for own, run in runs if not own]
    spans: dict[int, Span | None] = {}
    if is_own and not is_own[-1]:
        spans |= dict.fromkeys(answers.pop())
    if answers and not line.get("restarts") and sum(is_own) == line.get("turns"):
        given = [span for is_sampled, span in _stretches(line["response_mask"]) if not is_sampled]
        if len(given) == len(answers):
            spans |= {n: span for run, span in zip(answers, given, strict=True) for n in run}
    return spans
