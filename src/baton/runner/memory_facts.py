"""The estimate of a run's memory, and what to change if it is too much, in lines for a person."""

import json
import math

from baton.runner.advice import MOST_TRAINERS, advise
from baton.runner.placement import Placement
from baton.runner.plan import Plan


def memory_facts(plan: Plan, placement: Placement) -> dict[str, str]:
    config, estimate, free = plan.config, placement.estimate, placement.hardware.free
    update, sampling, is_colocated = estimate.update, estimate.sampling, config.cluster.colocate
    tokens = f"{update.tokens:,} tokens{' with recomputation' if update.recomputes else ''}"
    phases = {
        "in an update": (
            update.total,
            {
                "for weights, gradients and optimizer": update.state,
                "gathered": update.gathered,
                f"for {tokens}": update.activations,
            },
        ),
        "in a hand-over": (estimate.hand_over, {}),
        "while sampling" if is_colocated else "on a sampler's device": (
            sampling.total,
            {
                "left by the trainer": sampling.resting if is_colocated else 0,
                "of weights": sampling.weights,
                "of KV cache": sampling.cache,
            },
        ),
    }
    each = " a rank" if config.cluster.runtime != "local" else ""
    lines = [f"about {_size(estimate.peak)} of {_size(free)} free{each}"]
    for name, (total, parts) in phases.items():
        if total > (0 if parts else sampling.resting):  # a hand-over may copy nothing
            listed = ", ".join(f"{_size(size)} {what}" for what, size in parts.items() if size)
            lines.append(f"{_size(total)} {name}{': ' * bool(listed)}{listed}")
    if estimate.peak > free:
        lines.append(f"This does not fit. {_fix(plan, placement)}")
    return {"memory": f"\n{'':<7}".join(lines)}


def _fix(plan: Plan, placement: Placement) -> str:
    if changes := advise(plan, placement):
        typed = (f"{key}={json.dumps(value).strip(chr(34))}" for key, value in changes.items())
        return f"To fit, set {' '.join(typed)}"
    config, is_host = plan.config, placement.hardware.device.type == "cpu"
    fixes = ["use a smaller model or shorter sequences"]
    if config.command != "eval" and not config.model.lora_rank:
        fixes.append("set model.lora_rank or optim.name=sgd")
    if is_host:
        fixes.append("plan for accelerators with --dry-run and cluster.device_gb")
    where = "here" if is_host else f"on up to {MOST_TRAINERS:,} such devices"
    return f"No layout leaves room {where}: {', or '.join(fixes)}."


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
