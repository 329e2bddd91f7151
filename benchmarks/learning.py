"""Train with baton and with TRL on one task, and draw held-out reward against steps and time.

Options that are not listed here go to learning_run.py, such as --steps and --micro-batch.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"baton": "#0072b2", "TRL": "#d55e00"}
Runs = dict[str, dict[str, np.ndarray]]  # by trainer and quantity: a row for each seed


def run(trainer: str, seed: int, options: list[str]) -> list[dict[str, float]]:
    script = Path(__file__).with_name("learning_run.py")
    command = [sys.executable, script, trainer.lower(), f"--seed={seed}", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{trainer} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    curve = json.loads(done.stdout.splitlines()[-1])
    rewards = " ".join(f"{point['reward']:.3f}" for point in curve)
    print(f"{trainer:<6}seed {seed}, {curve[-1]['seconds']:4.0f} s: {rewards}", flush=True)
    return curve


def seconds_until(runs: dict[str, np.ndarray], reward: float) -> float:
    """When the seeds' mean was first measured at `reward` or above."""
    return runs["seconds"].mean(0)[np.argmax(runs["reward"].mean(0) >= reward)]


def show(runs: Runs) -> None:
    ours, theirs = runs["baton"], runs["TRL"]
    print("\nstep  baton's mean  TRL's seeds     outside by  baton, s  TRL, s")
    for at, step in enumerate(ours["step"][0]):
        mean, seeds = ours["reward"][:, at].mean(), theirs["reward"][:, at]
        outside = mean - np.clip(mean, seeds.min(), seeds.max())
        print(
            f"{step:4}{mean:14.3f}  {seeds.min():.3f} to {seeds.max():.3f}{outside:+12.3f}"
            f"{ours['seconds'][:, at].mean():10.0f}{theirs['seconds'][:, at].mean():8.0f}"
        )
    first = theirs["reward"][:, 0].mean()
    best = min(each["reward"].mean(0).max() for each in runs.values())
    print("\nreward  baton, s  TRL, s  ratio")
    for reward in np.linspace(first, best, 5)[1:]:
        own, peer = seconds_until(ours, reward), seconds_until(theirs, reward)
        print(f"{reward:6.3f}{own:10.0f}{peer:8.0f}{own / peer:7.2f}")


def draw(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    labels = {"step": "Steps", "seconds": "Seconds since the command, without validation"}
    for panel, (key, label) in zip(panels, labels.items(), strict=True):
        for name, colour in COLOURS.items():
            along, rewards = runs[name][key].mean(0), runs[name]["reward"]
            legend = f"{name}: mean and range of {len(rewards)} seeds"
            panel.fill_between(along, rewards.min(0), rewards.max(0), color=colour, alpha=0.2, lw=0)
            panel.plot(along, rewards.mean(0), color=colour, marker=".", label=legend)
        panel.set(xlabel=label, xlim=0, ylim=(0, 1))
        panel.locator_params(axis="x", integer=True)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Held-out reward")
    panels[1].legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--picture", type=Path, default=Path("runs/learning.png"))
    args, options = parser.parse_known_args()
    curves: dict[str, list] = {name: [] for name in COLOURS}
    for seed in args.seeds:  # in turns, as a shared machine's speed drifts
        for name, found in curves.items():
            found.append(run(name, seed, options))
    runs = {
        name: {key: np.array([[p[key] for p in curve] for curve in found]) for key in found[0][0]}
        for name, found in curves.items()
    }
    show(runs)
    draw(runs, args.picture)
    print(f"\nThe picture is {args.picture}.")


if __name__ == "__main__":
    main()
