"""What Ray and sharding cost: a step beside `local`, a call beside a bare one, a rank's memory."""

import argparse
import ctypes
import os
import resource
import statistics
import time
from functools import partial

import psutil
import ray
import torch
from compare import run
from workloads import MODEL

from baton import algorithms
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.controller import Dispatch, Worker, register
from baton.controller.ray import connect
from baton.controller.runtime import open_runtime
from baton.device import get_device_name, get_torch_device
from baton.learner import Objective
from baton.records import Example
from baton.workers.learner import LearnerSpec, LearnerWorker

CALLS = 200


def steps(rounds: int) -> None:
    """Both runtimes compute the same tokens. They take turns, as the machine's speed drifts."""
    seconds = {"local": [], "ray": []}
    for turn in range(rounds):
        for runtime in ("local", "ray") if turn % 2 else ("ray", "local"):
            result = run("baton_run.py", "reasoning", f"--runtime={runtime}")
            seconds[runtime] += result["step_seconds"]
            print(f"  {runtime:<6}{result['response_tokens']} tokens in {result['step_seconds']} s")
    local, on_ray = (statistics.fmean(seconds[runtime]) for runtime in ("local", "ray"))
    print(f"  A step takes {on_ray:.1f} s on Ray and {local:.1f} s locally: {on_ray / local:.2f}.")


class Empty(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def nothing(self):
        pass


@ray.remote(num_cpus=0)
class Bare:
    def nothing(self):
        pass


def calls(rounds: int) -> None:
    print(f"  {'ranks':>5}{'bare, ms':>10}{'group, ms':>11}{'ratio':>7}")
    for size in (1, 2, 8):
        with open_runtime("ray", address=None, timeout_s=600) as runtime:
            group = runtime.group(runtime.pool(size), Empty)
            actors = [Bare.remote() for _ in range(size)]
            ways = [partial(call_bare, actors), group.nothing]
            times = [[seconds_a_call(way) for way in ways] for _ in range(5 * rounds)]
            bare, ours = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
            print(f"  {size:>5}{bare:10.2f}{ours:11.2f}{ours / bare:7.2f}", flush=True)
            actors.clear()


def call_bare(actors: list) -> None:
    ray.get([actor.nothing.remote() for actor in actors])


def seconds_a_call(call) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


class Measured(LearnerWorker):
    @register(Dispatch.ONE_TO_ALL)
    def held(self):
        """Bytes that the system counts for this process alone, now and at the most."""
        if get_device_name() != "cpu":
            return get_torch_device().memory_allocated(), get_torch_device().max_memory_allocated()
        ctypes.CDLL(None).malloc_trim(0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return psutil.Process().memory_full_info().uss, peak


def memory(_: int) -> None:
    loss = partial(algorithms.ppo, clip_low=0.2, clip_high=0.2, dual_clip=None)
    example = Example((1, 2, 3), (4, 5), (1, 1), (0.0, 0.0), 1.0)
    print(f"  {'ranks':>5}{'weights and optimizer, GiB':>28}{'of one rank':>13}{'peak, GiB':>11}")
    for size in (1, 2, 3, 4):
        job = LearnerSpec(
            model=ModelConfig(path=MODEL, dtype="float32"),
            optim=OptimConfig(),
            train=TrainConfig(max_logprob_gap=1e9),
            objective=Objective(loss, torch.ones_like, 1.0),
            shard_size=size,
        )
        with open_runtime("ray", address=None, timeout_s=600) as runtime:
            group = runtime.group(runtime.pool(size), Measured)
            group.own_process([size] * size, [None] * size)
            group.init_process_group()
            before = group.held()
            group.load(job)
            group.update([[[example]]] * size, [1] * size, [[]] * size, [0.0] * size)
            after = group.held()
        state = max(now - start for (now, _), (start, _) in zip(after, before, strict=True))
        if size == 1:
            alone = state
        peak = max(peak for _, peak in after)
        print(
            f"  {size:>5}{state / 2**30:28.2f}{state / alone:13.0%}{peak / 2**30:11.2f}", flush=True
        )


def main() -> None:
    parts = {"steps": steps, "calls": calls, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="only this one")
    parser.add_argument("--rounds", type=int, default=2, help="how often each timing is repeated")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in [args.part] if args.part else parts:
        print(name, flush=True)
        if name == "steps":  # each run starts its own cluster, and `local` has none beside it
            steps(args.rounds)
        else:
            with connect():
                parts[name](args.rounds)


if __name__ == "__main__":
    main()
