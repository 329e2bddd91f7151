"""Time whole GRPO steps of tiny models of one size, as ratios to gemma3_text in the same run.

python families.py                 today's families on the fast path, and many on the batched
python families.py olmoe mamba2    any model types of transformers
"""

import argparse
import contextlib
import io
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers.utils import logging

import baton

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import families
import shrinking
import tiny
from families import FAMILIES, LATENT, TEXT

BASELINE = "gemma3_text"
# The sizes of tests/families.py, for any other model type. Every expert is as narrow as there.
SIZES = shrinking.sizes(128, 256, 64, 4, 1024) | TEXT | LATENT | {"initializer_range": 0.02}
FAST = ["qwen3_5_moe_text", "nemotron_h", "glm4_moe_lite", "seed_oss"]
BATCHED = [
    *("olmo", "stablelm", "cohere2", "exaone4", "falcon", "bloom", "opt", "gptj"),
    *("olmoe", "granitemoe", "qwen2_moe", "llama4_text", "minimax_m2", "deepseek_v2"),
    *("granitemoehybrid", "falcon_h1", "mamba2", "jamba", "lfm2_moe", "olmo_hybrid"),
]
OWN = {
    "nemotron_h": {k: v for k, v in TEXT.items() if k != "num_hidden_layers"}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1}
    | {"hybrid_override_pattern": "M-M-*-M-"}
}


def model_of(kind: str) -> torch.nn.Module:
    if settings := FAMILIES.get(kind) or OWN.get(kind):
        return families.build(kind, settings)
    model = shrinking.build(kind, SIZES)
    config = model.config.get_text_config(decoder=True)
    if hasattr(config, "num_experts_per_tok") and not hasattr(config, "moe_intermediate_size"):
        return shrinking.build(kind, SIZES | {"intermediate_size": 64})
    return model


def compute_score(response: str) -> float:
    return len(response) % 7


def step_seconds(kind: str, args: argparse.Namespace) -> tuple[float, float, str]:
    """The fastest step after the first, its sampling, and the model's path and size."""
    rng = random.Random(0)
    lengths = [rng.randint(args.prompt // 4, args.prompt) for _ in range(args.prompts)]
    rows = [{"prompt": "".join(rng.choices("cdefgh ", k=length))} for length in lengths]
    model = model_of(kind)
    printed = io.StringIO()
    clock = time.process_time if args.cpu_time else time.perf_counter
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(printed),
        patch("baton.tracking.metrics.perf_counter", clock),
    ):
        run = baton.train(
            {
                "model.path": tiny.save(Path(folder, "model"), model),
                "data.train": rows,
                "reward.function": compute_score,
                "reward.workers": 0,
                "rollout.group_size": 8,
                "rollout.max_response_tokens": args.tokens,
                "train.prompts_per_step": args.prompts,
                "train.steps": args.steps + 1,
                "output_dir": Path(folder, "run"),
            }
        )
    best = min(run.metrics[1:], key=lambda line: line["time/step"])
    path = re.findall(r", (\w+) path", printed.getvalue())[0]
    return best["time/step"], best["time/rollout"], f"{path:<9}{model.num_parameters() / 1e6:5.2f}M"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=[*FAMILIES, *FAST, *BATCHED])
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--prompts", type=int, default=8, help="in a step, with 8 responses each")
    parser.add_argument("--prompt", type=int, default=96, help="tokens in the longest")
    parser.add_argument("--tokens", type=int, default=96, help="in the longest response")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    print(f"{'family':<20}{'path':<9}{'size':>6}{'step s':>8}{'sampling':>10}  baseline  ratio")
    before = step_seconds(BASELINE, args)[0]
    for kind in args.kinds:
        step, sampling, path = step_seconds(kind, args)
        # A shared machine's speed drifts, so the baseline is timed on both sides of each.
        after = step_seconds(BASELINE, args)[0]
        baseline, before = (before + after) / 2, after
        times = f"{step:8.2f}{sampling:10.2f}{baseline:10.2f}"
        print(f"{kind:<20}{path}{times}{step / baseline:7.2f}", flush=True)


if __name__ == "__main__":
    main()
