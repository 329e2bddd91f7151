"""Senders and receivers for the tests, which set them up by calling their methods."""

import asyncio
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from baton.controller import Dispatch, register
from baton.sync import CheckpointEngineConfig, WeightReceiver, WeightSender

SHAPES = {"embed": (37, 29), "norm": (29,), "scale": (), "none": (0, 4), "experts": (3, 7, 11)}
everywhere = register(Dispatch.ONE_TO_ALL)


def config(backend="auto", bucket_bytes=1000, delta_bytes=None, **options):
    room = delta_bytes and delta_bytes / 2**20
    return CheckpointEngineConfig(backend, bucket_bytes / 2**20, {backend: options}, room)


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def blanks(like=None, **settings):
    like = weights() if like is None else like
    return {name: torch.full(each.shape, torch.nan, **settings) for name, each in like.items()}


def assert_same(found, sent):
    assert found.keys() == sent.keys()
    for name, tensor in found.items():
        assert torch.equal(bits(tensor), bits(sent[name].to(tensor.dtype))), name


def bits(tensor):
    flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*tensor.shape, tensor.itemsize)


class Side(WeightSender, WeightReceiver):
    """Sends `sources` and fills `targets`. What is loaded for a meta target goes to `loaded`."""

    def __init__(self, sources=None, targets=None):
        super().__init__()
        self.reset(sources, targets)

    @everywhere
    def reset(self, sources=None, targets=None, fault=None):
        """`fault` is the hook to go wrong in, at which of its calls, and how."""
        self.sources, self.targets, self.fault = sources, targets, fault
        self.loaded, self.events, self.weights_version = {}, [], None

    @everywhere
    def state(self):
        return self.weights_version, {**self.targets, **self.loaded}

    @everywhere
    def held(self):
        return len(self._sync_links), dist.is_initialized()

    def weights_to_send(self):
        return self.sources

    def weights_to_fill(self):
        return self.targets

    async def before_weights(self):
        await self._note("before")

    async def load_weights(self, weights):
        await self._note("load")
        self.loaded |= {name: tensor.clone() for name, tensor in weights}

    async def after_weights(self, version):
        await self._note("after")

    async def sleep(self):
        self.loaded = {}
        await self._note("sleep")

    async def wake_up(self):
        await self._note("wake")

    async def _note(self, hook):
        self.events.append((hook, self.weights_version))
        if self.fault and self.fault[:2] == (hook, [e[0] for e in self.events].count(hook)):
            if self.fault[2] == "raise":
                raise OSError("the engine refuses")
            if self.fault[2] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            fault = self.fault
            while self.fault is fault:  # until the next reset
                await asyncio.sleep(0.05)


class Trainer(Side):
    sent = 0

    @everywhere
    def shard(self, layout, rows=37):
        """A model whose rows do not divide evenly, with a tied head."""
        torch.manual_seed(0)
        self.model = model = nn.Sequential(
            nn.Embedding(rows, 29), nn.Linear(29, 1), nn.Linear(1, 29), nn.Linear(29, rows)
        )
        model[3].weight = model[0].weight
        size = self.world_size
        if layout == "plain":
            self.sources = weights(self.rank)
            return
        if layout == "grid":
            mesh = init_device_mesh("cpu", (2, size // 2))
            ways = [(Shard(1), Shard(0)), (Shard(2), Shard(2)), (Replicate(), Shard(1))]
            whole = torch.randn(5, 11, 29)
            self.sources = {str(way): distribute_tensor(whole, mesh, way) for way in ways}
            terms = torch.arange(900.0).view(30, 30) * self.rank
            self.sources["sum"] = DTensor.from_local(terms, mesh, [Partial(), Partial()])
            self.sources |= weights(self.rank)  # of which rank 0's count
            return
        if layout == "fsdp":
            mesh = init_device_mesh("cpu", (size,))
        else:
            mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("copy", "shard"))
            mesh = mesh if layout == "hybrid" else mesh["shard"]
        if layout == "other":
            ways = [Shard(1), Replicate(), Shard(0)]
            self.sources = {
                str(way): distribute_tensor(torch.randn(37, 29), mesh, [way]) for way in ways
            }
            return
        for unit in (model[1], model[2], model):
            fully_shard(unit, mesh=mesh)
        self.sources = dict(model.named_parameters(remove_duplicate=False))

    @everywhere
    def step(self):
        self.model.zero_grad()
        self.model(torch.arange(37)).square().mean().backward()
        torch.optim.SGD(self.model.parameters(), 0.1).step()

    @everywhere
    def nudge(self):
        """Change a few weights on every rank, and the same ones in each copy of the model."""
        for each in self.sources.values():
            own = each.detach().to_local() if isinstance(each, DTensor) else each
            own.view(-1)[::101] += 1

    @everywhere
    def count_sent(self):
        """The number of buckets that this rank has sent since the last call."""
        count, self.sent = self.sent, 0
        return count

    @everywhere
    async def sync_send(self, *args):
        result = await super().sync_send(*args)
        self.sent += len(result) if isinstance(result, dict) else 0
        return result

    @everywhere
    def whole(self):
        return {
            name: each.detach().full_tensor() if isinstance(each, DTensor) else each
            for name, each in self.sources.items()
        }

    @register(Dispatch.DP_COMPUTE)
    def expect(self, targets):
        self.targets, self.loaded = targets, {}

    @everywhere
    def die_when_gathered(self, rank):
        if rank == self.rank:
            dist.all_to_all_single = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
