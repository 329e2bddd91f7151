"""Run baton and TRL on the same workloads, one after the other, and compare them."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from floor import floor_seconds, measure
from hybrid import save_qwen3_5
from workloads import WORKLOADS

SEARCH = [[f"--micro-batch={size}"] for size in (1, 2, 4, 8, 16)] + [["--continuous-batching"]]
HYBRID, HYBRID_WORKLOADS = "qwen3_5", ["reasoning", "long-prompt"]


def run(script: str, *options: str, python: str = sys.executable) -> dict:
    """Each run is a process of its own, so that its peak memory is its own."""
    command = [python, Path(__file__).with_name(script), *options]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(
            f"{script} {' '.join(options)} exited with {done.returncode}:\n{done.stderr[-2000:]}"
        )
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"peak_gib": result["peak_device_gib"] or result["peak_rss_gib"]}


def show(name: str, result: dict, timed: int) -> None:
    seconds, generate = result["seconds"], result["generate_seconds"]
    rest = f"{result['peak_gib']:10.2f}{result['start_seconds']:9.1f}" if "peer" in result else ""
    print(
        f"  {name:<36}{result['response_tokens'] / seconds:9.1f}{seconds / timed:9.2f}"
        f"{generate / timed:10.2f}{(seconds - generate) / timed:9.2f}{rest}",
        flush=True,
    )


def show_floor(ours: dict, model: str, dtype: str, timed: int) -> None:
    machine = measure(getattr(torch, dtype))
    generate, update = floor_seconds(machine, model, getattr(torch, dtype), ours["steps"])
    least = {"seconds": generate + update, "generate_seconds": generate}
    name = f"floor at {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes / 1e9:.0f} GB/s"
    show(name, least | {"response_tokens": ours["response_tokens"]}, timed)
    bare = sum(floor_seconds(machine, model, getattr(torch, dtype), ours["steps"], False))
    lengths = sorted(length for step in ours["steps"] for length in step["lengths"])
    print(
        f"  baton takes {ours['seconds'] / least['seconds']:.2f} times the floor, and "
        f"{ours['seconds'] / bare:.2f} times that of the weights alone.\n  Its responses have "
        f"{lengths[0]} to {lengths[-1]} tokens, with a median of {lengths[len(lengths) // 2]}.",
        flush=True,
    )


def compare(workload: str, model: str | None, args: argparse.Namespace) -> None:
    work = WORKLOADS[workload]
    timed = (args.steps or work.steps) - 1
    model, dtype = model or work.model, args.dtype or work.dtype
    common = [workload, f"--steps={timed + 1}", f"--model={model}", f"--dtype={dtype}"]
    print(f"\n{workload:<38} tokens/s   s/step  generate   update  peak GiB  start s", flush=True)
    ours = run("baton_run.py", *common)
    show("baton", ours, timed)
    if args.vllm:
        show(
            "baton on vLLM", run("baton_run.py", *common, "--engine=vllm", python=args.vllm), timed
        )
    if not work.image_side:  # the floor knows no tower
        show_floor(ours, model, dtype, timed)
    if args.scale > 1:
        large = run("baton_run.py", *common, "--steps=2", f"--scale={args.scale}")
        show(f"baton, {args.scale} times the prompts", large, 1)
    if args.alone:
        return
    peers = []
    for options in SEARCH if args.search else [[f"--micro-batch={work.trl_micro_batch}"]]:
        try:
            peers.append(run("trl_peer.py", *common, *options))
        except RuntimeError as error:
            if not args.search:
                raise
            print(f"  {str(error).splitlines()[0]}")  # most likely out of memory
        else:
            show(f"{peers[-1]['peer']} {options[0]}", peers[-1], timed)
    peer = max(peers, key=lambda result: result["tokens_per_second"])
    print(
        f"  baton has {ours['tokens_per_second'] / peer['tokens_per_second']:.2f} times TRL's "
        f"speed and {ours['peak_gib'] / peer['peak_gib']:.0%} of its peak memory.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    on_cpu = [name for name in WORKLOADS if not name.startswith("gpu") and "images" not in name]
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, help="the first is not timed")
    parser.add_argument("--search", action="store_true", help="find TRL's fastest settings here")
    parser.add_argument("--alone", action="store_true", help="beside the floor, without TRL")
    parser.add_argument("--scale", type=int, default=1, help="also run N times the prompts a step")
    parser.add_argument("--vllm", metavar="PYTHON", help="also sample with this Python's vLLM")
    parser.add_argument("--model", help=f"in place of the workloads' own. {HYBRID} is a random one")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="likewise")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be 2 or more, because the first step is not timed")
    if args.model != HYBRID:
        for workload in args.workload or on_cpu:
            compare(workload, args.model, args)
    if args.model == HYBRID or not (args.model or args.workload):
        print("\nA random Qwen3.5:")
        with tempfile.TemporaryDirectory() as folder:
            save_qwen3_5(folder)
            for workload in args.workload or HYBRID_WORKLOADS:
                compare(workload, folder, args)


if __name__ == "__main__":
    main()
