"""Hand-over speed, beside a bare broadcast of as many bytes and a state dict sent through Ray."""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from importlib.util import find_spec

import torch
import torch.distributed as dist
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


def measure(ways, rounds):
    times = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - start)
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
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, args.dtype))
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    size = sum(weight.nbytes for weight in model.parameters())
    del model

    with connect(), ExitStack() as stack:
        # The same processes are one group for the bare broadcast, and a group each for the rest.
        recipe = RayClassWithInitArgs(Side)
        pool = RayResourcePool([1 + args.replicas], use_gpu=get_device().type != "cpu")
        everyone = stack.enter_context(RayWorkerGroup(pool, recipe))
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
                config = CheckpointEngineConfig(backend, bucket_mb)
                manager = stack.enter_context(CheckpointEngineManager(config, trainer, replicas))
                title = f"baton, {backend}" + (f", {bucket_mb:g} MB" if bucket_mb else "")
                ways[title] = manager.update_weights
        print(f"{MODEL}: {size / 1e6:.0f} MB in {args.dtype}; replicas: {args.replicas}")
        show(measure(ways, args.rounds), size)


if __name__ == "__main__":
    main()
