"""One episode's tokens. They are only appended to, so each keeps the context it was sampled in."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, takewhile
from typing import Any

import xxhash

from baton.chat.turns import Template, Tools
from baton.config import RolloutConfig
from baton.errors import AgentError
from baton.records import (
    Completion,
    Draw,
    LastTurn,
    Message,
    Reply,
    Request,
    Rollout,
    Span,
    StopReason,
    TokenIds,
)
from baton.tools import Parser


@dataclass(slots=True)
class _Sequence:
    """A conversation whose every request has extended the one before."""

    tools: Tools
    start: TokenIds
    seed: int
    messages: list[Message] = field(default_factory=list)
    opening: int = 0  # how many of the messages `start` holds
    ids: list[int] = field(default_factory=list)  # after `start`, as are the next three
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # in `ids`, of the messages after the opening
    turn: "TurnText | None" = None  # the last
    routes: bytes = b""  # of `start` and `ids`, but for the last token

    def add(self, given: TokenIds, turn: Completion) -> None:
        self.ids += given + turn.token_ids
        self.mask += [0] * len(given) + [1] * len(turn.token_ids)
        self.logprobs += (0.0,) * len(given) + turn.logprobs
        self.versions += turn.policy_versions[:1] * len(given) + turn.policy_versions
        self.routes += turn.routes[len(self.routes) :]  # other weights may have read those anew

    def add_spans(self, given: TokenIds, turn: Completion) -> None:
        """Of the messages that the last `add` was for. The last of them is the model's."""
        start = len(self.ids) - len(turn.token_ids)
        others = len(self.messages) - self.opening - len(self.spans) - 1
        self.spans += [*[(start - len(given), start)] * others, (start, len(self.ids))]

    def is_extended_by(self, messages: Sequence[Message], tools: Tools) -> bool:
        return (
            tools == self.tools
            and len(messages) >= len(self.messages)
            and all(a == b or _gist(a) == _gist(b) for a, b in zip(self.messages, messages))  # noqa: B905
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """What a run's episodes have in common."""

    generate: "Generate"
    template: Template
    parser: Callable[[], Parser]
    config: RolloutConfig
    prompt_room: int
    routes_every: int


class Transcript:
    """`complete` is the one way to the model, for `Chat` and for the endpoint."""

    def __init__(self, setting: Setting, draw: Draw, step: int, key: str, has_turns: bool) -> None:
        """`key` decides the draws."""
        assert setting.config.max_response_tokens is not None
        self._setting, self._draw, self._key, self._has_turns = setting, draw, key, has_turns
        self._group, self._left = f"{step}/{draw.group}", setting.config.max_response_tokens
        self._sequences: list[_Sequence] = []
        self._turn, self._is_closed = asyncio.Lock(), False
        self._askers: set[asyncio.Task[Any]] = set()
        self._template = setting.template.of_row(draw.prompt)
        self._texts: list[TurnText] = []
        self._last, self._turns, self._refusals = LastTurn("", False), 0, 0
        self._stop_reason = StopReason.STOP
        every = setting.routes_every if setting.config.temperature else 0
        self._wants_routes = every > 0 and xxhash.xxh64_intdigest(key.encode()) % every == 0
        self.activity = 0  # changes with every request
        # Set to end the episode: with the sampler's error or an AgentError, or else with None.
        self.over: asyncio.Future[Exception | None] = asyncio.Future()

    @property
    def is_generating(self) -> bool:
        return self._turn.locked()

    def close(self) -> list[asyncio.Task[Any]]:
        """Take no more requests. Returns the tasks that still wait for one, to be cancelled."""
        self._is_closed = True
        return list(self._askers)

    async def complete(
        self, messages: list[Message], tools: Tools, max_tokens: int | None, stop: tuple[str, ...]
    ) -> Reply:
        asker = asyncio.current_task()
        assert asker is not None
        if self._is_closed:
            await asyncio.sleep(0)  # an agent that retries for ever must not hold the loop
            raise asyncio.CancelledError
        self.activity += 1
        self._askers.add(asker)
        try:
            async with self._turn:
                reply = await self._complete(messages, tools or None, max_tokens, stop)
        except Exception as error:  # an agent that catches it must not go on to a reward
            self._end(error)
            raise
        finally:
            self._askers.remove(asker)
        if reply is None:
            self._refusals += 1
            if self._refusals > self._setting.config.max_turns:
                self._end(None)
                await asyncio.Future()  # until the agent is cancelled
            empty = {"role": "assistant", "content": ""}
            return Reply("", empty, (), (), self._stop_reason, 0)
        return reply

    def rollout(self, name: str, latest: Sequence[Message]) -> Rollout:
        """`latest` is the agent's own list, whose last messages the model may not have seen."""
        prompt, parts = self._draw.prompt, self._sequences
        if parts:
            prompt = replace(prompt, token_ids=parts[0].start)
        starts = [(), *(part.start for part in parts[1:])][: len(parts)]
        pairs = list(zip(starts, parts, strict=True))
        said = list(self._said(latest)) if self._has_turns else []
        return Rollout(
            id=name,
            group=self._draw.group,
            prompt=prompt,
            response="\n".join(each.text for each in self._texts),
            response_ids=tuple(chain(*([*s, *p.ids] for s, p in pairs))),
            response_mask=tuple(chain(*([0] * len(s) + p.mask for s, p in pairs))),
            logprobs=tuple(chain(*([0.0] * len(s) + p.logprobs for s, p in pairs))),
            policy_versions=tuple(chain(*(p.versions[:1] * len(s) + p.versions for s, p in pairs))),
            stop_reason=self._stop_reason,
            temperature=self._setting.config.temperature,
            routes=tuple(part.routes for part in parts) if self._wants_routes else (),
            turns=self._turns,
            messages=tuple(message for message, _ in said),
            message_spans=tuple(span for _, span in said),
            restarts=tuple(accumulate(len(s) + len(p.ids) for s, p in pairs[:-1])),
            episode_end=self._last,
        )

    def _said(self, latest: Sequence[Message]) -> Iterator[tuple[Message, Span | None]]:
        """The messages after the prompt, each with its place in `response_ids`."""
        parts, offset = self._sequences, 0
        for part in parts:
            if part is not parts[0]:
                opening = offset, offset + len(part.start)
                yield from ((message, opening) for message in part.messages[: part.opening])
                offset = opening[1]
            spans = [(offset + start, offset + end) for start, end in part.spans]
            yield from zip(part.messages[part.opening :], spans, strict=True)
            offset += len(part.ids)
        if parts and parts[-1].is_extended_by(latest, parts[-1].tools):
            yield from ((message, None) for message in latest[len(parts[-1].messages) :])

    async def _complete(
        self, messages: list[Message], tools: Tools, max_tokens: int | None, stop: tuple[str, ...]
    ) -> Reply | None:
        config, source = self._setting.config, self._setting.template.source
        if self._refusals:
            return None
        if self._turns == config.max_turns:
            self._stop_reason = StopReason.TURNS
            return None
        sequence, given, cost = self._place(messages, tools)
        if cost >= self._left:
            self._stop_reason = StopReason.LENGTH
            return None
        request = Request(
            prompt_ids=(*sequence.start, *sequence.ids, *given),
            max_tokens=min(self._left - cost, max_tokens or self._left),
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            stop_ids=source.stop_ids,
            seed=sequence.seed,
            sampled=len(sequence.ids) + len(given),
            group=self._group,
            may_continue=self._has_turns,
            wants_routes=self._wants_routes,
        )
        own = self._turn_text(sequence, messages, given, request.prompt_ids)
        turn, text = await generate_until(self._setting.generate, request, stop, own.following)
        is_closed = turn.stop_reason is StopReason.STOP and turn.token_ids[-1] in source.stop_ids
        may_go_on = (
            turn.stop_reason is StopReason.LENGTH and cost + len(turn.token_ids) < self._left
        )
        text = own.add(turn.token_ids[: -1 if is_closed else None], text, may_go_on)
        message: Message = {"role": "assistant", "content": text}
        if tools and self._has_turns:
            message = self._setting.parser().parse(
                text,
                token_ids=turn.token_ids,
                context_ids=request.prompt_ids,
                schemas=tools,
                call_prefix=f"call{self._turns:04d}",  # Mistral wants nine letters and digits
            )
        if own is not sequence.turn:
            self._texts.append(own)
        has_ended = turn.stop_reason is StopReason.STOP and not message.get("tool_calls")
        sequence.turn, self._last = own, LastTurn(own.marked, has_ended)
        if not sequence.ids:
            sequence.opening = len(messages)
            self._sequences.append(sequence)
        sequence.add(given, turn)
        sequence.messages += deepcopy([*messages[len(sequence.messages) :], message])
        if self._has_turns:
            sequence.add_spans(given, turn)
        self._left -= cost + len(turn.token_ids)
        self._turns, self._stop_reason = self._turns + 1, turn.stop_reason
        context = len(request.prompt_ids)
        return Reply(text, message, turn.token_ids, turn.logprobs, turn.stop_reason, context)

    def _turn_text(
        self, sequence: _Sequence, messages: list[Message], given: TokenIds, context: TokenIds
    ) -> "TurnText":
        """The sequence's last if the model goes on with it, and else a new one."""
        if sequence.turn and not given:
            return sequence.turn
        template, new = self._template, messages[len(sequence.messages) :]
        closing = takewhile(lambda message: message["role"] == "assistant", reversed(new))
        said = [message["content"] for message in closing][::-1]
        is_open = sequence.turn and sequence.ids[-1] not in template.source.stop_ids
        if sequence.turn and is_open and len(said) == len(new):  # the agent writes into the turn
            said.insert(0, sequence.turn.marked)
        thought = template.open_thought(context, "".join(said))
        return TurnText(template.source.decode_following, thought)

    def _place(self, messages: list[Message], tools: Tools) -> tuple[_Sequence, TokenIds, int]:
        """The sequence that the turn goes on, the ids to add first, and what the budget loses."""
        template, prompt, count = self._template, self._draw.prompt, len(self._sequences)
        extended = [each for each in self._sequences if each.is_extended_by(messages, tools)]
        if extended:
            sequence = max(reversed(extended), key=lambda each: len(each.messages))
            new = messages[len(sequence.messages) :]
            given = template.join(sequence.messages, new, tools, sequence.ids[-1])
            return sequence, given, len(given)
        is_rows = (messages, tools) == (template.messages(prompt), prompt.tools)
        start = prompt.token_ids if is_rows else template.start(messages, tools)
        if not count and len(start) > self._setting.prompt_room:
            raise AgentError(
                f"The agent's first request has {len(start)} tokens, but there is room for "
                f"{self._setting.prompt_room}. Raise data.max_prompt_tokens, or shorten it."
            )
        if not start:
            raise AgentError("The agent's messages give no tokens. Add one with some text.")
        key = f"{self._key}/{count}" if count else self._key
        sequence = _Sequence(deepcopy(tools), start, xxhash.xxh64_intdigest(key.encode()))
        return sequence, (), len(start) if count else 0

    def _end(self, error: Exception | None) -> None:
        if not self.over.done():
            self.over.set_result(error)


def _gist(message: Message) -> object:
    """What is left of a message when an agent has copied it by hand."""
    calls = [call.get("function", {}) for call in message.get("tool_calls") or ()]
    named = [(call.get("name"), call.get("arguments")) for call in calls]
    return message["role"], message["content"].strip(), named


# JOINED End a turn at a string. Samplers know only ids, so the turn is sampled in pieces.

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
        rest = request.after(turn)
        turn += await generate(
            replace(rest, max_tokens=min(rest.max_tokens, _PIECE_TOKENS)) if stop else rest
        )
        text = decode(turn.token_ids[: -1 if turn.stop_reason is StopReason.STOP else None])
        if any(string in text for string in stop):
            return _cut(turn, len(request.prompt_ids), stop, decode)
    return turn, text


def _cut(
    turn: Completion, context: int, stop: tuple[str, ...], decode: Decode
) -> tuple[Completion, str]:
    def holds(count: int) -> bool:
        text = decode(turn.token_ids[:count])
        return any(string in text for string in stop)

    count = bisect_left(range(len(turn.token_ids)), True, key=holds)
    ids, text = turn.token_ids[:count], decode(turn.token_ids[:count])
    end = min(text.find(string) for string in stop if string in text)
    kept = len(turn.routes) * (context + count - 1) // (context + len(turn.token_ids) - 1 or 1)
    logprobs, versions = turn.logprobs[:count], turn.policy_versions[:count]
    cut = Completion(ids, logprobs, versions, StopReason.STOP, turn.routes[:kept])
    return cut, text[:end]


# JOINED The text of a turn that is sampled in several requests.

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass(slots=True)
class TurnText:
    """It is always decoded whole, since a request may end inside a character."""

    decode: Callable[[TokenIds], str]
    open_thought: str  # the mark of the thought in which it begins
    ids: TokenIds = ()
    text: str = ""
    _given: int = 0  # characters that replies have had
    _decoded: tuple[TokenIds, str] = ((), "")  # the latest

    @property
    def marked(self) -> str:
        return self.open_thought + self.text

    def following(self, ids: TokenIds) -> str:
        """What `ids` would add to the text that replies have had."""
        return self._whole(self.ids + ids)[self._given :]

    def add(self, ids: TokenIds, following: str, may_go_on: bool) -> str:
        """The reply's text. An unfinished character waits for the next, if one may come."""
        self.ids += ids
        self.text = self._whole(self.ids)
        finished = self.text.rstrip(_UNFINISHED) if may_go_on else self.text
        self._given = max(self._given, len(finished))
        return following.rstrip(_UNFINISHED) if may_go_on else following

    def _whole(self, ids: TokenIds) -> str:
        if ids != self._decoded[0]:
            self._decoded = ids, self.decode(ids)
        return self._decoded[1]
