"""Teach SmolLM2-135M-Instruct to answer a two-digit sum briefly; show it before and after.

python examples/sums/demo.py [--seed N] [--output-dir FOLDER] [key=value ...]
"""

import argparse
import json
import random
import re
from itertools import combinations_with_replacement, count
from pathlib import Path

import yaml

import baton

HELD_OUT = 48


def sums() -> list[dict[str, str]]:
    """Each pair of numbers once, so that no held-out sum is trained on in the other order."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in combinations_with_replacement(range(10, 50), 2)]
    rng.shuffle(pairs)
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def brief_and_right(response: str, answer: str) -> dict[str, float]:
    """0 for a reply whose last number is wrong, and otherwise more the shorter it is.

    Because it is graded, the first groups already differ, and learning does not wait for luck.
    """
    numbers = re.findall(r"\d+", response)
    right = bool(numbers) and numbers[-1] == answer
    return {"score": right * min(1, 12 / max(len(response), 1)) ** 2, "right": right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/demo"))
    parser.add_argument("settings", nargs="*", help="further keys, such as recipe=ppo")
    args = parser.parse_args()
    folder = args.output_dir
    if (folder / "rollouts").exists():
        names = (folder.with_name(f"{folder.name}.{n}") for n in count(1))
        print(
            f"The earlier demo is now in {folder.rename(next(n for n in names if not n.exists()))}"
        )

    rows = sums()
    run = baton.train(
        {
            "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.train": rows[HELD_OUT:],
            "data.val": rows[:HELD_OUT],
            "reward.function": brief_and_right,
            "rollout.group_size": 8,
            "rollout.max_response_tokens": 24,
            "optim.lr": 1e-5,
            "train.steps": 14,
            "train.prompts_per_step": 4,
            "train.seed": args.seed,
            "output_dir": folder,
            **{k: yaml.safe_load(v) for k, v in (s.split("=", 1) for s in args.settings)},
        }
    )

    ends = run.metrics[0], run.metrics[-1]
    before, after = (
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (folder / f"validation/step_{end['step']}.jsonl" for end in ends)
    )
    for old, new in zip(before[:5], after[:5], strict=True):
        print(f"\n{old['prompt']}\n  before: {old['response']!r}\n  after:  {new['response']!r}")
    print(f"\nOn {HELD_OUT} held-out sums:")
    for name, key in [
        ("reward", "val/reward/mean"),
        ("share right", "val/reward/right/mean"),
        ("tokens a reply", "val/response/length/mean"),
    ]:
        print(f"  {name:<16}{ends[0][key]:5.2f} -> {ends[1][key]:.2f}")


if __name__ == "__main__":
    main()
