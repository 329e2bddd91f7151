"""From a rollout to the sequences that the learner takes. Most have one."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from baton.records import Example, Rollout


def sequences(rollout: Rollout, version: int) -> list[Example]:
    """A restart's context is its prompt, and so is shared in the learner's tree like any other."""
    ids, mask = rollout.response_ids, rollout.response_mask
    examples = []
    for start, end in pairwise((0, *rollout.restarts, len(ids))):
        first = mask.index(1, start) if start else 0
        examples.append(
            Example(
                prompt_ids=ids[start:first] if start else rollout.prompt.token_ids,
                response_ids=ids[first:end],
                response_mask=mask[first:end],
                sampler_logprobs=rollout.logprobs[first:end],
                advantage=0.0,
                is_stale=min(rollout.policy_versions[first:end]) < version,
                tokens_before=sum(mask[:first]),
                tokens_after=sum(mask[end:]),
            )
        )
    return examples


def with_share(example: Example, values: Mapping[str, Any]) -> Example:
    """`values` are its episode's: a number, or a tuple with one for each sampled token."""
    own = slice(example.tokens_before, example.tokens_before + sum(example.response_mask))
    fields: dict[str, Any] = {n: v[own] if isinstance(v, tuple) else v for n, v in values.items()}
    return example._replace(**fields)
