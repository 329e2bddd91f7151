"""Whether the trainers may start on a step's finished groups, and on how many at a time."""

from baton.algorithms.advantages import ADVANTAGES
from baton.algorithms.calls import names
from baton.algorithms.losses import LOSSES
from baton.device.hardware import Hardware
from baton.device.sizes import tuning
from baton.loops.overlap import PartSize
from baton.runner.estimate import Estimate
from baton.runner.layouts import parallel_of
from baton.runner.plan import Plan

_MOST_OF_FREE = 0.85  # the estimate counts tensors alone


def could_overlap(plan: Plan) -> bool:
    """Whether the trainers would otherwise wait for samplers that are not themselves."""
    config = plan.config
    return config.command == "train" and not (config.cluster.colocate or config.rollout.max_lag)


def why_no_overlap(plan: Plan, estimate: Estimate, shard_size: int, free: int) -> str | None:
    config, algorithm, method = plan.config, plan.config.algorithm, plan.method
    updates = config.train.updates_per_step * config.train.epochs_per_step
    is_known = (  # a user's function may keep state from call to call
        getattr(method.advantage, "func", None) in ADVANTAGES.values()
        and getattr(method.objective.loss, "func", None) in LOSSES.values()
    )
    peak = max(estimate.update.total, estimate.hand_over) + sum_bytes(plan, shard_size)
    reasons = {
        "the trainers do not wait for samplers": not could_overlap(plan),
        "train.overlap is false": not config.train.overlap,
        "a step has several updates": updates > 1,
        "the advantage or the loss is your own": not is_known,
        "the advantage looks at the whole step": "groups" in names(method.advantage),
        "the loss picks among the whole step's tokens": method.objective.pick,
        "importance weights are normalized over the step": algorithm.importance_normalize,
        "the reward model scores a whole step at once": config.reward_model.path,
        "its gradient sum does not fit": peak > _MOST_OF_FREE * free,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def sum_bytes(plan: Plan, shard_size: int) -> int:
    """Of a rank's float64 sum of the parts' gradients."""
    policy = plan.companions.footprints["policy"]
    return 8 * policy.kept(parallel_of(plan.config), shard_size)["trained"]


def least_part(plan: Plan, hardware: Hardware) -> PartSize:
    config, tokens = plan.config, tuning(hardware.device).micro_batch_tokens // 4
    teams = config.cluster.trainers // parallel_of(config).team
    return PartSize(teams, min(tokens, config.train.micro_batch_tokens or tokens))
