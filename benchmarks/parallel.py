"""Each rank's memory under tensor, sequence and expert parallelism, beside the planner's estimate.

Every figure comes from a whole run on Ray, with a random model.
"""

import argparse
import contextlib
import ctypes
import io
import json
import os
import random
import resource
import tempfile
import threading
import time
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import baton
from baton.controller import Dispatch, register
from baton.device.hardware import get_device
from baton.workers import worker_set
from baton.workers.learner import LearnerWorker

MIB = 2**20
SHAPES = {  # hidden, inner, layers, heads, key-value heads, vocabulary
    "dense": ("qwen3", 512, 2048, 12, 8, 2, 16384),
    "wide": ("llama", 768, 2688, 6, 12, 4, 12288),
    "mixture": ("qwen3_moe", 384, 144, 8, 12, 2, 12288),
    "coarse mixture": ("mixtral", 320, 1120, 6, 8, 2, 8192),
    "deep": ("llama", 192, 672, 16, 4, 2, 4096),
}
EXPERTS = {
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 144},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
}
TWO, FOUR = {"cluster.trainers": 2}, {"cluster.trainers": 4}
TENSOR, SEQUENCE, EXPERT = ({f"cluster.{n}_parallel": 2} for n in ("tensor", "sequence", "expert"))
LONG = {"train.micro_batch_tokens": 2048}
LAYOUTS = [
    ("dense", TWO),
    ("dense", TWO | TENSOR | LONG),
    ("mixture", TWO | EXPERT),
    ("mixture", FOUR | TENSOR | SEQUENCE | LONG),
]
MORE_LAYOUTS = [
    ("wide", {"cluster.trainers": 3, "train.recompute": True} | LONG),
    ("wide", TWO | SEQUENCE | {"recipe": "ppo", "algorithm.kl_coef": 0.01}),
    ("wide", TWO | TENSOR | LONG | {"model.lora_rank": 16}),
    ("wide", {"cluster.trainers": 1}),
    ("coarse mixture", FOUR | TENSOR | EXPERT),
    ("coarse mixture", {"cluster.trainers": 3}),
]


def meter():
    """On a CPU it reads all that glibc's malloc has handed out: tensors, and a little else.

    torch's profiler would miss what the sampler's and gloo's threads allocate and free.
    """
    if get_device().type != "cpu":
        return torch.accelerator.memory_allocated

    class Heap(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    def allocated():
        sizes = read().sizes
        return sizes[4] + sizes[7]  # in mappings of their own, and in the heap

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    return allocated


def measured_worker(folder):
    class Measured(LearnerWorker):
        @register(Dispatch.ONE_TO_ALL)
        def load(self, job):
            # Libraries that load on first use are not the run's memory.
            import peft  # noqa: F401
            import torch.distributed.fsdp  # noqa: F401

            AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(job.model.path))]
            self.allocated = meter()
            self.empty = self.most = self.allocated()
            threading.Thread(target=self.watch, daemon=True).start()
            super().load(job)
            for name in ("step", "forward_backward"):  # RL's update, and SFT's
                setattr(self.learner, name, partial(self.measured, getattr(self.learner, name)))

        def watch(self):
            while get_device().type == "cpu":
                start, now = time.thread_time(), self.allocated()
                self.most = max(self.most, now)
                # Reading walks the free blocks, and no thread can allocate meanwhile.
                time.sleep(max(0.002, 10 * (time.thread_time() - start)))

        def lap(self):
            """The most since the last call."""
            most, self.most = self.most, 0
            if get_device().type != "cpu":
                most = torch.accelerator.max_memory_allocated()
                torch.accelerator.reset_peak_memory_stats()
            return most - self.empty

        def measured(self, work, *arguments, **options):
            before, resting = self.lap(), self.allocated() - self.empty
            result = work(*arguments, **options)
            update = self.lap()
            figures = {
                "update": update,
                "peak": max(before, update),
                "activations": update - resting - self.learner.optimizer.gradient_bytes(),
                "resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            }
            (folder / f"{self.rank}.json").write_text(json.dumps(figures))
            return result

    return Measured


def save_model(folder, name):
    kind, *sizes = SHAPES[name]
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings = dict(zip((*keys, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    settings |= {"head_dim": sizes[0] // sizes[3], "max_position_embeddings": 8192}
    config = AutoConfig.for_model(kind, **settings, **EXPERTS.get(kind, {}), eos_token_id=0)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / name)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(sizes[-1])}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(folder / name)
    return str(folder / name)


def text(tokens, seed):
    return " ".join(f"w{n}" for n in random.Random(seed).choices(range(2, 4096), k=tokens))


def measure(launch, settings):
    """The run's estimate, and each figure's largest value on any rank."""
    placements, place = [], worker_set.place
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(worker_set, "LearnerWorker", measured_worker(Path(folder))),
        patch.object(
            worker_set, "place", lambda *given: placements.append(place(*given)) or placements[-1]
        ),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        launch(
            settings | {"cluster.runtime": "ray", "train.steps": 1, "output_dir": f"{folder}/run"}
        )
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return placements[0].estimate, {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def long_sequences(folder, tokens):
    row = {"prompt": text(tokens // 8, 0), "response": text(tokens - tokens // 8 - 1, 1)}
    settings = {"model.path": save_model(folder, "deep"), "data.train": [row], **TWO}
    print(f"One sequence of {tokens:,} tokens on 2 trainers, without recomputation; MiB a rank")
    print(
        f"  {'sequence_parallel':<20}{'activations':>12}{'peak':>8}{'estimate':>10}{'resident':>10}"
    )
    found = []
    for size in (1, 2):
        more = {"cluster.sequence_parallel": size, "train.recompute": False}
        estimate, figures = measure(baton.sft, settings | more)
        found.append(figures["activations"])
        print(
            f"  {size:<20}{figures['activations'] / MIB:12.0f}{figures['peak'] / MIB:8.0f}"
            f"{estimate.peak / MIB:10.0f}{figures['resident'] / MIB:10.0f}",
            flush=True,
        )
    print(f"  {'2 over 1':<20}{found[1] / found[0]:12.0%}")


def estimates(folder, layouts):
    base = {
        "data.train": [{"prompt": text(448, seed)} for seed in range(4)],
        "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
        "reward.workers": 0,
        "rollout.group_size": 4,
        "rollout.max_response_tokens": 48,
    }
    print("A step of 4 prompts of 448 tokens x 4 responses of 48; MiB a rank")
    print(f"  {'peak':>6}{'estimate':>10}{'error':>7}{'update':>8}{'estimate':>10}{'resident':>10}")
    paths = {name: save_model(folder, name) for name in dict(layouts)}
    for name, keys in layouts:
        estimate, figures = measure(baton.train, base | keys | {"model.path": paths[name]})
        print(
            f"  {figures['peak'] / MIB:6.0f}{estimate.peak / MIB:10.0f}"
            f"{estimate.peak / figures['peak'] - 1:+7.0%}{figures['update'] / MIB:8.0f}"
            f"{estimate.update.total / MIB:10.0f}{figures['resident'] / MIB:10.0f}"
            f"  {name}: {' '.join(f'{key}={value}' for key, value in keys.items())}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["sequence", "estimates", "more-estimates"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:2])
    parser.add_argument("--tokens", type=int, default=8000)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        if "sequence" in args.parts:
            long_sequences(Path(folder), args.tokens)
        for part, layouts in zip(parts[1:], (LAYOUTS, MORE_LAYOUTS), strict=True):
            if part in args.parts:
                estimates(Path(folder), layouts)


if __name__ == "__main__":
    main()
