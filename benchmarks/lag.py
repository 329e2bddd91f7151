"""What `rollout.max_lag` gains when the reward waits as long as generation takes."""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
import zlib
from statistics import fmean

from workloads import MODEL, WORKLOADS

import baton
from baton.controller.ray import connect


async def reward(completions: list, wait_s: float) -> list[float]:
    """It is called once for each group."""
    await asyncio.sleep(wait_s)
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def train(max_lag: int, wait_s: float, steps: int) -> list[dict[str, float]]:
    prompts = WORKLOADS["reasoning"].conversations(2 * steps)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        config = {
            "model": {"path": MODEL, "dtype": "float32"},
            "data": {"train": [{"prompt": prompt} for prompt in prompts], "shuffle": False},
            "reward": {"function": reward, "kwargs": {"wait_s": wait_s}, "workers": 0},
            "rollout": {"group_size": 4, "max_response_tokens": 48, "max_lag": max_lag},
            "train": {"prompts_per_step": 2, "steps": steps},
            "cluster": {"runtime": "ray", "colocate": False},
            "output_dir": out,
        }
        return baton.train(config).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with connect():
        wait_s = train(0, 0, 2)[-1]["time/rollout"]
        runs = {max_lag: train(max_lag, wait_s, args.steps) for max_lag in (0, 2)}
    print(f"Generation takes {wait_s:.1f} s, and each group's reward waits as long.")
    print("max_lag  tokens/s  s a step  mean lag  trainer idle  sampler idle  speed")
    speeds = {}
    for max_lag, lines in runs.items():
        seconds = [line["time/step"] for line in lines]  # with the pipeline's filling and draining
        speeds[max_lag] = sum(line["tokens/response"] for line in lines) / sum(seconds)
        lag, trainer, sampler = (
            fmean([line[key] for line in lines], seconds if "time" in key else None)
            for key in ("lag/mean", "time/trainers_idle", "time/samplers_idle")
        )
        print(
            f"{max_lag:7}{speeds[max_lag]:10.1f}{fmean(seconds):10.1f}{lag:10.2f}{trainer:14.0%}"
            f"{sampler:14.0%}{speeds[max_lag] / speeds[0]:7.2f}"
        )


if __name__ == "__main__":
    main()
