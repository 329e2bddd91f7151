"""The records that the stages of a step hand to each other. Token ids are the truth."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from operator import index
from typing import Any, Literal, NamedTuple, Self

from baton.arrays import Floats, Ints, Mask
from baton.errors import SessionError
from baton.images import ImageRef
from baton.reasoning import reply_of

__all__ = ["Completion", "StopReason"]  # what a user's own engine returns

Message = dict[str, Any]
Metrics = dict[str, float]
TokenIds = tuple[int, ...] | Ints  # a prompt's are a tuple, and a response's an array
Numbers = tuple[float, ...] | Floats
Flags = tuple[int, ...] | Mask
Span = tuple[int, int]  # a start and an end, as in a slice
# What the trainers' models can say of each sampled token, without learning from it.
Reading = Literal["logprobs", "reference", "teacher", "values", "energies"]
ROLE_PREFIX = "role/"  # of a role's whole reward, in `Score.extras`


class ImageSpan(NamedTuple):
    """Where an image lies among some token ids."""

    image: ImageRef
    runs: tuple[Span, ...]  # the tokens that its features replace; other ones may lie between

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]


Images = tuple[ImageSpan, ...]  # in the order of their tokens


def moved(images: Images, by: int) -> Images:
    """The same, with so many more tokens before them."""
    return tuple(
        ImageSpan(image, tuple((start + by, end + by) for start, end in runs))
        for image, runs in images
    )


def keyed(ids: TokenIds, images: Images) -> TokenIds:
    """`ids` with each image's key for its tokens. Only these say whether two prefixes are equal."""
    if not images:
        return ids
    keys = list(ids)
    for image, runs in images:
        for start, end in runs:
            keys[start:end] = [image.key] * (end - start)
    return tuple(keys)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row of the data, ready to sample from."""

    index: int  # among the data set's rows, from 0, counted before long prompts are dropped
    origin: str  # where a person finds the row, such as "train.csv, line 7"
    content: str | list[Message]  # the row's task, without `system` or `data.system_prompt`
    token_ids: TokenIds
    answer: Any = None
    source: str | None = None  # the row's `data_source`
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row
    tools: list[dict[str, Any]] | None = None  # the schemas that it shows
    system: str | None = None  # from the row's column
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own
    read: frozenset[str] = frozenset()  # the columns that all of the above came from
    is_joined: bool = False  # whether `content` has more than the prompt's own column
    images: Images = ()  # in `token_ids`
    set_name: str | None = None  # of its entry, where `data.train` or `data.val` lists several

    @property
    def label(self) -> str | None:
        """The source under which its metrics come."""
        return self.source or self.set_name


@dataclass(frozen=True, slots=True)
class Draw:
    """One visit to a prompt. Its responses form a group."""

    prompt: Prompt
    epoch: int = 0

    @property
    def group(self) -> str:
        return f"{self.epoch}-{self.prompt.index}"


class StopReason(StrEnum):
    """Why a response or a turn has ended."""

    STOP = "stop"  # the model sampled an end-of-sequence id or a stop string
    LENGTH = "length"
    TURNS = "turns"  # the agent asked for more than `rollout.max_turns`
    ERROR = "error"  # the agent failed, or something that it depends on
    ABORT = "abort"  # cut off by a hand-over; another request continues it, so no rollout has this


@dataclass(frozen=True, slots=True)
class Request:
    """A request to a sampler. It carries every setting: no model default fills a gap."""

    prompt_ids: TokenIds
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    top_k: int | None
    stop_ids: frozenset[int]
    seed: int  # 64 bits that, with a token's position, decide that token's draw
    sampled: int = 0  # how many of `prompt_ids` are the response so far; positions count from here
    group: str = ""  # requests with the same one share a prefix, and so a sampler
    may_continue: bool = False  # a later turn may extend the response, so it stays in the cache
    wants_routes: bool = False
    images: Images = ()  # in `prompt_ids`
    stop: tuple[str, ...] = ()  # a sampler may return early, with LENGTH, once it has written one

    def after(self, completion: "Completion") -> Self:
        """The request for what is left to sample once `completion` has been."""
        if not (tokens := completion.token_ids):
            return self
        return replace(
            self,
            prompt_ids=Ints(self.prompt_ids) + tokens,
            max_tokens=self.max_tokens - len(tokens),
            sampled=self.sampled + len(tokens),
        )


@dataclass(frozen=True, slots=True)
class Completion:
    """A sampler's answer to a request. It takes any sequences, and holds them as arrays."""

    token_ids: TokenIds
    logprobs: Numbers  # of softmax(logits / temperature), before any top-p or top-k cut
    policy_versions: TokenIds
    stop_reason: StopReason
    # If wanted, a mixture's choices of experts for the prompt and all tokens but the last.
    routes: bytes = b""

    def __post_init__(self) -> None:
        for name, kind in (("token_ids", Ints), ("logprobs", Floats), ("policy_versions", Ints)):
            object.__setattr__(self, name, kind(getattr(self, name)))

    def __add__(self, more: "Completion") -> "Completion":
        """This one, continued by `more`."""
        if not (self.token_ids or self.routes):
            return more
        return Completion(
            self.token_ids + more.token_ids,
            self.logprobs + more.logprobs,
            self.policy_versions + more.policy_versions,
            more.stop_reason,
            self.routes + more.routes[len(self.routes) :],  # as sampled, not as read again
        )


@dataclass(frozen=True, slots=True)
class Reply:
    """One turn of the model's. It has no tokens if the episode's tokens or turns are used up."""

    text: str
    message: Message  # the assistant's, with any `tool_calls` parsed
    token_ids: TokenIds
    logprobs: Numbers
    stop_reason: StopReason
    context_tokens: int
    stop_string: str | None = None  # the one that ended it
    thought_mark: str = ""  # the model's own, of a thought that `text` begins in or with

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))


@dataclass(frozen=True, slots=True)
class Score:
    """A response's reward. If that failed, `error` says why. Without a value it is left out."""

    value: float | None
    extras: Mapping[str, float] = field(default_factory=dict)  # further numbers to log
    error: str | None = None
    pred: str | None = None  # the answer that the reward read in the response; "" if it found none
    texts: Mapping[str, str] = field(default_factory=dict)  # for rollouts/, from TRL's log_extra

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times as fast as a dataclass's own, and the driver gets two for each rollout."""
        return Score, (self.value, self.extras, self.error, self.pred, self.texts)

    @classmethod
    def failure(cls, error: str) -> Self:
        """The response may have caused it, so it counts. `floored` settles its value."""
        return cls(0.0, error=error)

    @classmethod
    def outage(cls, error: str) -> Self:
        """The response had no part in it."""
        return cls(None, error=error)

    @property
    def is_failure(self) -> bool:
        return self.value is not None and self.error is not None


class LastTurn(NamedTuple):
    """The model's last turn of an episode, which is what a reward reads."""

    text: str  # after the mark of any thought that was open where it began
    ended: bool  # the model had finished, and was not waiting for a tool


class TurnCredit(NamedTuple):
    """One of the model's turns, with its role and its reward."""

    role: str  # "" outside any role
    start: int  # in a `Rollout` among its `response_ids`, and in a summary among the sampled ones
    end: int
    reward: float  # once the episode is scored, a role's last turn has its final reward too


@dataclass(frozen=True, slots=True)
class Rollout:
    """One response to a prompt, with its tokens as the model saw them.

    The four per-token fields have one length. Text that was not sampled lacks the last two.
    """

    id: str
    group: str
    prompt: Prompt
    response: str
    response_ids: TokenIds
    response_mask: Flags  # 1 on the tokens that the policy sampled
    logprobs: Numbers
    policy_versions: TokenIds
    stop_reason: StopReason
    score: Score = Score(None)
    advantage: float | Numbers | None = None  # None where it was left out of the loss
    temperature: float | None = None  # that it was sampled at
    weights_id: str = ""  # tells a session's own weights from others of the same version
    routes: tuple[bytes, ...] = ()  # for each of its sequences, as in a Completion, if recorded
    # An agent's episode has these too.
    turns: int = 1  # the model's
    messages: tuple[Message, ...] = ()  # those after the prompt
    # For each, the ids that it came in, shared by those given together. None if it was never given.
    message_spans: tuple[Span | None, ...] = ()
    restarts: tuple[int, ...] = ()  # places in `response_ids` where a sequence starts from nothing
    counts: Mapping[str, float] = field(default_factory=dict)  # of what its tools did
    tool_rewards: tuple[float, ...] = ()
    episode_end: LastTurn | None = None  # None where that is all of `response`
    images: Images = ()  # in `response_ids`, from its tools and its agent
    # Its turns in the order of time, if any episode of its group has roles or rewards a turn.
    credits: tuple[TurnCredit, ...] = ()

    @classmethod
    def from_tokens(
        cls,
        prompt_ids: Iterable[int],
        response_ids: Iterable[int],
        response_mask: Iterable[int] | None = None,
        logprobs: Iterable[float] = (),
        temperature: float | None = None,
    ) -> Self:
        """A rollout of your own. `logprobs` are those of whatever sampled it, at `temperature`."""
        try:
            prompt, ids = (tuple(map(index, each)) for each in (prompt_ids, response_ids))
            mask = (1,) * len(ids) if response_mask is None else tuple(map(_flag, response_mask))
            numbers = tuple(map(float, logprobs))
        except (TypeError, ValueError, RuntimeError) as error:
            raise SessionError(
                f"A rollout cannot be made of these ({error}). Give flat lists of numbers, as in "
                "tokenizer(text).input_ids."
            ) from None
        return cls(
            id="",
            group="",
            prompt=Prompt(0, "a rollout of your own", "", prompt),
            response="",
            response_ids=ids,
            response_mask=mask,
            logprobs=numbers,
            policy_versions=(),
            stop_reason=StopReason.STOP,
            temperature=temperature,
        )

    @property
    def prompt_ids(self) -> TokenIds:
        return self.prompt.token_ids

    def examples(self, version: int | None, **values: Any) -> list["Example"]:
        """Its sequences, of which most have one, for a learner whose weights have `version`.

        `values` are fields of an `Example`: a number, or one for each sampled token.
        A restart's context is its prompt, and so is shared in the learner's tree like any other.
        """
        ids, mask, examples = keyed(self.response_ids, self.images), self.response_mask, []
        prompt = keyed(self.prompt_ids, self.prompt.images)
        for number, (start, end) in enumerate(pairwise((0, *self.restarts, len(ids)))):
            first = mask.index(1, start) if start else 0
            before, after = mask[:first].count(1), mask[end:].count(1)
            own = slice(before, mask.count(1) - after)
            fields: dict[str, Any] = {
                n: v[own] if isinstance(v, Sequence) and not isinstance(v, str) else v
                for n, v in values.items()
            }
            images = tuple(each for each in self.images if start <= each.start < end)
            images = moved(images, -start if start else len(prompt))
            examples.append(
                Example(
                    prompt_ids=tuple(ids[start:first]) if start else prompt,
                    response_ids=ids[first:end],
                    response_mask=mask[first:end],
                    sampler_logprobs=self.logprobs[first:end],
                    advantage=0.0,
                    is_stale=version is None
                    or self.policy_versions[first] < version,  # they only rise
                    tokens_before=before,
                    tokens_after=after,
                    routes=self.routes[number] if self.routes else b"",
                    images=images if start else self.prompt.images + images,
                )._replace(**fields)
            )
        return examples

    @property
    def last_turn(self) -> LastTurn:
        return self.episode_end or LastTurn(self.response, self.stop_reason is StopReason.STOP)

    @property
    def reply(self) -> str:
        """The last turn without its reasoning."""
        return reply_of(*self.last_turn).text


def _flag(value: Any) -> int:
    return (0, 1).index(value)


class Example(NamedTuple):
    """One sequence of a rollout, with all that a learner needs of it. Its ids are `keyed`."""

    prompt_ids: TokenIds
    response_ids: TokenIds
    response_mask: Flags
    sampler_logprobs: Numbers
    advantage: float | Numbers  # this and the later ones hold the tokens with mask 1 only
    is_stale: bool = False  # older weights than the learner's sampled some of it
    reference_logprobs: Numbers = ()
    values: Numbers = ()  # the critic's, before this step
    returns: Numbers = ()
    tokens_before: int = 0  # trained ones in its episode's other sequences
    tokens_after: int = 0
    routes: bytes = b""  # the sampler's, as in a Completion
    old_logprobs: Numbers = ()  # for the loss's ratio, in place of the learner's own
    joins_previous: bool = False  # the loss must get it in one call with the example before it
    images: Images = ()  # in the prompt and the response together
    teacher: str = "teacher"  # the role of the model that reads it
    teacher_logprobs: Any = None  # an array, [tokens] or for `teacher_ids` [tokens, k]
    teacher_ids: Any = None  # the teacher's likeliest at each token

    @property
    def trained(self) -> int:
        """Its tokens with mask 1."""
        return self.response_mask.count(1)


@dataclass(slots=True)
class Progress:
    """What the driver carries from one step to the next, as of the last that has updated."""

    drawn: int = 0  # prompts so far
    kl_scale: float = 1.0  # the adaptive coefficient over `algorithm.kl_coef`
    sources: dict[str, Any] | None = None  # the prompt sources' state, where `drawn` is not all
