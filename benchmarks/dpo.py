"""Time `baton dpo` and TRL's DPOTrainer on the same pairs, each in a process of its own.

The chosen answer is a GSM8K question's worked solution, and the rejected one is the next
question's. Both train SmolLM2-135M-Instruct in float32 with AdamW, and neither recomputes layers.
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
import time

from compare import run
from workloads import GSM8K, MODEL

PAIRS_PER_STEP, HELD_OUT = 8, 40
EARLIER_TURNS = {"single": 0, "dialogue": 2}


def pairs(workload: str) -> list[dict]:
    rows, found = [json.loads(line) for line in GSM8K.read_text().splitlines()], []
    turns = EARLIER_TURNS[workload]
    for start in range(0, len(rows) - turns - 1, turns + 1):
        *own, other = rows[start : start + turns + 2]
        roles = (("user", "question"), ("assistant", "answer"))
        *prompt, chosen = ({"role": role, "content": row[k]} for row in own for role, k in roles)
        rejected = chosen | {"content": other["answer"]}
        found.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return found


def train(rows: list[dict], folder: str, **more: object) -> list[dict]:
    import baton

    settings = {"model.path": MODEL, "model.dtype": "float32", "output_dir": folder}
    settings |= {"data.train": rows, "data.shuffle": False}
    return baton.dpo(settings | {"train.prompts_per_step": PAIRS_PER_STEP} | more).metrics


def time_trl(rows: list[dict], folder: str, micro_batch: int) -> float:
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    config = trl.DPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PAIRS_PER_STEP // micro_batch,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        max_length=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list(rows)
    trl.DPOTrainer(model=MODEL, args=config, train_dataset=data, callbacks=[Clock()]).train()
    return ends[-1] - ends[0]


def time_one(workload: str, steps: int, micro_batch: int) -> None:
    """Of TRL, or of baton if `micro_batch` is 0."""
    from floor import peak_device_gib

    rows = pairs(workload)[: steps * PAIRS_PER_STEP]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if micro_batch:
            seconds = time_trl(rows, folder, micro_batch)
        else:
            seconds = sum(line["time/step"] for line in train(rows, folder)[1:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    peaks = {"peak_rss_gib": peak, "peak_device_gib": peak_device_gib()}
    print(json.dumps({"seconds": seconds / (steps - 1), **peaks}))


def learn() -> None:
    rows = pairs("single")
    with tempfile.TemporaryDirectory() as folder:
        more = {"data.val": rows[-HELD_OUT:], "train.steps": 8, "optim.lr": 5e-6}
        first, *_, last = train(rows[: -HELD_OUT - 1], folder, **more)
    for name in ("val/accuracy", "val/loss"):
        print(f"{name} on {HELD_OUT} held-out pairs: {first[name]:.2f} -> {last[name]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=EARLIER_TURNS, default=[*EARLIER_TURNS])
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--micro-batch", nargs="+", type=int, default=[1, 2], help="TRL's to try")
    parser.add_argument("--learn", action="store_true", help="show held-out accuracy instead")
    parser.add_argument("--one", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.learn:
        return learn()
    if args.one is not None:
        return time_one(args.workload[0], args.steps, args.one)
    for workload in args.workload:
        print(f"\n{workload:<24} s/step  peak GiB")
        seconds = []
        for size in (0, *args.micro_batch):
            result = run(
                "dpo.py", f"--workload={workload}", f"--steps={args.steps}", f"--one={size}"
            )
            name = f"TRL, micro-batch {size}" if size else "baton"
            print(f"  {name:<22}{result['seconds']:7.2f}{result['peak_gib']:10.2f}", flush=True)
            seconds.append(result["seconds"])
        print(f"  baton has {min(seconds[1:]) / seconds[0]:.2f} times the speed of TRL's fastest.")


if __name__ == "__main__":
    main()
