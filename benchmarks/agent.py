"""The `agent` workload, with and without sharing and overlap.

Each episode has 4 turns of up to 24 tokens, and after each but the last a tool that takes 50 to
500 ms. Without sharing, the sampler reads each episode's whole context for every turn, and the
learner takes each episode as a sequence of its own. Without overlap, no turn begins before all
tools have answered. Both runs sample the same tokens.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from floor import tree_size
from workloads import MODEL, WORKLOADS

import baton
from baton.learner.pass_plan import PackedBatch
from baton.sampler.kv_cache import KVCache

TURNS, TURN_TOKENS, PROMPTS, GROUP = 4, 24, 2, 8


class Unshared(KVCache):
    """No context matches another, as each is given a first token of its own."""

    numbers = itertools.count(1)

    def allocate(self, context, shared, most):
        return super().allocate(np.r_[-next(self.numbers), context[1:]], shared, most)


def one_by_one(examples, *_):
    return [PackedBatch([[n]], [0], False) for n in range(len(examples))]


def train(prompts: str, is_plain: bool) -> dict:
    everyone, passed, embed = asyncio.Barrier(PROMPTS * GROUP), [0, 0], torch.nn.Embedding.forward

    async def agent(chat):
        for _ in range(TURNS - 1):
            rng = random.Random((await chat.generate(TURN_TOKENS)).text)
            await asyncio.sleep(rng.uniform(0.05, 0.5))
            chat.add({"role": "tool", "content": f"The result is {rng.randrange(10**4)}."})
            if is_plain:
                await everyone.wait()
        return zlib.crc32((await chat.generate(TURN_TOKENS)).text.encode()) / 2**32

    def counting(embedding, tokens):
        probe = [embedding.num_embeddings // 2 + n for n in (0, 7)]  # baton's start-up checks
        if tokens[0, :2].tolist() != probe:
            passed[torch.is_grad_enabled()] += tokens.numel()
        return embed(embedding, tokens)

    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(patch.object(torch.nn.Embedding, "forward", counting))
        # A wrong guess is no token of the episode, and would blur the count.
        stack.enter_context(patch("baton.sampler.drafts.Drafter.propose"))
        if is_plain:
            stack.enter_context(patch("baton.sampler.runners.KVCache", Unshared))
            stack.enter_context(patch("baton.learner.tree_passes.plan_passes", one_by_one))
        config = {
            "model": {"path": MODEL, "dtype": "float32"},
            "data.train": [{"prompt": p} for p in WORKLOADS[prompts].conversations(PROMPTS)],
            "rollout": {"agent": agent, "group_size": GROUP, "max_response_tokens": 256},
            "rollout.cache_mb": 1024,
            "train": {"prompts_per_step": PROMPTS, "steps": 1},
            "output_dir": out,
        }
        (metrics,) = baton.train(config).metrics
        rows = list(map(json.loads, Path(out, "rollouts/step_1.jsonl").read_text().splitlines()))
    distinct = tree_size([row["prompt_ids"] + row["response_ids"][:-1] for row in rows])[0]
    return metrics | {"passes": [count / distinct for count in passed]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", choices=["long-prompt", "reasoning"], default="long-prompt")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    runs = {"baton": train(args.prompts, False), "turned off": train(args.prompts, True)}
    speeds = {name: run["tokens/response"] / run["time/step"] for name, run in runs.items()}
    print("            tokens/s  generate    update  passes a token: sampler  learner  speed")
    for name, run in runs.items():
        print(
            f"{name:<12}{speeds[name]:8.1f}{run['time/rollout']:10.1f}{run['time/update']:10.1f}"
            f"{run['passes'][0]:25.2f}{run['passes'][1]:9.2f}"
            f"{speeds[name] / speeds['turned off']:7.2f}"
        )


if __name__ == "__main__":
    main()
