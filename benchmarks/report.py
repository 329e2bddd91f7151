"""The time, memory and page size of `baton report` on a long run.

The run is made up, from GSM8K's text. Its steps are hard links to `--distinct` files, to spare
the disk, so most reads come from the page cache. The bytes read are printed for that reason.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8


def write_lines(path: Path, lines) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def responses(tokenizer: Tokenizer, corpus: list[int], rows: range, tokens: int):
    def passage(length: int) -> list[int]:
        start = random.randrange(len(corpus) - length)
        return corpus[start : start + length]

    for row in rows:
        prompt = passage(80)
        for sample in range(GROUP_SIZE):
            ids = passage(random.randint(tokens // 2, tokens * 3 // 2))
            yield {
                "id": f"0-{row}-{sample}",
                "group": f"0-{row}",
                "prompt": tokenizer.decode(prompt),
                "response": tokenizer.decode(ids),
                "reward": random.random(),
                "reward_extras": {"format": 1.0},
                "reward_error": None,
                "advantage": random.gauss(0, 1),
                "stop_reason": "stop",
                "prompt_ids": prompt,
                "response_ids": ids,
                "response_mask": [1] * len(ids),
                "logprobs": [-4 * random.random() ** 6 for _ in ids],
                "policy_versions": [1000] * len(ids),
            }


def metrics(steps: int):
    stored = Path(__file__).parents[1] / "tests/stored/format-1/run/metrics.jsonl"
    like = json.loads(stored.read_text().splitlines()[0]) | {"response/cut_off": 0.05}
    for step in range(1, steps + 1):
        level = 1 - 0.7 * math.exp(-4 * step / steps)
        line = {name: value * level * random.uniform(0.8, 1.2) for name, value in like.items()}
        yield line | {"step": step} | ({} if step % 20 else {"val/reward/mean": 0.4 * level})


def make_run(folder: Path, args: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    data = next(Path(__file__).with_name("gsm8k").glob("*.jsonl")).read_text().splitlines()
    corpus = tokenizer.encode("\n".join(v for row in data for v in json.loads(row).values())).ids
    corpus *= 1 + 2 * args.tokens // len(corpus)
    write_lines(folder / "run.json", [{"format": 1, "baton": "0", "finished_step": args.steps}])
    write_lines(folder / "config.yaml", [{"model": {"path": MODEL}}])
    write_lines(folder / "metrics.jsonl", metrics(args.steps))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "validation").mkdir()
    prompts = args.responses // GROUP_SIZE
    for index in range(args.steps):
        path = folder / f"rollouts/step_{index + 1}.jsonl"
        if index < args.distinct:
            rows = range(index * prompts, (index + 1) * prompts)
            write_lines(path, responses(tokenizer, corpus, rows, args.tokens))
        else:
            path.hardlink_to(path.with_name(f"step_{index % args.distinct + 1}.jsonl"))
        if index % 20 == 19:
            (folder / "validation" / path.name).hardlink_to(path.with_name("step_1.jsonl"))


def measure(folder: Path, page: Path) -> None:
    start, peak, read = time.perf_counter(), 0, 0
    command = [sys.executable, "-m", "baton", "report", folder, "--output", page]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, AttributeError):  # only Linux counts the bytes
                peak = max(peak, process.memory_info().rss)
                read = process.io_counters().read_chars
            time.sleep(0.02)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4])
    if process.returncode:
        sys.exit(process.returncode)
    size = sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
    print(
        f"A folder of {size / 1e9:.1f} GB: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"{read / 1e9:.2f} GB read, {peak / 1e6:.0f} MB of memory, "
        f"and a page of {page.stat().st_size / 1e6:.1f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--responses", type=int, default=512, help="a step")
    parser.add_argument("--tokens", type=int, default=256, help="a response's mean")
    parser.add_argument("--distinct", type=int, default=23, help="files on the disk")
    parser.add_argument("--output", type=Path, help="keep the page here")
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        make_run(Path(folder, "run"), args)
        measure(Path(folder, "run"), args.output or Path(folder, "report.html"))


if __name__ == "__main__":
    main()
