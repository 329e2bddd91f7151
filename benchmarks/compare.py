"""Run baton and TRL on the same workloads, one after the other, and compare them."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from floor import floor_seconds, measure
from workloads import WORKLOADS

from baton.device.hardware import get_device

# TRL's fastest settings among SEARCH, on the machines of docs/performance.md.
FASTEST = "--micro-batch 8" if get_device().type == "cpu" else "--micro-batch 16"
SEARCH = [f"--micro-batch {size}" for size in (1, 2, 4, 8, 16)] + ["--continuous-batching"]


def run(script: str, workload: str, steps: int, options: str = "") -> dict:
    """Each run is a process of its own, so that its peak memory is its own."""
    command = [Path(__file__).with_name(script), workload, f"--steps={steps}", *options.split()]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise RuntimeError(
            f"{script} {options} exited with {done.returncode}:\n{done.stderr[-2000:]}"
        )
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"peak_gib": result["peak_device_gib"] or result["peak_rss_gib"]}


def show(name: str, result: dict, timed: int) -> None:
    seconds, generate = result["seconds"], result["generate_seconds"]
    memory = f"{result['peak_gib']:.2f}" if "peak_gib" in result else "-"
    print(
        f"  {name:<36}{result['response_tokens'] / seconds:9.1f}{seconds / timed:9.2f}"
        f"{generate / timed:10.2f}{(seconds - generate) / timed:9.2f}{memory:>10}",
        flush=True,
    )


def compare(workload: str, steps: int, search: bool, scale: int) -> None:
    timed = steps - 1
    print(f"\n{workload:<38} tokens/s   s/step  generate   update  peak GiB", flush=True)
    peers = []
    for options in SEARCH if search else [FASTEST]:
        try:
            peers.append(run("trl_peer.py", workload, steps, options))
        except RuntimeError as error:
            if not search:
                raise
            print(f"  {str(error).splitlines()[0]}")  # most likely out of memory
        else:
            show(f"{peers[-1]['peer']} {options}", peers[-1], timed)
    peer = max(peers, key=lambda result: result["tokens_per_second"])
    ours = run("baton_run.py", workload, steps)
    show("baton", ours, timed)
    machine = measure()
    generate, update = floor_seconds(machine, ours["steps"])
    least = {"seconds": generate + update, "generate_seconds": generate}
    name = f"floor at {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes / 1e9:.0f} GB/s"
    show(name, least | {"response_tokens": ours["response_tokens"]}, timed)
    print(
        f"  baton has {ours['tokens_per_second'] / peer['tokens_per_second']:.2f} times TRL's "
        f"speed and {ours['peak_gib'] / peer['peak_gib']:.0%} of its peak memory, and "
        f"takes {ours['seconds'] / least['seconds']:.2f} times the floor.",
        flush=True,
    )
    if scale > 1:
        large = run("baton_run.py", workload, 2, f"--scale {scale}")
        show(f"baton, {scale} times the prompts", large, 1)
        print(f"  That step takes {large['seconds'] * timed / ours['seconds']:.1f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, help="only this one")
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--search", action="store_true", help="find TRL's fastest settings here")
    parser.add_argument("--scale", type=int, default=1, help="also run N times the prompts a step")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more, because the first step is not timed")
    for workload in [args.workload] if args.workload else WORKLOADS:
        compare(workload, args.steps, args.search, args.scale)


if __name__ == "__main__":
    main()
