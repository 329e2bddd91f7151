"""Teach SmolLM2-135M-Instruct a guessing game of four turns; show it before and after.

python examples/guessing/game.py [key=value ...]
"""

import json
import random
import re
import sys

import yaml

import baton

TURNS, WIDTH, HELD_OUT = 4, 4, 48


async def guess(chat, low, high, secret):
    """Finding the number scores 1, and each guess that the hints so far allow a little."""
    fair = 0
    for turn in range(1, TURNS + 1):
        reply = await chat.generate(max_tokens=5)
        digits = re.search(r"[0-9]+", reply.text)
        number = int(digits[0]) if digits else 0
        fair += low <= number <= high
        if number == secret:
            return {"score": 1 + fair / turn / 2, "found": 1}
        if number < secret:
            hint, low = "Higher.", max(low, number + 1)
        else:
            hint, high = "Lower.", min(high, number - 1)
        chat.add({"role": "user", "content": hint})
    return {"score": fair / TURNS / 2, "found": 0}


def games(lows: list[int]) -> list[dict]:
    rows = []
    for low in lows:
        high = low + WIDTH - 1
        prompt = f"Guess my number, from {low} to {high}. Answer with a number."
        rows += [
            {"prompt": prompt, "low": low, "high": high, "secret": low + n} for n in range(WIDTH)
        ]
    return rows


def main() -> None:
    lows = random.Random(0).sample(range(10, 94), 84)  # no held-out range is trained on
    run = baton.train(
        {
            "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.train": games(lows[HELD_OUT // WIDTH :]),
            "data.val": games(lows[: HELD_OUT // WIDTH]),
            "rollout.agent": guess,
            "rollout.max_response_tokens": 80,
            "optim.lr": 2e-5,
            "train.steps": 10,
            "train.prompts_per_step": 3,
            "output_dir": "runs/guessing",
            **{k: yaml.safe_load(v) for k, v in (s.split("=", 1) for s in sys.argv[1:])},
        }
    )
    for line in (run.metrics[0], run.metrics[-1]):
        path = run.output_dir / f"validation/step_{line['step']}.jsonl"
        episode = json.loads(path.read_text().splitlines()[2])
        print(f"\nAfter {line['step']} steps it wins {line['val/reward/found/mean']:.0%} of games.")
        print(f"  user: {episode['prompt']}")
        for message in episode["messages"]:
            print(f"  {message['role']}: {message['content']!r}")


if __name__ == "__main__":
    main()
