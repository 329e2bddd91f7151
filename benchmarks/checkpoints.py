"""How long a save stalls training, beside blocking saves to the same disk, and a restart's cost."""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, WORKLOADS

from baton.checkpoint import CheckpointManager
from baton.device.hardware import get_device


def stalls(folder: Path, rounds: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(get_device())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    tokens = torch.randint(1000, (2, 128), device=model.device)
    parts = model, optimizer, None, AutoTokenizer.from_pretrained(MODEL)
    blocking, background = (CheckpointManager(*parts, {"async_save": on}) for on in (False, True))

    def train() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).flatten()[0].item()  # an accelerator has caught up

    def plain(path: Path) -> None:
        path.mkdir()
        with (path / "state.pt").open("wb") as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())

    ways = {
        "no save": lambda _: None,
        "torch.save and fsync": plain,
        "baton, blocking": blocking.save_checkpoint,
        "baton, in the background": background.save_checkpoint,
    }
    times = {name: [] for name in ways}
    train()
    for _ in range(rounds):
        for name, save in ways.items():
            start = time.perf_counter()
            save(folder / "saved")
            stalled = time.perf_counter() - start
            train()
            background.wait()
            times[name].append((stalled, time.perf_counter() - start))
            shutil.rmtree(folder / "saved", ignore_errors=True)
            os.sync()
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in times.items()
    }
    fastest = min(medians[name][0] for name in ("torch.save and fsync", "baton, blocking"))
    print(f"  {'':<26}{'stall, s':>9}{'of the faster blocking':>24}{'with the next step, s':>23}")
    for name, (stalled, whole) in medians.items():
        print(f"  {name:<26}{stalled:9.2f}{stalled / fastest:24.0%}{whole:23.2f}", flush=True)


def restart(folder: Path, _: int) -> None:
    work = WORKLOADS["long-prompt"]
    config = {
        "model": {"path": MODEL, "dtype": "float32"},
        "data.train": [{"prompt": prompt} for prompt in work.conversations(8)],
        "reward.function": f"{Path(__file__).with_name('workloads.py')}:compute_score",
        "rollout": {"group_size": work.group_size, "max_response_tokens": work.max_response_tokens},
        "train": {"prompts_per_step": work.prompts_per_step, "steps": 4},
        "output_dir": str(folder / "run"),
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "baton", "train", folder / "run.yaml"]
    print(
        f"  {'':<10}{'to its first step, s':>22}{'to the end of it, s':>21}{'SIGTERM to exit':>17}"
    )
    for name, step in (("fresh", 1), ("resumed", 2)):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            next(line for line in process.stdout if line.startswith(b"step %d/" % step))
            stepped = time.perf_counter()
            process.send_signal(signal.SIGTERM)
            process.communicate()
        stopping, total = time.perf_counter() - stepped, stepped - start
        line = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[step - 1])
        print(f"  {name:<10}{total - line['time/step']:22.1f}{total:21.1f}{stopping:17.1f}")


def main() -> None:
    parts = {"stalls": stalls, "restart": restart}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="only this one")
    parser.add_argument("--rounds", type=int, default=5, help="how often each save is timed")
    parser.add_argument("--folder", help="on the disk to measure; else the temporary folder")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in [args.part] if args.part else parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            parts[name](Path(folder), args.rounds)


if __name__ == "__main__":
    main()
