"""The checked prompts of a run, with what plays and scores them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, TypeVar

from baton.config import Config
from baton.config.data_values import FromPython
from baton.data import PromptSet, load_prompts
from baton.data.columns import fold, unread_columns
from baton.data.dataset_class import with_class_rows
from baton.errors import ConfigError, DataError
from baton.loops.loop import Loop, read_sets
from baton.loops.streams import Streams
from baton.model import ModelSource
from baton.plan import (
    Generation,
    MakeScorer,
    Plan,
    Workload,
    check_embedded,
    open_policy,
    with_response_limit,
)
from baton.plan.algorithm import Algorithm
from baton.plan.models import Role, check_teachers
from baton.records import Prompt, keyed
from baton.support.progress import phase

_STREAM_PROMPT_TOKENS = 4096

PromptLoop = TypeVar("PromptLoop", bound=Loop[Any])


@dataclass(frozen=True, slots=True)
class PromptData:
    """The checked prompts of `baton train` or `baton eval`, with what plays and scores them."""

    config: Config
    source: ModelSource
    generation: Generation
    train: PromptSet
    val: PromptSet
    streams: Streams
    stream_room: int  # the longest prompt that a stream may give later, or 0 without one
    seeing: set[Role] = field(default_factory=set)  # teachers that have been found to take images

    @classmethod
    def read(cls, config: Config, stack: ExitStack, make_scorer: MakeScorer) -> Self:
        generation = Generation.open(
            config, stack, make_scorer, needs_reward=not config.algorithm.teacher
        )
        config, source = open_policy(config)
        config, room = with_response_limit(config, source)
        limit, agents = config.data.max_prompt_tokens or room, generation.agents
        rows = with_class_rows(generation.with_rows(config), source)
        streams = Streams(rows, stack)
        is_opened = any(isinstance(entry, FromPython) for entry in streams.entries)
        train, val = read_sets(
            rows.changed({"data.train": streams.entries}) if is_opened else rows,
            source,
            lambda files, key: load_prompts(
                files,
                rows.data,
                source.tokenizer,
                limit,
                key,
                agents.tools_for,
                source.processor,
                config.reward.runs_code,
            ),
            PromptSet([], 0),
            lambda found: found.prompts,
        )
        prompts, response = [*train.prompts, *val.prompts], config.rollout.max_response_tokens or 0
        if room and (long := next((p for p in prompts if len(p.token_ids) > room), None)):
            raise ConfigError(
                f"The prompt at {long.origin} has {len(long.token_ids)} tokens, which with "
                f"rollout.max_response_tokens ({response}) exceeds the model's context of "
                f"{room + response}. Set data.max_prompt_tokens to {room} or less."
            )
        check_embedded(((p.origin, keyed(p.token_ids, p.images)) for p in prompts), source)
        generation.check_images(config, source, prompts)
        check_teachers(config, train.prompts, seeing := set[Role]())
        generation.scorer.check(prompts)
        with phase("Checking the rows for the agents"):
            agents.prepare(source, prompts, room)
        stream_room = 0
        if streams.by_place:
            longest = max(len(prompt.token_ids) for prompt in prompts)
            wanted = config.data.max_prompt_tokens or max(2 * longest, _STREAM_PROMPT_TOKENS)
            stream_room = min(wanted, room or wanted)
            agents.get_ready(source, agents.has_turns, stream_room)
        return cls(config, source, generation, train, val, streams, stream_room, seeing)

    def check_later(self, prompts: list[Prompt]) -> None:
        """Check a stream's further prompts as the first were, within what those have planned."""
        generation, source = self.generation, self.source
        if (pictured := next((p for p in prompts if p.images), None)) and not self._has_images():
            raise DataError(
                f"{pictured.origin} has an image, but the run was planned for rows without, as the "
                "first were. Have the stream begin with a row that has one."
            )
        check_embedded(((p.origin, keyed(p.token_ids, p.images)) for p in prompts), source)
        check_teachers(self.config, prompts, self.seeing)
        generation.scorer.check(prompts)
        generation.agents.prepare(source, prompts, generation.agents.prompt_room)

    def _has_images(self) -> bool:
        return any(prompt.images for prompt in chain(self.train.prompts, self.val.prompts))

    def loop(
        self, kind: Callable[..., PromptLoop], config: Config, algorithm: Algorithm | None
    ) -> PromptLoop:
        """`config` is this one's, with the sizes of a step filled in."""
        train, val, generation = self.train.prompts, self.val.prompts, self.generation
        lengths = [len(prompt.token_ids) for prompt in train or val]
        longest = max(len(prompt.token_ids) for prompt in (*train, *val))
        least = (train or val)[lengths.index(min(lengths))]
        shortest = keyed(least.token_ids, least.images)
        workload = Workload(
            longest_prompt=max(longest, self.stream_room),
            prompt_room=generation.agents.prompt_room,
            val_prompts=len(val),
            has_turns=generation.agents.has_turns,
            has_images=self._has_images()
            or (generation.agents.has_turns and not self.source.processor.refusal),
            shortest_prompt=tuple(token for token in shortest if token >= 0),  # without images
        )
        tokens = max(*lengths, self.stream_room) + (config.rollout.max_response_tokens or 0)
        plan = Plan.of(config, self.source, workload, algorithm, generation, tokens)
        named = {fold(name) for name in generation.scorer.columns | generation.agents.columns}
        if isinstance(config.algorithm.teacher, dict):
            key = config.algorithm.teacher_key
            named |= {fold(key), fold(key.partition(".")[0])}
        unread = (c for p in (*train, *val) for c in unread_columns(p.columns, p.read | named))
        return kind(
            plan, train, val, self.train.dropped + self.val.dropped, list(dict.fromkeys(unread))
        )
