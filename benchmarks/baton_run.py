"""Time baton on a workload, with its default settings; print one JSON line.

python baton_run.py reasoning --steps 3
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from floor import peak_device_gib, tree_size
from workloads import WORKLOADS

import baton


def watch_workers(peak: list[int]) -> None:
    """Reward workers are processes of their own, and their memory counts too."""
    me = psutil.Process()
    while not threading.Event().wait(2):
        with contextlib.suppress(psutil.Error):
            peak[0] = max(peak[0], sum(c.memory_info().rss for c in me.children(recursive=True)))


def shape(rollouts: Path) -> dict:
    """What a step had to compute at the least, for the floor."""
    rows = [json.loads(line) for line in rollouts.read_text().splitlines()]
    return {
        "lengths": [len(row["response_ids"]) for row in rows],
        "prompts": [row["prompt_ids"] for row in rows],
        "prompt_tree": tree_size([row["prompt_ids"] for row in rows]),
        "tree": tree_size([row["prompt_ids"] + row["response_ids"][:-1] for row in rows]),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the prompts a step")
    parser.add_argument("--runtime", default="local")
    parser.add_argument("--engine", default="native")
    parser.add_argument("--model", help="in place of the workload's")
    parser.add_argument("--dtype", help="likewise")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="further settings")
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    per_step = work.prompts_per_step * args.scale
    workers = [0]
    threading.Thread(target=watch_workers, args=[workers], daemon=True).start()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        run = baton.train(
            {
                "model.path": args.model or work.model,
                "model.dtype": args.dtype or work.dtype,
                "data.train": work.rows(per_step * args.steps),
                "model.processor_kwargs": work.processor_kwargs,
                "data.shuffle": False,
                "reward.function": f"{Path(__file__).with_name('workloads.py')}:compute_score",
                "rollout.group_size": work.group_size,
                "rollout.max_response_tokens": work.max_response_tokens,
                "rollout.engine": args.engine,
                "train.prompts_per_step": per_step,
                "train.steps": args.steps,
                "cluster.runtime": args.runtime,
                "output_dir": out,
                **{key: json.loads(value) for key, value in (s.split("=", 1) for s in args.set)},
            }
        )
        first, *timed = run.metrics
        begun = Path(out, "rollouts/step_1.jsonl").stat().st_mtime - first["time/step"]
        shapes = [shape(Path(out, f"rollouts/step_{line['step']}.jsonl")) for line in timed]
    tokens, seconds, generating = (
        sum(line[key] for line in timed) for key in ("tokens/response", "time/step", "time/rollout")
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + workers[0]
    result = {
        "peer": "baton",
        "workload": args.workload,
        "response_tokens": tokens,
        "seconds": round(seconds, 2),
        "step_seconds": [round(line["time/step"], 2) for line in timed],
        "generate_seconds": round(generating, 2),
        "tokens_per_second": round(tokens / seconds, 2),
        "start_seconds": round(begun - psutil.Process().create_time(), 1),
        "peak_rss_gib": round(peak / 2**30, 2),
        "peak_device_gib": peak_device_gib(),
        "steps": shapes,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
