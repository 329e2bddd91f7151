"""Count what a step at a real size would do on 8 GPUs of 80 GB. Nothing is computed or timed.

The sampler is one GPU's, with its eighth of the responses. The update is that of all eight.
"""

import argparse
import asyncio
import sys
import tracemalloc
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from meta_device import META, MetaPolicy, Traffic, accelerator_on_meta
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen2Config, Qwen3Config

from baton.config import TrainConfig
from baton.learner.forward import ForwardRunner
from baton.learner.heads import LogProbs
from baton.learner.packing import TokenBudget
from baton.learner.pass_plan import plan_passes
from baton.model.configs import attention_span
from baton.parallel.mesh import ParallelDims
from baton.records import Example, Request
from baton.sampler import NativeSampler
from baton.sampler.sampling import draw_tokens
from baton.workers.shares import share_out

SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
MODELS = {
    "Qwen3-8B": Qwen3Config(
        **dict(zip(SIZES, (4096, 12288, 36, 32), strict=True)), num_key_value_heads=8
    ),
    "Qwen2.5-1.5B": Qwen2Config(
        **dict(zip(SIZES, (1536, 8960, 28, 12), strict=True)),
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
}
GPUS, MEMORY, PROMPTS, GROUP, PROMPT_TOKENS, STOP = 8, 79 * 2**30, 512, 8, 250, 0


def responses(limit: int) -> list[tuple[tuple[int, ...], int]]:
    """Prompts and lengths. The mean is half the limit, and half the variance is the prompt's."""
    rng = np.random.default_rng(0)
    logs = (rng.normal(size=(PROMPTS, 1)) + rng.normal(size=(PROMPTS, GROUP))) * 0.6 / 2**0.5
    lengths = np.minimum(0.44 * limit * np.exp(logs), limit).astype(int).tolist()
    prompts = map(tuple, rng.integers(1, 150_000, (PROMPTS, PROMPT_TOKENS)).tolist())
    return [(prompt, n) for prompt, group in zip(prompts, lengths, strict=True) for n in group]


class Sampling:
    """Runs the native sampler, whose responses end where they are told to, and counts."""

    failed = False  # as a `CudaGraphRunner`, for which it stands in

    def __init__(self, policy: MetaPolicy, lengths: list[int]) -> None:
        self.policy, self.lengths, self.counts = policy, lengths, Counter()
        self.recordings, self.draws = {}, {}
        self.before_pass = lambda: None

    def run(self, requests: list[Request]) -> Counter:
        policy = self.policy
        free = MEMORY - (2 + 12 / GPUS) * policy.parameters  # a whole copy, and AdamW's shard
        stand_ins = {
            "runners.free_bytes": lambda _: free,
            "scheduler.draw_tokens": self.draw,
            "forward.CudaGraphRunner": lambda _: self,
            "forward.upload": self.upload,
        }

        async def generate():
            return await asyncio.gather(*map(self.sampler.generate, requests))

        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(patch(f"baton.sampler.{name}", stand_in))
            self.sampler = NativeSampler(policy, MEMORY, weights_move=True)
            model = self.sampler._runner._model
            model.hidden, model.logits = partial(self.hidden, model.hidden), lambda rows: rows
            model._forward = partial(self.forward, model._forward)
            found = asyncio.run(generate())
        assert [len(each.token_ids) for each in found] == self.lengths
        return self.counts

    def clear(self):
        self.recordings.clear()

    def upload(self, array, _):
        self.counts["uploaded"] += array.nbytes
        return torch.from_numpy(array)

    def hidden(self, plain, cache, spans, rows, queued):
        counts = self.counts
        self.before_pass()
        counts["passes"] += 1
        counts["filled"] += sum(len(span.tokens) for span in spans)
        prompts = {row.slots.group: row.slots.shared for row in rows}
        live = sum(prompts.values()) + sum(row.position + 1 - row.slots.shared for row in rows)
        counts["least"] += self.policy.weights_read + live * self.policy.cost.cache
        if self.sampler._waiting:
            counts["waiting"] += 1
            counts["held"] += (live + sum(len(span.tokens) for span in spans)) / cache.slots
        self.rows = len(rows)
        plain(cache, spans, rows, queued)
        return torch.empty(len(rows) + sum(len(span.tokens) for span in spans), 0)

    def __call__(self, function, *inputs):
        """A pass that a graph can serve. Each shape runs twice from Python, as a real one does."""
        key = tuple(tensor.shape for tensor in inputs)
        runs, moved = self.recordings.get(key, (0, 0))
        if runs:
            self.counts["moved"] += moved
            self.count_kernels(*inputs[1:])
        else:
            function(*inputs)
        self.recordings[key] = runs + 1, moved if runs else self.moved
        self.counts["replayed"] += runs >= 2
        return inputs[0]

    def forward(self, plain, cache, tree, segments, images, decode, rows, *inputs):
        """A pass that fills in contexts moves more, for tokens that it is not counted for."""
        if tree:
            self.counts["moved"] += self.policy.weights_read
        else:
            with Traffic(self.policy) as traffic:
                meta = (tensor.to(META) for tensor in inputs)
                plain(cache, tree, segments, images, decode, rows, *meta)
            self.moved = traffic.bytes
            self.counts["moved"] += self.moved
        if decode:
            self.count_kernels(*inputs[1:])

    def count_kernels(self, rows, *items):
        """Keys, values and slots are read; and for each part a query, and its result twice."""
        (layer,) = self.policy.kernels.layers
        keys = sum(int((each.numpy()[:, 3] - each.numpy()[:, 2]).sum()) for each in items)
        part = layer.heads * (2 * layer.size + 2 * 4 * (layer.size + 1))
        moved = keys * layer.key_heads * (4 * layer.size + 4) + int(rows.numpy().max(0)[3]) * part
        self.counts["moved"] += self.policy.depth * (
            moved + 2 * len(rows) * layer.heads * layer.size
        )

    def draw(self, states, requests, positions):
        if (count := len(states)) not in self.draws:
            head = self.policy.head
            with Traffic(self.policy) as traffic:
                logits = head.logits(head.weight.new_empty(count, head.weight.shape[1]))
                draw_tokens(logits, requests, positions)
            self.draws[count] = traffic.bytes
        self.counts["moved"] += self.draws[count]
        tokens = [
            STOP if at + 1 - asked.sampled == self.lengths[asked.seed] else asked.seed + 1
            for asked, at in zip(requests, positions, strict=True)
        ]
        return torch.from_numpy(np.array([tokens, [0.0] * count]))


def request(prompt: tuple[int, ...], limit: int, seed: int, sampled: int = 0) -> Request:
    return Request(prompt, limit, 1.0, 1.0, None, frozenset([STOP]), seed, sampled)


def sampling(policy: MetaPolicy, limit: int) -> dict[str, str]:
    own = responses(limit)[: PROMPTS * GROUP // GPUS]
    lengths = [length for _, length in own]
    counts = Sampling(policy, lengths).run([request(p, limit, n) for n, (p, _) in enumerate(own)])
    again = counts["filled"] - len(own) // GROUP * PROMPT_TOKENS
    at_most, in_memory = counts["moved"] / counts["least"]
    held = f"{counts['held'] / counts['waiting']:.1%}" if counts["waiting"] else "none wait"
    return {
        "Decoding passes": f"{counts['passes']:,}",
        "Bytes moved in memory, over the weights and live keys": f"{in_memory:.3f}",
        "The same, if no activation stayed in the L2 cache": f"{at_most:.3f}",
        "Cache that holds tokens while requests wait": held,
        "Passes that replay a graph": f"{counts['replayed'] / counts['passes']:.1%}",
        "Tokens computed again after a pause": f"{again / sum(lengths):.1%}",
    }


def host_work(policy: MetaPolicy, context: int) -> np.ndarray:
    """For a token of 6 responses: Python's instructions, peak bytes allocated, bytes uploaded."""
    rows, first, last = 6, 32, 96
    run, found = Sampling(policy, [last + 1] * rows), np.zeros(3)

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        found[0] += event == "opcode"
        return trace

    def before_pass():
        if first < run.counts["passes"] <= last:
            found[1] += tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if run.counts["passes"] == first:
            run.counts["uploaded"] = 0
        if is_counted := first <= run.counts["passes"] < last:
            tracemalloc.start()
        if run.counts["passes"] == last:
            found[2] = run.counts["uploaded"]
        sys.settrace(trace if is_counted else None)

    run.before_pass, own = before_pass, context - PROMPT_TOKENS
    run.run([request((1,) * PROMPT_TOKENS + (2 + n,) * own, 128, n, own) for n in range(rows)])
    return found / (rows * (last - first))


def operations(policy: MetaPolicy) -> tuple[np.ndarray, int]:
    """From real passes: operations for a token and for a pair in attention, kept and recomputed.

    Also how often a recomputed layer runs attention's forward.
    """
    tokens, found = 512, []
    example = Example((1,), (2,) * tokens, (1,) * tokens, (), 1.0)
    for recompute in (False, True):
        with patch("baton.learner.forward.free_bytes", lambda _: MEMORY):
            runner = ForwardRunner(policy, TrainConfig(recompute=recompute), ParallelDims())
        with FlopCounterMode(display=False, custom_mapping=_FLASH) as counter:
            for micro in runner.passes([example], LogProbs(1.0)):
                micro.outputs[0].sum().backward()
        policy.model.zero_grad()  # or the next products would add in place, which is not counted
        counts = counter.get_flop_counts()["Global"]
        forwards, backwards = (counts.pop(operation) for operation in _FLASH)
        (layer,), products = policy.kernels.layers, sum(counts.values()) / tokens
        head = policy.head.weight.numel()  # a long pass makes its logits again in backward
        pair = (4 * forwards + 10 * backwards) * layer.heads * layer.size
        found.append([8 * head + policy.depth * (products - 6 * head), policy.depth * pair])
    return np.array(found), forwards


_FLASH = {
    torch.ops.aten._flash_attention_forward: lambda *_, **__: 1,
    torch.ops.aten._flash_attention_backward: lambda *_, **__: 1,
}


def update(policy: MetaPolicy, limit: int) -> dict[str, str]:
    examples = [
        Example(prompt, (n,) * length, (), (), 1.0)
        for n, (prompt, length) in enumerate(responses(limit))
    ]
    span, (rates, forwards) = attention_span(policy.model.config), operations(policy)
    shares = share_out(examples, GPUS, span, lambda _: True)
    free = MEMORY - 16 * policy.parameters // GPUS - 5 * 2**30  # the last for gathered weights
    budget = TokenBudget.choose(TrainConfig(), policy.cost, policy.tuning, free, PROMPT_TOKENS)
    told = []
    for share in shares:
        plan_passes(share, budget, span, lambda own: told.append(own) or [own])
    work, needed, least = [], 0.0, 0.0
    for share in shares:
        work.append([])
        for packed in plan_passes(share, budget, span, lambda _: told):
            held = [share[i] for batch in packed.micro_batches for i in batch]
            held = _size(held, with_responses=False) * packed.holds_prompts
            passes = [(held, 0, max(packed.recomputed))] * packed.holds_prompts
            for batch, recomputed in zip(packed.micro_batches, packed.recomputed, strict=True):
                own = [share[index] for index in batch]
                repeated = _size(own, with_responses=False) * packed.holds_prompts
                passes.append((_size(own) - repeated, held[0], recomputed))
            for size, beside, recomputed in passes:
                kept, rerun = rates @ size
                work[-1].append(kept + recomputed * (rerun - kept))
                # A rank that recomputes more than its own tokens need is not counted as busy.
                needed += kept + min(budget.recomputed(size[0] + beside), recomputed) * (
                    rerun - kept
                )
        least += rates[0] @ _size(share)
    in_step = GPUS * np.max(work, 0).sum()
    return {
        "Tokens that fit a pass without recomputation": f"{budget.tokens:,}",
        "Passes of the update": f"{len(work[0]):,}",
        "Ranks busy in the update": f"{needed / in_step:.1%}",
        "Its operations, over the prefix tree's without recomputation": f"{in_step / least:.2f}",
        "Forward runs of attention in a recomputed layer": str(forwards),
    }


def _size(examples: list[Example], with_responses: bool = True) -> np.ndarray:
    """The tokens of their tree, and its pairs of a query and a key."""
    ranges = [(0, len(prompt)) for prompt in {example.prompt_ids for example in examples}]
    if with_responses:
        ranges += [(PROMPT_TOKENS, PROMPT_TOKENS + len(e.response_ids) - 1) for e in examples]
    return np.array([(0, 0), *((b - a, (b - a) * (a + b + 1) / 2) for a, b in ranges)]).sum(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--limit", nargs="+", type=int, default=[8192, 32768], help="of a response")
    parser.add_argument("--parts", nargs="+", default=["host", "sampling", "update"])
    args = parser.parse_args()
    print("These are counts, not times: no GPU has run, and no number is computed.")
    with accelerator_on_meta():
        for name in args.model:
            policy = MetaPolicy(MODELS[name])
            if "host" in args.parts:
                short, long = (host_work(policy, context) for context in (1024, 32768))
                print(f"\n{name}: the host's work for a token, at 32k of context over 1k")
                kinds = "Python instructions", "Bytes allocated", "Bytes uploaded"
                for kind, first, second in zip(kinds, short, long, strict=True):
                    print(f"  {f'{kind}, {first:,.0f} at 1k':<62}{second / first:>10.2f}")
            for limit in args.limit:
                print(f"\n{name}: {PROMPTS} x {GROUP} responses of up to {limit:,} tokens")
                for part in (each for each in (sampling, update) if each.__name__ in args.parts):
                    for label, count in part(policy, limit).items():
                        print(f"  {label:<62}{count:>10}", flush=True)


if __name__ == "__main__":
    main()
