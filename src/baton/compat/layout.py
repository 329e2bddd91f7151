"""The rules for the trainers' parallel sizes, which never change the result, and for routing."""

import math

from baton.compat.given import Given
from baton.compat.keys import ACTOR, ROLLOUT
from baton.compat.run import Keys, devices, sampler_name

# What verl's back ends call each size.
_NAMES = {
    "tensor": ("tensor_model_parallel_size", "tensor_parallel_size", "tp", "tp_size"),
    "sequence": (
        *("context_parallel_size", "cp", "cp_size"),
        *("ulysses_sequence_parallel_size", "ulysses_parallel_size"),
    ),
    "expert": ("expert_model_parallel_size", "expert_parallel_size", "ep", "ep_size"),
    "pipeline": ("pipeline_model_parallel_size", "pipeline_parallel_size", "pp", "pp_size"),
    "shard": ("fsdp_size",),
}
AXES = {f"cluster.{axis}_parallel": axis for axis in ("tensor", "sequence", "expert")}


def is_users_own(given: Given) -> bool:
    return any(f"baton.{key}" in given for key in AXES)


def layout(given: Given) -> Keys:
    """The actor's sizes, as far as they fit the ranks. fitting.py holds them against the models."""
    if is_users_own(given):
        return {}
    trainers = given.count("baton.cluster.trainers") or devices(given)
    ranks = left = given.count("baton.cluster.shard_size") or trainers
    keys: Keys = {}
    # Experts come last, since Megatron folds their ranks into the others and baton does not.
    for key, axis in AXES.items():
        wanted = _size(given, axis) or 1
        size = math.gcd(wanted, left)
        left //= size
        keys[key] = size if size > 1 else None
        if size != wanted:
            given.notes.append(
                f"{key} is {size} and not {wanted}, because baton's tensor, sequence and expert "
                f"sizes multiply, and must divide the {ranks} ranks. The result is the same."
            )
    if (stages := _size(given, "pipeline") or 1) > 1:
        given.notes.append(
            f"baton has no pipeline, so the {stages} stages' devices train side by side on their "
            "own data, with the weights sharded by FSDP2. The result is the same."
        )
    if (shards := _size(given, "shard")) and "baton.cluster.shard_size" not in given:
        fewest = min(shards, ranks)
        size = next(n for n in range(fewest, ranks + 1) if ranks % n == n % (ranks // left) == 0)
        keys["cluster.shard_size"] = size if ranks > 1 else None
        if size != fewest:
            given.notes.append(
                f"cluster.shard_size is {size} and not fsdp_size's {shards}, because it must hold "
                f"the parallel sizes and divide the {ranks} ranks. The result is the same."
            )
    return keys


def _size(given: Given, axis: str) -> int | None:
    keys = [key for key in given.inside(ACTOR) if key.rpartition(".")[2] in _NAMES[axis]]
    least = -1 if axis == "shard" else 1
    return max(filter(None, [given.count(key, least) for key in keys]), default=None)


def routing(given: Given) -> Keys:
    """R3 replays the sampler's routing. R2 replays the trainer's own first pass."""
    key = f"{ACTOR}.router_replay.mode"
    if not given.choice(key, {"disabled": False, "R3": True, None: False}):
        return {}
    given.flag(f"{ROLLOUT}.enable_rollout_routing_replay")  # the sampler's half of R3
    if sampler_name(given) != "native":
        reason = f"only baton's own sampler tells its routing. Set {ROLLOUT}.name=hf, or disabled"
        given.refuse(key, reason)
    return {"train.replay_routing": True}
