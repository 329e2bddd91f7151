"""The keys of `verl`."""

from typing import Any, Literal

from baton.config.sections.values import CountOrZero, PositiveOrZero, Section, Text


class VerlConfig(Section):
    """What [`baton verl`](verl.md) sets, to read, score and log as verl does."""

    metrics: bool = False
    """Log verl's metric names too."""
    drop_last: bool = False
    """An epoch counts only its whole steps."""
    groups_of_one: bool = False
    """Take `rollout.group_size=1` with a group advantage, whose baseline is then 0."""
    dataset_class: Text | None = None
    """[A class of yours](data.md#a-data-set-class-of-verls), as `file.py:Name`, that makes the rows
    of `data.train` and `data.val`."""
    dataset_config: dict[str, Any] = {}
    """Further keys of verl's `data` section, for that class to read."""
    reward_fn_key: Text | None = None
    """The column that a reward function gets as `data_source`. Default: the one of that name."""
    reward_manager: Literal["naive", "batch", "prime"] | None = None
    """Call `reward.function` as this manager of verl's does. Default: off."""
    overlong_after: CountOrZero = 0
    """The length beyond which `overlong_per_token` applies."""
    overlong_per_token: PositiveOrZero = 0.0
    """The penalty of verl's `dapo` manager for each such token."""
