"""What training on finished groups gains at `max_lag=0`, when one group's reward is slow."""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import fmean

from workloads import MODEL, WORKLOADS

import baton
from baton.controller.ray import connect

PROMPTS = 4


async def reward(completions: list, wait_s: list[float]) -> list[float]:
    """It is called once for each group, and `reward.workers` lets the calls overlap."""
    await asyncio.sleep(wait_s[0])
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def train(out: Path, overlap: bool, waits: list[float]) -> list[dict[str, float]]:
    """In each step the first prompt's reward waits. Every step has the same prompts."""
    prompts = [messages[1:] for messages in WORKLOADS["reasoning"].conversations(PROMPTS)]
    rows = [
        {"prompt": prompt, "wait_s": 0.0 if place else wait_s}
        for wait_s in waits
        for place, prompt in enumerate(prompts)
    ]
    config = {
        "model": {"path": MODEL, "dtype": "float32"},
        "data": {"train": rows, "shuffle": False},
        "reward": {"function": reward, "workers": 1},
        "rollout": {"group_size": 8, "max_response_tokens": 24},
        "optim": {"name": "sgd", "lr": 1e-3},
        "train": {"prompts_per_step": PROMPTS, "overlap": overlap},
        "cluster": {"runtime": "ray", "colocate": False},
        "output_dir": out,
    }
    with contextlib.redirect_stdout(sys.stderr):
        return baton.train(config).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait", type=float, default=15, help="seconds that the slow reward takes")
    parser.add_argument("--steps", type=int, default=3, help="of each kind")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    waits = [0.0, *[args.wait, 0.0] * args.steps]  # the first step is not timed
    with connect(), tempfile.TemporaryDirectory() as folder:
        off, on = (train(Path(folder, str(flag)), flag, waits) for flag in (False, True))
    print("reward          off, s   on, s  on over off  overlapped, s")
    for name, first in ((f"one waits {args.wait:g} s", 1), ("none waits", 2)):
        plain, early = (fmean(line["time/step"] for line in run[first::2]) for run in (off, on))
        hidden = fmean(line["time/overlap"] for line in on[first::2])
        print(f"{name:15}{plain:7.1f}{early:8.1f}{early / plain:13.2f}{hidden:15.1f}")
    gap = abs(on[0]["optim/grad_norm"] / off[0]["optim/grad_norm"] - 1)
    print(f"The first gradient's norm differs by {gap:.0e} of itself.")


if __name__ == "__main__":
    main()
