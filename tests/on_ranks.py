"""What the tests of sharded training run in each rank's process."""

import gc
import itertools
import os
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import injection
import pytest
import torch
import torch.distributed as dist
from parts import PPO, peak_bytes, sample
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._redistribute import _gen_transform_infos
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import PreTrainedModel

from baton import algorithms
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.controller import Worker
from baton.device import get_device_name, get_nccl_backend
from baton.device.hardware import get_device
from baton.device.memory import CpuOffloader
from baton.errors import ConfigError
from baton.learner import Learner, Objective, Optimizer
from baton.model import ModelSource, Policy
from baton.model.lora import adapter_off
from baton.model.partial_loading import load_shards
from baton.parallel.fsdp import ShardedPolicy
from baton.parallel.mesh import DP_ONLY, ParallelDims
from baton.parallel.plan import local, part_of
from baton.sync.packing import BucketPacker, write
from baton.sync.plan import TensorEntry, TransferPlan
from baton.sync.shards import BucketGatherer
from baton.sync.transports import TransportSettings
from baton.workers.learner import LearnerWorker
from baton.workers.state import RankState


class Host(Worker):
    """Lends its process to a world of any size, which spares each test the imports."""

    def run(self, store, size, function, settings):
        if not gc.get_freeze_count():
            gc.freeze()  # all that was imported, which would slow each search for meshes
        if self.rank >= size:
            return None
        dist.init_process_group(get_nccl_backend(), f"file://{store}", None, size, self.rank)
        try:
            return function(size, **settings)
        finally:
            dist.destroy_process_group()
            _free_groups()


@contextmanager
def started(folder):
    """Gives `call(size, function, **settings)`, which returns each rank's result."""
    numbers = itertools.count()
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    with injection.ray_runtime(timeout_s=120) as runtime:
        env = {"PYTHONPATH": os.pathsep.join(paths).strip(os.pathsep)}
        group = runtime.group(runtime.pool(4), Host, env=env)

        def call(size, function, **settings):
            store = str(folder / str(next(numbers)))
            return group.execute_all_sync("run", store, size, function, settings)[:size]

        yield call


def _free_groups():
    """A gloo group's thread polls for as long as a mesh holds it, and a hundred stall all else."""
    for mesh in gc.get_objects():
        if type(mesh) is DeviceMesh:  # DTensor's caches keep them
            vars(mesh).get("_pg_registry", {}).clear()
    _clear_sharding_prop_cache()
    _gen_transform_infos.cache_clear()
    gc.collect()


def loaded_worker(size, spec):
    """A trainer on this rank of a world of `size`, which leaves the process's allocator alone."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
        worker = LearnerWorker()
    worker.load(spec)
    worker.finish()
    return worker


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def open_policy(path, ranks, dtype=torch.float32, **model):
    source = ModelSource.open(ModelConfig(path=path, trust_remote_code=True, **model))
    if ranks.shard_size > 1:
        return ShardedPolicy(source, dtype, get_device(), ranks)
    return Policy(source.load(dtype, get_device()), source=source)


def train(
    size, path, steps, shard_size=None, dtype=torch.float32, aggregation="token-mean", optim=None,
    parallel=DP_ONLY, model=None, requests=(), **settings,
):  # fmt: skip
    """`steps[step][update][rank]` holds examples. `requests` are sampled after the last."""
    ranks = ParallelDims(size, shard_size or size, get_device_name(), parallel)
    policy = open_policy(path, ranks, dtype, **(model or {}))
    config = OptimConfig(**{"max_grad_norm": None, **(optim or {})})
    optimizer = Optimizer(policy.model, config, 100, ranks=ranks, sharded=policy.spread)
    weights = partial(algorithms.response_weights, aggregation=aggregation, max_length=16)
    objective = Objective(
        *(PPO, weights, 1.0),
        router_coef=settings.get("router_loss_coef", 0.0),
        router_z_coef=settings.get("router_z_loss_coef", 0.0),
        counts_load="router_bias_rate" in settings,
    )
    learner = Learner(policy, optimizer, objective, TrainConfig(**settings))
    masters, gradients = optimizer.masters.items(), []
    optimizer.inner.register_step_pre_hook(
        lambda *_: gradients.append({n: whole(policy.whole_weight(n, w.grad)) for n, w in masters})
    )
    metrics = [
        learner.step(step, [shares[ranks.dp_rank] for shares in updates])
        for step, updates in enumerate(steps, 1)
    ]
    policy.gather()
    return {
        "fast": policy.fast,
        "sampled": sample(policy.whole, requests) if requests else [],
        "metrics": metrics,
        "gradients": gradients,
        "weights": {n: whole(policy.whole_weight(n, w)) for n, w in masters},
        "sampler": {name: whole(w) for name, w in policy.whole.model.named_parameters()},
        "buffers": {name: whole(b) for name, b in policy.whole.model.named_buffers()},
        "state_bytes": sum(tensor.nbytes for tensor in optimizer.state(with_weights=True)),
    }


def whole_and_in_calls(size, path, examples, shard_size=None, parallel=DP_ONLY, **model):
    """The same update as one step, and as calls with reading, sampling and offloading between."""
    ranks = ParallelDims(size, shard_size or size, get_device_name(), parallel)
    policy = open_policy(path, ranks, **model)
    config = OptimConfig(name="sgd", max_grad_norm=None)
    optimizer = Optimizer(policy.model, config, None, ranks=ranks, sharded=policy.spread)
    weights = partial(algorithms.response_weights, aggregation="token-mean", max_length=16)
    objective, train = Objective(PPO, weights, 1.0), TrainConfig(micro_batch_tokens=24)
    learner, masters, gradients = (
        Learner(policy, optimizer, objective, train),
        optimizer.masters,
        [],
    )

    def keep(*_):
        gradients.append({n: whole(policy.whole_weight(n, w.grad)) for n, w in masters.items()})
        for weight in masters.values():
            local(weight.grad).zero_()

    def share(batch):
        return batch[ranks.dp_rank :: size // parallel.model_parallel]

    optimizer.inner.register_step_pre_hook(keep)
    metrics = [learner.step(1, [share(examples)])]
    learner.forward_backward(share(examples))
    with pytest.raises(ConfigError, match="ZeroDivisionError"):  # only one rank calls the loss
        learner.forward_backward(share(examples[1:2]), Objective(lambda: 1 / 0, weights, 1.0))
    layer = policy.model.model.layers[1].input_layernorm
    with layer.register_full_backward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        learner.forward_backward(share(examples))
    parking = CpuOffloader([local(weight) for weight in policy.model.parameters()])
    for batch in (examples[:2], examples[2:3], examples[3:]):
        learner.forward_backward(share(batch))
        with adapter_off(policy.model):
            learner.logprobs(share(examples[:3]))
        policy.gather()
        parking.park()
        policy.scatter()
        parking.fetch()
    metrics.append(learner.optim_step(1))
    return [{"gradient": g, "metrics": m} for g, m in zip(gradients, metrics, strict=True)]


def learner_of(policy, ranks):
    optimizer = Optimizer(policy.model, OptimConfig(), 1, ranks=ranks, sharded=policy.spread)
    return Learner(policy, optimizer, Objective(PPO, torch.ones_like, 1.0), TrainConfig())


def handed_over(tensors, rank, senders):
    """The pieces that this rank would send, or without `senders` all, and zeros for the rest.

    Buckets end within rows and shards.
    """
    buffer = torch.zeros(1008, dtype=torch.uint8, device=get_device())
    found = {name: torch.zeros(t.shape, dtype=torch.bfloat16) for name, t in tensors.items()}
    plan = TransferPlan(
        entries=tuple(TensorEntry(name, t.numel(), t.dtype) for name, t in found.items()),
        transport=TransportSettings(
            engine="auto", options={}, device="cpu", bucket_bytes=len(buffer), timeout_s=60
        ),
        on_host=True,
        senders=senders or 1,
        exchanges=True,
    )
    packer, gatherer = BucketPacker(tensors), BucketGatherer(tensors, rank, plan, ranks_agree=True)
    for buckets in plan.rounds():
        if senders:
            by_sender = {plan.sender_of(index): bucket for index, bucket in buckets.items()}
            parts = gatherer.gather(by_sender, buffer.fill_(255))
        else:
            (bucket,) = buckets.values()
            packer.pack(bucket, buffer.fill_(255))
            parts = {piece: piece.within(buffer) for piece in bucket}
        for piece, flat in parts.items():
            write(found[piece.name], piece.start, flat)
    return found


def leaving(size, path, parallel, checkpoint, shard_size=None):
    """Hand the weights over in each way, and save them. Also gives the room that shards take."""
    ranks = ParallelDims(size, shard_size or size, get_device_name(), parallel)
    policy = open_policy(path, ranks)
    learner = learner_of(policy, ranks)
    masters = learner.optimizer.masters
    RankState([learner], ModelSource.open(ModelConfig(path=path))).save_checkpoint(checkpoint)
    tensors = {name: policy.whole_weight(name, w) for name, w in masters.items()}
    return {
        "to_first": handed_over(tensors, ranks.rank, senders=1),
        "shared": handed_over(tensors, ranks.rank, senders=size),
        "to_all": handed_over(tensors, ranks.rank, senders=None),
        "bytes": sum(local(w).untyped_storage().nbytes() for w in masters.values()),
    }


def complaints(size, path, parallel, examples):
    """What torch warns of while a model opens and takes a step."""
    ranks = ParallelDims(size, size, get_device_name(), parallel)
    with (
        warnings.catch_warnings(record=True) as caught,
        patch("torch.distributed.tensor._redistribute.logger", create=True) as logger,
        patch("torch.distributed.tensor._redistribute._warned_flatten_issues", set(), create=True),
    ):
        warnings.filterwarnings("always", "FSDP2")
        learner_of(open_policy(path, ranks), ranks).step(1, [examples])
    messages = [str(each.message) for each in caught if "FSDP2" in str(each.message)]
    return messages + list(map(str, logger.warning.call_args_list))


def train_unless_refused(size, **settings):
    try:
        return train(size, **settings)
    except ConfigError as error:
        return str(error)


def loading_peak(size, path, dtype):
    """The most that loading a rank's shards holds, and what it keeps."""
    source, kept = ModelSource.open(ModelConfig(path=path)), []
    shard = lambda _, weight: part_of(weight, 0, dist.get_rank(), size)  # noqa: E731
    peak = peak_bytes(lambda: kept.extend(load_shards(source, dtype, shard)))
    return peak, sum(shard.nbytes for shard in kept[1].values())


def opening_peak(size, path):
    """The most that the whole copy's weights hold while the model is probed."""
    ranks = ParallelDims(size, size, get_device_name())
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
    policy = open_policy(path, ParallelDims(size, size, get_device_name()))
    weights = [*policy.model.parameters(), *policy.whole.model.parameters()]
    return sum(local(weight).untyped_storage().nbytes() for weight in weights)
