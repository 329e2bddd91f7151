"""The keys of `cluster` and `sync`."""

from typing import Any, Literal

from baton.config.sections.values import Count, CountOrZero, Positive, PositiveOrZero, Section, Text


class ClusterConfig(Section):
    """Where the trainers and samplers run. See [Clusters](cluster.md)."""

    runtime: Literal["local", "ray"] = "local"
    """One process, or worker processes on Ray."""
    address: Text | None = None
    """The head node's `HOST:PORT`, or `auto`. Default: `RAY_ADDRESS`, or an embedded cluster."""
    timeout_s: Positive = 1800.0
    """Seconds without progress after which a rank counts as stalled."""
    max_restarts: CountOrZero = 3
    """How often the trainers [start again](checkpoints.md#a-lost-trainer) after one is lost. It
    also bounds [samplers' replacements](samplers.md#routing-and-failures)."""
    trainers: Count = 1
    """Ranks that train, one for each accelerator."""
    shard_size: Count | None = None
    """Ranks that hold one copy of the model between them; divides `trainers`. Default: [by the
    nodes](training.md#sharding-and-memory)."""
    tensor_parallel: Count = 1
    """Ranks that split each layer's weights; see [Large models](large-models.md)."""
    sequence_parallel: Count = 1
    """Ranks that split a micro-batch's tokens."""
    expert_parallel: Count = 1
    """Ranks that split a mixture's experts. The product of these three divides `shard_size` and
    `trainers`."""
    device_gb: Positive | None = None
    """The GiB of each device that `--dry-run` [plans for](large-models.md#planning). Default: this
    machine's."""
    devices_per_node: Count | None = None
    """How many of those a node has. Default: 8 with `device_gb`, and else all the trainers."""
    samplers: Count = 1
    """How many separate samplers there are. Colocated ones use all the trainers' devices."""
    colocate: bool = True
    """`false` gives the samplers [their own devices](samplers.md)."""
    rollout_workers: CountOrZero | None = None
    """Processes that [play and score episodes](cluster.md#rollout-workers); with 0 the driver does.
    Default: by a step's tokens."""


class SyncConfig(Section):
    """How weights reach separate samplers. See [Weight sync](controller.md#weight-sync)."""

    backend: Text = "auto"
    """The [back end](controller.md#back-ends) that carries them."""
    bucket_mb: Positive | None = None
    """MiB that travel at a time. Default: 32 on a CPU, 128 on an accelerator."""
    engine_kwargs: dict[str, dict[str, Any]] = {}
    """Options by back end, as in `{nccl: {rebuild_group: true}}`."""
    delta_mb: PositiveOrZero | None = None
    """MiB of host memory that a process may keep, to send only the [weights that have
    changed](controller.md#deltas); 0 sends all. Default: a quarter of its share of the free memory,
    or 0 between the accelerators of one node."""
