"""What the tests of sharded training run in each rank's process."""

from functools import partial

import torch
import torch.distributed as dist
from parts import PPO, peak_bytes
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import PreTrainedModel

from baton import algorithms
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.controller import Worker
from baton.device import get_device_name, get_nccl_backend
from baton.device.hardware import get_device
from baton.errors import ConfigError
from baton.learner import Learner, Objective, Optimizer
from baton.model import ModelSource, Policy
from baton.model.ranks import Ranks
from baton.model.shard_loading import load_shards
from baton.model.sharded import ShardedPolicy, local


class Host(Worker):
    """Lends its process to a world of any size, which spares each test the imports."""

    def run(self, store, size, function, settings):
        if self.rank >= size:
            return None
        dist.init_process_group(get_nccl_backend(), f"file://{store}", None, size, self.rank)
        try:
            return function(size, **settings)
        finally:
            dist.destroy_process_group()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def open_policy(path, ranks, dtype=torch.float32):
    source = ModelSource.open(ModelConfig(path=path, trust_remote_code=True))
    if ranks.shard_size > 1:
        return ShardedPolicy(source, dtype, get_device(), ranks)
    return Policy(source.load(dtype, get_device()))


def train(
    size, path, steps, shard_size=None, dtype=torch.float32, aggregation="token-mean", optim=None,
    **settings,
):  # fmt: skip
    """`steps[step][update][rank]` holds examples."""
    ranks = Ranks(size, shard_size or size, get_device_name())
    policy = open_policy(path, ranks, dtype)
    config = OptimConfig(**{"max_grad_norm": None, **(optim or {})})
    optimizer = Optimizer(policy.model, config, 100, ranks=ranks)
    weights = partial(algorithms.response_weights, aggregation=aggregation, max_length=16)
    learner = Learner(policy, optimizer, Objective(PPO, weights, 1.0), TrainConfig(**settings))
    masters, gradients = optimizer.masters.items(), []
    optimizer.inner.register_step_pre_hook(
        lambda *_: gradients.append({name: whole(weight.grad) for name, weight in masters})
    )
    metrics = [
        learner.step(step, [shares[ranks.rank] for shares in updates])
        for step, updates in enumerate(steps, 1)
    ]
    policy.gather()
    return {
        "fast": policy.fast,
        "metrics": metrics,
        "gradients": gradients,
        "weights": {name: whole(weight) for name, weight in masters},
        "sampler": {name: whole(w) for name, w in policy.whole.model.named_parameters()},
        "state_bytes": sum(tensor.nbytes for tensor in optimizer.state(with_weights=True)),
    }


def train_unless_refused(size, **settings):
    try:
        return train(size, **settings)
    except ConfigError as error:
        return str(error)


def loading_peak(size, path, dtype):
    """The most that loading a rank's shards holds, and what it keeps."""
    source, kept = ModelSource.open(ModelConfig(path=path)), []
    peak = peak_bytes(lambda: kept.extend(load_shards(source, dtype, dist.get_rank(), size)))
    return peak, sum(shard.nbytes for shard in kept[1].values())


def opening_peak(size, path):
    """The most that the whole copy's weights hold while the model is probed."""
    ranks = Ranks(size, size, get_device_name())
    held = []

    def measure(module, *_):
        if isinstance(module, PreTrainedModel):
            models.add(module)
        weights = {weight for model in models for weight in model.parameters()}
        held.append(sum(local(weight).untyped_storage().nbytes() for weight in weights))

    models = set()
    with register_module_forward_pre_hook(measure):
        open_policy(path, ranks)
    return max(held)


def resting_bytes(size, path):
    """What the trainer's and the sampler's weights hold between hand-overs."""
    policy = open_policy(path, Ranks(size, size, get_device_name()))
    weights = [*policy.model.parameters(), *policy.whole.model.parameters()]
    return sum(local(weight).untyped_storage().nbytes() for weight in weights)
