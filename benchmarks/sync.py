"""Hand-over speed, beside a bare broadcast of as many bytes and a state dict sent through Ray.

Then the bytes and the time of deltas in bfloat16, beside whole weights.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM
from workloads import MODEL

from baton.controller import register
from baton.controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, connect
from baton.device.hardware import get_device
from baton.sync import CheckpointEngineConfig, CheckpointEngineManager, WeightReceiver, WeightSender

BARE, RAY = "bare broadcast", "state dict through Ray"


class Side(WeightSender, WeightReceiver):
    def __init__(self):
        super().__init__()
        self.weights = {}

    @register()
    def allocate(self, shapes, dtype):
        settings = {"dtype": getattr(torch, dtype), "device": get_device()}
        self.weights = {name: torch.rand(shape, **settings) for name, shape in shapes.items()}
        self.flat = torch.cat([weight.flatten() for weight in self.weights.values()])

    def weights_to_send(self):
        return self.weights

    weights_to_fill = weights_to_send

    @register()
    def broadcast(self):
        dist.broadcast(self.flat, 0)
        self.flat[0].item()  # an accelerator has caught up

    @register(blocking=False)
    def state(self):
        return {name: weight.cpu() for name, weight in self.weights.items()}

    @register()
    def load(self, state):
        for name, weight in state.items():
            self.weights[name].copy_(weight)
        weight.flatten()[0].item()


class Stepping(Side):
    """The model's own weights, which move as far as Adam lets them, late in a run."""

    @register()
    def load_model(self, lr):
        torch.manual_seed(0)
        self.lr, self.masters, device = lr, {}, get_device()
        mesh = init_device_mesh(device.type, (self.world_size,)) if self.world_size > 1 else None
        for name, weight in AutoModelForCausalLM.from_pretrained(MODEL).named_parameters():
            # Published weights lie midway between two roundings, so that fewer change at first.
            master = (weight.detach() * (1 + torch.rand(weight.shape) / 64)).to(device)
            self.masters[name] = distribute_tensor(master, mesh, [Shard(0)]) if mesh else master
        self.step()

    @register()
    def step(self):
        for master in self.masters.values():
            own = master.to_local() if isinstance(master, DTensor) else master
            own += torch.empty_like(own).bernoulli_().mul_(2 * self.lr).sub_(self.lr)
        # As in a run, a sharded trainer has only float32.
        kind = torch.float32 if self.world_size > 1 else torch.bfloat16
        self.weights = {name: master.to(kind) for name, master in self.masters.items()}


class Sampler(Side):
    @register()
    def act_as(self, kind):
        self.kind = kind

    def weights_to_fill(self):
        return {n: w.to("meta") if self.kind == "engine" else w for n, w in self.weights.items()}

    async def load_weights(self, weights):
        self.load(dict(weights))


def measure(ways, rounds):
    times = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            began = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - began)
    return {name: seconds[1:] for name, seconds in times.items()}  # the first one sets things up


def show(times, size):
    def against(peer, name):
        return statistics.median(a / b for a, b in zip(times[peer], times[name], strict=True))

    print(f"  {'':<26}{'s':>7}{'GB/s':>7}{'of a broadcast':>16}{'times Ray':>11}")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(
            f"  {name:<26}{median:7.3f}{size / median / 1e9:7.2f}"
            f"{against(BARE, name):16.0%}{against(RAY, name):11.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--bucket-mb", type=float, nargs="+", default=[None])
    parser.add_argument(
        "--backends", nargs="+", default=["auto", "nixl"][: 1 + bool(find_spec("nixl"))]
    )
    parser.add_argument("--trainers", type=int, default=1, help="that shard it, for deltas")
    parser.add_argument("--lr", type=float, default=1e-6, help="for deltas")
    parser.add_argument("--only", choices=["whole", "deltas"])
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    del model
    with connect():
        if args.only != "deltas":
            compare_with_peers(args, shapes)
        if args.only != "whole":
            compare_deltas(args, shapes)


def start(stack, cls, size):
    pool = RayResourcePool([size], use_gpu=get_device().type != "cpu")
    return stack.enter_context(RayWorkerGroup(pool, RayClassWithInitArgs(cls)))


def compare_deltas(args, shapes):
    results = {(kind, room): [] for kind in ("native", "engine") for room in (0, 2**20)}
    with ExitStack() as stack:
        trainer = start(stack, Stepping, args.trainers)
        trainer.init_process_group()
        trainer.load_model(args.lr)
        replicas = [start(stack, Sampler, 1) for _ in range(args.replicas)]
        for replica in replicas:
            replica.allocate(shapes, "bfloat16")
        for (kind, room), found in results.items():
            for replica in replicas:
                replica.act_as(kind)
            config = CheckpointEngineConfig(delta_megabytes=room)
            with CheckpointEngineManager(config, trainer, replicas) as manager:
                manager.update_weights()
                for _ in range(args.rounds):
                    trainer.step()
                    found.append(manager.update_weights())
    print(
        f"bfloat16 at a rate of {args.lr:g}; trainers: {args.trainers}; replicas: {args.replicas}"
    )
    print(f"  {'':<26}{'s':>7}{'MB':>7}{'of the bytes':>16}{'of the time':>13}")
    medians = {
        way: [statistics.median(each[key] for each in found) for key in ("seconds", "bytes")]
        for way, found in results.items()
    }
    for (kind, room), (seconds, size) in medians.items():
        title, (whole_s, whole) = f"{kind}, {'deltas' if room else 'whole'}", medians[kind, 0]
        print(
            f"  {title:<26}{seconds:7.3f}{size / 1e6:7.1f}{size / whole:16.2%}"
            f"{seconds / whole_s:13.0%}"
        )


def compare_with_peers(args, shapes):
    size = sum(shape.numel() for shape in shapes.values()) * getattr(torch, args.dtype).itemsize
    with ExitStack() as stack:
        # The same processes are one group for the bare broadcast, and a group each for the rest.
        recipe = RayClassWithInitArgs(Side)
        everyone = start(stack, Side, 1 + args.replicas)
        everyone.init_process_group()
        everyone.allocate(shapes, args.dtype)
        trainer, *replicas = (
            RayWorkerGroup.from_detached(worker_handles=[worker], ray_cls_with_init=recipe)
            for worker in everyone.workers
        )

        def through_ray():
            state = trainer.state()
            calls = [(replica, replica.execute_all_async("load", state)) for replica in replicas]
            for replica, refs in calls:
                replica.resolve(refs)

        ways = {BARE: everyone.broadcast, RAY: through_ray}
        for backend in args.backends:
            for bucket_mb in args.bucket_mb:
                config = CheckpointEngineConfig(backend, bucket_mb, delta_megabytes=0)
                manager = stack.enter_context(CheckpointEngineManager(config, trainer, replicas))
                title = f"baton, {backend}" + (f", {bucket_mb:g} MB" if bucket_mb else "")
                ways[title] = manager.update_weights
        print(f"{MODEL}: {size / 1e6:.0f} MB in {args.dtype}; replicas: {args.replicas}")
        show(measure(ways, args.rounds), size)


if __name__ == "__main__":
    main()
