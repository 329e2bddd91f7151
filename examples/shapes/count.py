"""Teach SmolVLM-256M-Instruct to count the circles in generated pictures.

python examples/shapes/count.py [--shuffled] [--seed N] [--output-dir FOLDER] [key=value ...]
"""

import argparse
import random
import re
from pathlib import Path

import yaml
from PIL import Image, ImageDraw

import baton

QUESTION = "How many circles are there? Answer with a number."
COLOURS = ("red", "green", "blue", "orange", "purple")
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE, CELL = 256, 64
ROWS, HELD_OUT = 480, 100


def picture(circles: int, squares: int, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw = ImageDraw.Draw(image)
    cells = [(x, y) for x in range(0, SIDE, CELL) for y in range(0, SIDE, CELL)]
    for number, (x, y) in enumerate(rng.sample(cells, circles + squares)):
        size = rng.randint(36, 48)
        x, y = (start + rng.randint(4, CELL - 4 - size) for start in (x, y))
        shape = draw.ellipse if number < circles else draw.rectangle
        shape((x, y, x + size, y + size), rng.choice(COLOURS))
    return image


def rows(count: int, rng: random.Random, shuffled: bool) -> list[dict]:
    """All have the same text, and each answer is as common as any other."""
    answers = [1 + number % 5 for number in range(count)]
    images = [picture(answer, rng.randint(0, 3), rng) for answer in answers]
    if shuffled:
        rng.shuffle(images)
    return [
        {"prompt": QUESTION, "image": image, "answer": answer}
        for image, answer in zip(images, answers, strict=True)
    ]


def right_count(response: str, answer: int) -> bool:
    """The first number counts, in digits or as a word, so that a format earns nothing."""
    found = re.search(rf"\d+|\b(?:{'|'.join(WORDS)})\b", response.lower())
    return found is not None and found[0] in (str(answer), WORDS[answer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffled", action="store_true", help="give each row another's picture")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", type=Path)
    parser.add_argument("settings", nargs="*", help="further keys, such as model.lora_rank=16")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    run = baton.train(
        {
            "model.path": "HuggingFaceTB/SmolVLM-256M-Instruct",
            # One tile for each picture, where the default is 17.
            "model.processor_kwargs": {"do_image_splitting": False},
            "data.train": rows(ROWS, rng, args.shuffled),
            "data.val": rows(HELD_OUT, rng, args.shuffled),
            "reward.function": right_count,
            "rollout.group_size": 8,
            "rollout.max_response_tokens": 8,
            "optim.lr": 1e-5,
            "train.steps": 30,
            "train.prompts_per_step": 16,
            "train.seed": args.seed,
            "output_dir": args.output_dir or f"runs/shapes{'-shuffled' * args.shuffled}",
            **{k: yaml.safe_load(v) for k, v in (s.split("=", 1) for s in args.settings)},
        }
    )
    before, after = (run.metrics[end]["val/reward/mean"] for end in (0, -1))
    print(f"\nShare right on {HELD_OUT} held-out pictures: {before:.2f} -> {after:.2f}")


if __name__ == "__main__":
    main()
