"""Show that no pass holds a sequence's logits, with Qwen3.5's vocabulary and tiny layers.

python head_memory.py          every path
python head_memory.py plain    this one
"""

import argparse
import sys
import tempfile
from pathlib import Path

from transformers.utils import logging

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from head_peaks import PATHS, measurer


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("paths", nargs="*", default=list(PATHS), help=" | ".join(PATHS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 8000])
    parser.add_argument("--vocab", type=int, default=248_320)
    args = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    print("Peak MiB beside the weights and the optimizer. One float32 copy of the logits is last.")
    for path in args.paths:
        with tempfile.TemporaryDirectory() as folder:
            peaks = measurer(path, args.vocab, folder)
            for tokens in args.tokens:
                found = peaks(tokens) | {"logits": 4 * tokens * args.vocab}
                listed = "".join(f"  {name} {size / 2**20:4.0f}" for name, size in found.items())
                print(f"{path:<18}{tokens:6,} tokens{listed}", flush=True)


if __name__ == "__main__":
    main()
