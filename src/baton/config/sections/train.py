"""The keys of `train`, `checkpoint` and `tracking`."""

import fractions
import math
from typing import Annotated

from pydantic import (
    BeforeValidator,
    Field,
)

from baton.config.sections.values import (
    Count,
    CountOrZero,
    Fraction,
    Function,
    Int,
    Positive,
    PositiveOrZero,
    Section,
    Text,
    listed,
)


class TrainConfig(Section):
    """The run's length, its batches and its use of memory."""

    steps: Count | None = None
    """The run's length. Default: one epoch."""
    epochs: Count | None = None
    """The same in passes over the data. With both, the run ends at the first."""
    prompts_per_step: Count | None = None
    """The batch size, over all trainers. Default: 8, or all of a smaller set."""
    updates_per_step: Count = 1
    """Optimizer updates that a step is split into. Must divide `prompts_per_step`; groups stay
    whole."""
    epochs_per_step: Count = 1
    """Passes over a step's responses."""
    micro_batch_tokens: Count | None = None
    """Tokens whose activations exist at once; a longer sequence goes alone. Changes speed, memory
    and rounding only. Default: from free memory."""
    recompute: bool | None = None
    """Make activations again in the backward pass. Default: in as many layers as need it."""
    offload: bool = False
    """[Park](training.md#sharding-and-memory) weights and optimizer state in host memory while
    sampling."""
    overlap: bool = True
    """With separate samplers and no lag, [train on finished
    groups](samplers.md#overlap-without-a-lag) while others still generate."""
    replay_routing: bool = False
    """Train a mixture of experts on [the experts that the sampler
    chose](large-models.md#routing)."""
    replay_own_routing: bool = False
    """In all of a step's updates, use [the experts that the learner
    chose](large-models.md#routing) before the first."""
    router_loss_coef: PositiveOrZero = 0.0
    """The weight of a mixture's [load-balancing loss](large-models.md#the-routers-loss)."""
    router_z_loss_coef: PositiveOrZero = 0.0
    """The weight of its [z-loss](large-models.md#the-routers-loss), which keeps the routers' logits
    small."""
    router_bias_rate: PositiveOrZero = 0.0
    """How far each update moves [the bias](large-models.md#the-experts-bias) by which routers like
    DeepSeek-V3's even out the load."""
    max_expert_metrics: CountOrZero = 256
    """Log [each expert's load](run-folder.md#metrics) if all layers together have at most this
    many experts."""
    seed: Annotated[Int, Field(ge=0, lt=2**63)] = 0
    """Decides the data order, every draw and a new adapter's first values."""
    eval_every: Count | None = None
    """Steps between validations, besides step 0 and the last."""
    eval_at_start: bool = True
    """`false` skips the validation at step 0."""
    max_logprob_gap: Positive | None = None
    """The mean gap that [stops a run](training.md#self-checks). Default: by dtype."""
    hooks: Annotated[list[Function], BeforeValidator(listed)] = []
    """Functions that [get each step's metrics](steering.md#hooks), and may end the run."""
    hook_timeout_s: Positive = 600.0
    """A hook's time for one call."""
    patience: Count | None = None
    """[End the run](steering.md#stopping-early) after so many validations without a new best.
    Default: off."""

    def length(self, steps_per_epoch: fractions.Fraction | int) -> int:
        """The run's steps: the limit that comes first, or one epoch. No row's visit is lost."""
        by_epochs = math.ceil((self.epochs or 1) * steps_per_epoch)
        return min(self.steps, by_epochs) if self.steps and self.epochs else self.steps or by_epochs


class CheckpointConfig(Section):
    """Saving and resuming. See [Checkpoints](checkpoints.md)."""

    every: Count | None = None
    """Steps between checkpoints. The last step is always saved."""
    minutes: Positive | None = 15.0
    """The longest time without one; `null` is off."""
    keep: Count | None = None
    """How many of the newest stay. Default: [all scheduled
    ones](checkpoints.md#when-a-run-saves)."""
    best: Text | None = "auto"
    """The metric whose [best checkpoint](steering.md#the-best-checkpoint) is kept; `null` is off.
    `auto` is the validation's reward or loss."""
    resume: Text = "auto"
    """What to [resume from](checkpoints.md#resuming): `auto`, `disable` or a checkpoint's path."""
    dir: Text | None = None
    """A folder that all nodes share, or a URL. Default: `checkpoints` in `output_dir`."""
    allow_changes: bool = False
    """Continue a run although its [data, reward or method has
    changed](checkpoints.md#changed-settings)."""


class TrackingConfig(Section):
    """What the run folder keeps, and which [trackers](tracking.md#trackers) get the metrics."""

    rollouts: Fraction | None = None
    """The [share of groups](run-folder.md#which-groups-are-kept) that `rollouts/` keeps, besides
    the best and the worst; 0 keeps none. Default: all, up to 10 GB a run and 250 MB a step."""
    backends: Annotated[list[Function], BeforeValidator(listed)] = []
    """Any of `tensorboard`, `wandb`, `mlflow` and your own."""
    project: Text | None = None
    """The project's name in wandb and MLflow. Default: `baton`."""
    name: Text | None = None
    """The run's name there. Default: the run folder's name."""
    samples: CountOrZero = 8
    """Training rows, and validation rows, in a table of samples; 0 sends none."""
    timeout_s: Positive = 60.0
    """The longest wait for the trackers at the end of a run."""
