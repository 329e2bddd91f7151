"""A tool and a reward for config.yaml. To write the data, run this file."""

import json
import operator
import random
import re
from pathlib import Path
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: int | float, operation: Literal["+", "-", "*", "/"], b: int | float) -> float:
    """Work out a sum, difference, product or quotient exactly.

    Args:
        a: The first number.
        operation: What to do with the two.
        b: The second number.
    """
    return OPERATIONS[operation](a, b)


def right(response: str, answer: str) -> bool:
    """`response` holds the model's words alone, so it has to repeat the tool's result."""
    return re.findall(r"\d+", response.replace(",", ""))[-1:] == [answer]


if __name__ == "__main__":
    rng = random.Random(0)
    for name, count in (("train", 512), ("val", 32)):
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for _ in range(count):
                a, b, c = (rng.randrange(1000, 10000) for _ in range(3))
                prompt = f"Multiply {a} by {b}, and then add {c}."
                print(json.dumps({"prompt": prompt, "answer": str(a * b + c)}), file=file)
