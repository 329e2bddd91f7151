"""Signs, in a run's metrics, that it is not doing what its user wants.

Each check judges the newest of the lines that it is given, so the terminal, which asks after each
step, and a report, which asks afterwards, find the same. docs/tracking.md lists the limits.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from typing import Any

Line = Mapping[str, Any]  # of metrics.jsonl
Lines = Sequence[Line]

PATIENCE = 5  # steps for which a fault must last
MOSTLY_IDLE = 0.6
ENTROPY_STEPS, ENTROPY_SHARE, ENTROPY_NATS = 3, 0.1, 0.1


@dataclass(frozen=True, slots=True)
class Finding:
    """A warning about a run, with its cause and its fix."""

    name: str
    step: int  # at which it first held
    text: str


def findings(metrics: Lines, config: Mapping[str, Any]) -> list[Finding]:
    """Each fault once, in order, from the lines of metrics.jsonl and the mapping in config.yaml."""
    found: dict[str, Finding] = {}
    lines: list[Line] = []
    for line in metrics:
        lines.append(line)
        found |= {finding.name: finding for finding in newest(lines, config, known=found)}
    return list(found.values())


def newest(lines: Lines, config: Mapping[str, Any], known: Container[str]) -> list[Finding]:
    """The faults that hold at the last line, but for the `known` ones."""
    texts = {name: check(lines, config) for name, check in _CHECKS.items() if name not in known}
    return [Finding(name, int(lines[-1]["step"]), text) for name, text in texts.items() if text]


def _no_spread(lines: Lines, config: Mapping[str, Any]) -> str | None:
    recent = _recent(lines, min(_setting(config, "train.steps") or PATIENCE, PATIENCE))
    if not recent or not all(map(_is_flat, recent)):
        return None
    return (
        f"{_during(recent)} no group's rewards differed, so nothing was learnt from them. The mean "
        f"reward is {_mean(recent, 'reward/mean'):.3g}, and {_mean(recent, 'response/cut_off'):.0%}"
        " of responses are cut off at rollout.max_response_tokens. Read some in rollouts/, and "
        "check that reward.function can tell them apart. If the prompts are too hard or too easy, "
        "change data.train, or raise rollout.group_size or rollout.temperature."
    )


def _is_flat(line: Line) -> bool:
    """A critic or a KL term gives advantages even where all rewards are the same."""
    if "teacher/loss" in line:  # it needs no advantage
        return False
    has_roles = any(key.startswith("reward/role/") for key in line)  # their sum may be constant
    is_constant = line.get("reward/std") == 0 and "teacher/kl" not in line and not has_roles
    return is_constant or line.get("advantage/zero") == 1


def _cut_off(lines: Lines, config: Mapping[str, Any]) -> str | None:
    recent = _recent(lines)
    shares = [sum(_values([line], "response/cut_off", "turns/cut_off")) for line in recent]
    if not shares or min(shares) <= 0.5:
        return None
    if shares[0] - shares[-1] > 0.2:  # the model is learning to fit
        return None
    by_tokens, by_turns = _mean(recent, "response/cut_off"), _mean(recent, "turns/cut_off")
    if by_turns > by_tokens:
        turns = max(_values(recent, "turns/max"), default=0)
        return (
            f"{_during(recent)} {by_turns:.0%} of episodes were cut off after {turns:.0f} turns, "
            "so the reward sees unfinished work. Raise rollout.max_turns."
        )
    tokens = max(_values(recent, "response/length/max"), default=0)
    fix = "ask for shorter answers with data.system_prompt"
    if _setting(config, "rollout.agent"):
        fix = "the max_tokens of the agent's last turn"
    return (
        f"{_during(recent)} {by_tokens:.0%} of responses were cut off, at up to {tokens:,.0f} "
        f"tokens, so the reward sees unfinished answers. Raise rollout.max_response_tokens, or "
        f"{fix}."
    )


def _entropy_collapse(lines: Lines, _: Mapping[str, Any]) -> str | None:
    key = "policy/entropy"  # a step without any advantage has none
    if not _values(lines[-1:], key) or "loss" in lines[-1]:  # baton sft has nothing to explore
        return None
    first, last = (
        list(islice((value for line in order for value in _values([line], key)), ENTROPY_STEPS))
        for order in (iter(lines), reversed(lines))
    )
    start, now = fmean(first), fmean(last)
    if now >= min(ENTROPY_SHARE * start, ENTROPY_NATS):
        return None
    return (
        f"Entropy has collapsed from {start:.3g} to {now:.2g} nats a token by step "
        f"{lines[-1]['step']}, so the model hardly tries anything new. Unless the task is solved, "
        "lower optim.lr, or raise algorithm.clip_high, algorithm.entropy_coef or algorithm.kl_coef."
    )


def _validation_falls(lines: Lines, _: Mapping[str, Any]) -> str | None:
    key, last = "val/reward/mean", lines[-1]
    if len(_values([last], key, f"{key}/high")) < 2:
        return None
    rewards = {place: v for place, line in enumerate(lines) if (v := line.get(key)) is not None}
    place = max(rewards, key=rewards.__getitem__)
    best = lines[place]
    if not any(last[f"{key}/high"] < low for low in _values([best], f"{key}/low")):
        return None
    # Dynamic sampling leaves the groups that are all right out of reward/mean.
    own = "refill/reward_mean" if "refill/reward_mean" in last else "reward/mean"
    since = _values(lines[max(place - PATIENCE // 2, 0) :], own)
    if (size := min(len(since) // 2, PATIENCE)) == 0:
        return None
    before, now = fmean(since[:size]), fmean(since[-size:])
    responses = size * max(_mean([last], "response/count"), 1)
    if now - before <= _mean(lines[-size:], "reward/std") * math.sqrt(2 / responses):
        return None
    return (
        f"From step {best['step']} to {last['step']} the training reward rose "
        f"{_change(before, now)}, while validation fell {_change(best[key], last[key])}. "
        "The model may be gaming the reward or learning its prompts by heart. Read the best "
        "responses in rollouts/ and mend reward.function, add rows to data.train, or raise "
        "algorithm.kl_coef."
    )


def _change(old: float, new: float) -> str:
    """With as many digits as tell them apart."""
    digits = next((n for n in range(3, 13) if f"{old:.{n}g}" != f"{new:.{n}g}"), 3)
    return f"from {old:.{digits}g} to {new:.{digits}g}"


def _trainers_idle(lines: Lines, config: Mapping[str, Any]) -> str | None:
    recent = _recent(lines)
    idle, both = _idle(recent, "time/trainers_idle"), _both_idle(recent)
    if both > MOSTLY_IDLE:
        return (
            f"{_during(recent)} trainers and samplers were both idle for {both:.0%} of the time, "
            f"waiting for rewards or tools. Raise {_scoring_key(config)}, or rollout.max_lag to "
            f"train meanwhile.{_rollout_workers(config)}"
        )
    if idle <= MOSTLY_IDLE or _setting(config, "cluster.colocate") is not False:
        return None  # colocated, they take turns on the same devices
    return (
        f"{_during(recent)} the trainers were idle for {idle:.0%} of the time, waiting for "
        f"rollouts. {_rebalance(config, 'cluster.trainers', 'cluster.samplers')}"
    )


def _samplers_idle(lines: Lines, config: Mapping[str, Any]) -> str | None:
    steps, lag = _setting(config, "train.steps"), _setting(config, "rollout.max_lag") or 0
    is_draining = steps and lines[-1]["step"] > steps - lag  # nothing is left to sample ahead
    if is_draining or _setting(config, "cluster.colocate") is not False:
        return None
    recent = _recent(lines)
    idle = _idle(recent, "time/samplers_idle")
    if idle <= MOSTLY_IDLE or _both_idle(recent) > MOSTLY_IDLE:
        return None
    return (
        f"{_during(recent)} the samplers were idle for {idle:.0%} of the time, waiting for the "
        f"trainers. {_rebalance(config, 'cluster.samplers', 'cluster.trainers')}"
    )


def _idle(recent: Lines, key: str) -> float:
    """The median, since a first step or a restart takes long."""
    return median(_values(recent, key) or [0])


def _both_idle(recent: Lines) -> float:
    """The least share of a step for which the two idle times overlap."""
    keys = "time/trainers_idle", "time/samplers_idle"
    return median([sum(_values([line], *keys)) - 1 for line in recent] or [0])


def _scoring_key(config: Mapping[str, Any]) -> str:
    if _setting(config, "judge.url"):
        return "judge.concurrency"
    if _setting(config, "tools.use") or _setting(config, "rollout.agent"):
        return "train.prompts_per_step"
    return "reward.workers" if _setting(config, "reward.function") else "reward_model.workers"


def _rollout_workers(config: Mapping[str, Any]) -> str:
    if _setting(config, "cluster.runtime") != "ray" or _setting(config, "judge.url"):
        return ""
    return " If they are short of cores, cluster.rollout_workers spreads them over the nodes."


def _rebalance(config: Mapping[str, Any], idle: str, busy: str) -> str:
    if _setting(config, "rollout.max_lag"):
        return f"Raise {busy}, or lower {idle}."
    return "Set rollout.max_lag=1 to let both work at once, or cluster.colocate=true."


def _recent(lines: Lines, count: int = PATIENCE) -> Lines:
    """The last steps, or none until there are so many."""
    steps = [line for line in lines[-count:] if line["step"]]
    return steps if len(steps) == count else []


def _during(recent: Lines) -> str:
    first, last = recent[0]["step"], recent[-1]["step"]
    return f"In step {last}" if first == last else f"In steps {first} to {last}"


def _values(lines: Iterable[Line], *keys: str) -> list[float]:
    """A number that is not finite is null in the file, and NaN in a running process."""
    found = (line.get(key) for line in lines for key in keys)
    return [value for value in found if value is not None and math.isfinite(value)]


def _mean(lines: Lines, key: str) -> float:
    return fmean(_values(lines, key) or [0])


def _setting(config: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.partition(".")
    return (config.get(section) or {}).get(name)


_CHECKS: dict[str, Callable[[Lines, Mapping[str, Any]], str | None]] = {
    "no_spread": _no_spread,
    "cut_off": _cut_off,
    "entropy_collapse": _entropy_collapse,
    "validation_falls": _validation_falls,
    "trainers_idle": _trainers_idle,
    "samplers_idle": _samplers_idle,
}
