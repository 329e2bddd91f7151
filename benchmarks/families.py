"""Time whole GRPO steps of tiny models of one size, as ratios to gemma3_text in the same run.

python families.py                 all of tests/families.py, and some on the batched path
python families.py olmoe mamba2    these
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

from transformers.utils import logging

import baton

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import families
import tiny
from families import EXPERTS, FAMILIES, TEXT

BASELINE = "gemma3_text"
MIXTURE = TEXT | {"intermediate_size": 64, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1}
UNGROUPED = {k: v for k, v in TEXT.items() if k not in ("head_dim", "num_key_value_heads")}
# Any other kind is built from TEXT alone.
BATCHED = {
    "olmoe": MIXTURE | {"num_experts": 4},
    "granitemoe": MIXTURE | {"num_local_experts": 4},
    "granitemoehybrid": MIXTURE
    | MAMBA
    | {"num_local_experts": 4, "shared_intermediate_size": 64}
    | {"layer_types": ["mamba", "mamba", "attention", "mamba"]},
    "falcon_h1": TEXT | MAMBA | {"mamba_d_ssm": 256},
    "mamba2": TEXT | {"num_heads": 8, "state_size": 16, "n_groups": 1},
    "jamba": TEXT | {"num_experts": 4, "attn_layer_period": 4, "attn_layer_offset": 2},
    "llama4_text": MIXTURE | {"num_local_experts": 4, "intermediate_size_mlp": 256},
    "exaone4": TEXT,
    "cohere2": TEXT,
    "ernie4_5_moe": TEXT | {"moe_intermediate_size": 64, "moe_num_experts": 4, "moe_k": 2},
    "minimax_m2": MIXTURE | {"num_local_experts": 4},
    "qwen2_moe": TEXT | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "bloom": UNGROUPED,
    "opt": UNGROUPED | {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "falcon": UNGROUPED | {"ffn_hidden_size": 256},
    "gptj": UNGROUPED | {"n_inner": 256, "rotary_dim": 16},
    "stablelm": TEXT,
}
USUAL = ["olmoe", "granitemoehybrid", "mamba2", "llama4_text", "cohere2", "bloom"]


def compute_score(response: str) -> float:
    return len(response) % 7


def step_seconds(kind: str, args: argparse.Namespace) -> tuple[float, float, str]:
    """The fastest step after the first, its sampling, and the model's path."""
    rng = random.Random(0)
    lengths = [rng.randint(args.prompt // 4, args.prompt) for _ in range(args.prompts)]
    rows = [{"prompt": "".join(rng.choices("cdefgh ", k=length))} for length in lengths]
    model = families.build(kind, FAMILIES.get(kind) or BATCHED.get(kind, TEXT))
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed):
        began = time.perf_counter(), time.process_time()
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
        share = (time.process_time() - began[1]) / (time.perf_counter() - began[0])
    best = min(run.metrics[1:], key=lambda line: line["time/step"])
    path = re.findall(r", (\w+) path", printed.getvalue())[0]
    scale = share if args.cpu_time else 1
    return scale * best["time/step"], scale * best["time/rollout"], path


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=[*FAMILIES, *USUAL])
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--prompts", type=int, default=8, help="in a step, with 8 responses each")
    parser.add_argument("--prompt", type=int, default=96, help="tokens in the longest")
    parser.add_argument("--tokens", type=int, default=96, help="in the longest response")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    print(f"{'family':<20}{'path':<9}{'step s':>8}{'sampling':>10}{'ratio':>7}")
    baseline = None
    for kind in dict.fromkeys([BASELINE, *args.kinds]):
        step, sampling, path = step_seconds(kind, args)
        baseline = baseline or step
        print(f"{kind:<20}{path:<9}{step:8.2f}{sampling:10.2f}{step / baseline:7.2f}", flush=True)


if __name__ == "__main__":
    main()
