"""Share a batch out among the trainers. The driver sends references, and a rank fetches tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from baton.learner import Objective
from baton.learner.packing import balance, cost_of, units
from baton.records import Example, keyed
from baton.summaries import ExampleRef, Stored, fetch

Item = TypeVar("Item", bound=Example | ExampleRef)
Batch = Sequence[Example | ExampleRef]  # all of one kind


class _ToFetch(NamedTuple):
    """What a rank needs of an `ExampleRef`."""

    stored: Stored
    version: int | None  # of the learner's weights
    values: Mapping[str, Any]


Share = Sequence[Example | _ToFetch]


def for_rank(batch: Batch, version: int | None) -> Share:
    return [
        each if isinstance(each, Example) else _ToFetch(each.rollout.stored, version, each.values)
        for each in batch
    ]


def examples_of(shares: Sequence[Share]) -> list[list[Example]]:
    """On a rank: each share's examples, with their tokens."""
    rollouts = iter(fetch([e.stored for share in shares for e in share if isinstance(e, _ToFetch)]))

    def own(each: Example | _ToFetch) -> list[Example]:
        if isinstance(each, Example):
            return [each]
        return next(rollouts).examples(each.version, **each.values)

    return [[example for each in share for example in own(each)] for share in shares]


def trained(item: Example | ExampleRef) -> int:
    return item.trained if isinstance(item, Example) else item.rollout.sampled


def needs_model(objective: Objective, item: Example | ExampleRef) -> bool:
    if isinstance(item, Example):
        return objective.needs_model(item)
    return objective.has_gradient(item.values["advantage"])


def share_out(
    batch: Sequence[Item], ranks: int, span: float, needs_model: Callable[[Item], bool]
) -> list[list[Item]]:
    """Shares of even cost. At position `span`, a token's attention costs as much as the rest."""
    if ranks == 1:
        return [list(batch)]
    working = [example for example in batch if needs_model(example)]
    shares = [[working[index] for index in share] for share in balanced(working, ranks, span)]
    # The others cost nothing, but count in the loss's denominator.
    idle = [example for example in batch if not needs_model(example)]
    return [share + idle[rank::ranks] for rank, share in enumerate(shares)]


def balanced(batch: Batch, ranks: int, span: float) -> Sequence[Sequence[int]]:
    """Each rank's places in `batch`."""
    if ranks == 1:
        return [range(len(batch))]
    if refs := [each for each in batch if isinstance(each, ExampleRef)]:
        return _balanced_by_prompt(refs, ranks, span)
    examples = [each for each in batch if isinstance(each, Example)]
    runs = units(examples)
    sequences = [examples[run[0]].prompt_ids + examples[run[0]].response_ids for run in runs]

    def cost(unit: int, known: int) -> float:
        length = len(sequences[unit]) + sum(len(examples[i].response_ids) for i in runs[unit][1:])
        return cost_of(known, length, span) + 1

    return [[i for unit in share for i in runs[unit]] for share in balance(sequences, ranks, cost)]


def _balanced_by_prompt(refs: Sequence[ExampleRef], ranks: int, span: float) -> list[list[int]]:
    """An episode's sequences stay together, and are taken to be equally long."""
    rollouts = [ref.rollout for ref in refs]
    prompts = {rollout.group: rollout.prompt for rollout in rollouts}
    keys = {group: keyed(prompt.token_ids, prompt.images) for group, prompt in prompts.items()}

    def cost(index: int, known: int) -> float:
        own = rollouts[index]
        end = own.prompt_length + own.length
        return cost_of(min(known, own.prompt_length), end, span * (1 + own.restarts)) + 1

    return balance([keys[rollout.group] for rollout in rollouts], ranks, cost)
