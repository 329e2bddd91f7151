"""Train on the demo's sums with baton or with TRL; print the curve as one JSON line.

python learning_run.py trl --seed 0
"""

import argparse
import contextlib
import json
import os
import random
import runpy
import sys
import tempfile
import time
from pathlib import Path

import psutil

DEMO = Path(__file__).parents[1] / "examples/sums/demo.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, PROMPTS, GROUP, TOKENS, RATE = 128, 4, 8, 24, 1e-5
Curve = list[dict[str, float]]  # step, seconds since the process began, held-out reward

_demo = runpy.run_path(str(DEMO))
_rows = _demo["sums"]()
MEASURING = {
    "data.val": _rows[:HELD_OUT],
    "model.dtype": "float32",
    "reward.function": f"{DEMO}:brief_and_right",
    "rollout.max_response_tokens": TOKENS,
}


def rows(seed: int) -> list[dict[str, str]]:
    """Under one seed both trainers get the same prompts in each step."""
    return random.Random(seed).sample(_rows[HELD_OUT:], len(_rows) - HELD_OUT)


def age() -> float:
    return time.time() - psutil.Process().create_time()


def with_baton(args: argparse.Namespace, folder: Path) -> Curve:
    import baton

    ages = {}
    run = baton.train(
        MEASURING
        | {
            "model.path": args.model,
            "data.train": rows(args.seed),
            "data.shuffle": False,
            "rollout.group_size": GROUP,
            "optim.lr": RATE,
            "train.prompts_per_step": PROMPTS,
            "train.steps": args.steps,
            "train.eval_every": args.every,
            "train.seed": args.seed,
            "train.hooks": lambda step: ages.update({step: age()}),
            "checkpoint.best": None,  # TRL saves nothing either
            "output_dir": folder / "run",
        }
    )
    first = run.metrics[1]
    ages[0] = ages[1] - first["time/step"] - first.get("time/validation", 0)
    curve, measuring = [], 0.0
    for line in run.metrics:
        if "val/reward/mean" in line:
            measuring += line["time/validation"]
            step, reward = line["step"], line["val/reward/mean"]
            curve.append({"step": step, "seconds": ages[step] - measuring, "reward": reward})
    return curve


def with_trl(args: argparse.Namespace, folder: Path) -> Curve:
    """Its weights are saved while the clock stands, and measured afterwards as baton's are."""
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    curve, saving = [], []

    def reward(completions: list, answer: list[str], **_: object) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [_demo["brief_and_right"](turns[-1]["content"], a)["score"] for turns, a in pairs]

    class Snapshots(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            step, now = trainer.state.global_step, age()
            if step % args.every == 0 or step == args.steps:
                curve.append({"step": step, "seconds": now - sum(saving)})
                trainer.save_model(str(folder / str(step)))
                os.sync()
                saving.append(age() - now)

        on_train_begin = on_step_end

    config = trl.GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // args.micro_batch,
        num_generations=GROUP,
        max_completion_length=TOKENS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        seed=args.seed,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    chats = [r | {"prompt": [{"role": "user", "content": r["prompt"]}]} for r in rows(args.seed)]
    trainer = trl.GRPOTrainer(
        model=args.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(chats),
        callbacks=[Snapshots()],
    )
    trainer.train()

    import baton

    for point in curve:
        run = baton.evaluate(
            MEASURING | {"model.path": folder / str(point["step"]), "output_dir": folder}
        )
        point["reward"] = run.metrics[0]["val/reward/mean"]
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["baton", "trl"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--every", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, default=16, help="TRL's")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    train = with_baton if args.trainer == "baton" else with_trl
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        curve = train(args, Path(folder))
    print(json.dumps(curve))


if __name__ == "__main__":
    main()
