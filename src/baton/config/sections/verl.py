"""The keys of `verl`."""

from typing import Literal

from baton.config.sections.values import CountOrZero, PositiveOrZero, Section


class VerlConfig(Section):
    """What [`baton verl`](verl.md) sets, to log and score as verl does."""

    metrics: bool = False
    """Log verl's metric names too."""
    drop_last: bool = False
    """An epoch counts only its whole steps."""
    groups_of_one: bool = False
    """Take `rollout.group_size=1` with a group advantage, whose baseline is then 0."""
    reward_manager: Literal["naive", "batch", "prime"] | None = None
    """Call `reward.function` as this manager of verl's does. Default: off."""
    overlong_after: CountOrZero = 0
    """The length beyond which `overlong_per_token` applies."""
    overlong_per_token: PositiveOrZero = 0.0
    """The penalty of verl's `dapo` manager for each such token."""
