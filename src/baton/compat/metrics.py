"""A step's metrics under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from baton.loops.loop import Loop
from baton.records import Metrics, Score
from baton.summaries import RolloutSummary
from baton.tracking import StepReport

_RENAMED = {
    "actor/pg_loss": "policy/loss",
    "actor/entropy": "policy/entropy",
    "actor/pg_clipfrac": "policy/clip_fraction",
    "actor/ppo_kl": "policy/approx_kl",
    "actor/grad_norm": "optim/grad_norm",
    "actor/lr": "optim/lr",
    "critic/vf_loss": "critic/loss",
    "critic/vf_clipfrac": "critic/clip_fraction",
    "critic/vf_explained_var": "critic/explained_variance",
    "critic/values/mean": "critic/value",
    "critic/vpred_mean": "critic/value",
    "critic/returns/mean": "critic/return",
    "response_length/clip_ratio": "response/cut_off",
    "rollout_corr/kl": "off_policy/kl",
    "rollout_corr/rollout_is_mean": "off_policy/weight",
    "rollout_corr/rollout_is_eff_sample_size": "off_policy/ess",
    "rollout_corr/rollout_rs_masked_fraction": "off_policy/rejected",
    "timing_s/step": "time/step",
    "timing_s/gen": "time/rollout",
    "timing_s/update_actor": "time/update",
    "timing_s/update_weights": "time/sync",
    "timing_s/testing": "time/validation",
    "perf/time_per_step": "time/step",
}
_OF_KL = {
    "loss": {"actor/kl_loss": "kl/mean", "actor/kl_coef": "kl/coef"},
    "reward": {"actor/reward_kl_penalty": "kl/mean", "actor/reward_kl_penalty_coeff": "kl/coef"},
}
_OF_SFT = {"train/loss": "loss", "train/lr": "optim/lr", "train/grad_norm": "optim/grad_norm"}
_DRAWS = 1000


class VerlMetrics:
    """Adds them to each report. It keeps a long validation's scores until that has ended."""

    def __init__(self, loop: Loop[Any]) -> None:
        self._plan, self._rows = loop.plan, len(loop.train)
        of_rl = _RENAMED | _OF_KL[loop.plan.config.algorithm.kl_in]
        self._names = of_rl if loop.plan.generation else _OF_SFT
        self._groups: dict[str, tuple[str, list[Score]]] = {}  # a restart replaces each

    def __call__(self, report: StepReport) -> StepReport:
        for name, run in groupby(report.validation, lambda rollout: rollout.group):
            group = list(run)
            self._groups[name] = group[0].prompt.source or "unknown", [r.score for r in group]
        if not (own := report.metrics):
            return report
        added = {verls: own[name] for verls, name in self._names.items() if name in own}
        if report.rollouts:
            added |= self._of_step(report.step, report.rollouts, own)
        if report.validation:
            added |= self._of_validation()
            self._groups.clear()
        return replace(report, metrics=own | added)

    def _of_step(self, step: int, rollouts: Sequence[RolloutSummary], own: Metrics) -> Metrics:
        plan, config = self._plan, self._plan.config
        prompts = [rollout.prompt_length for rollout in rollouts]
        responses = [rollout.length for rollout in rollouts]
        tokens = sum(prompts) + sum(responses)
        scores = [rollout.score.value for rollout in rollouts if rollout.score.value is not None]
        # The prompt counts as one, and so does all that answers one of the model's.
        turns = [1 + rollout.turns + (rollout.answers or 0) for rollout in rollouts]
        spreads = {
            "critic/score": scores,
            "response_length": responses,
            "prompt_length": prompts,
            "training/num_turns": turns,
            "num_turns": turns,
        }
        if "kl/mean" not in own or config.algorithm.kl_in == "loss":
            spreads["critic/rewards"] = scores
        metrics = {
            f"{name}/{kind}": float(reduce(np.asarray(values)))
            for name, values in spreads.items()
            for kind, reduce in (("mean", np.mean), ("max", np.max), ("min", np.min))
        }
        for kind, value in _of_tokens(rollouts).items():
            metrics[f"critic/advantages/{kind}"] = value
            if config.algorithm.advantage not in ("gae", "reinforce_plus_plus", "remax"):
                metrics[f"critic/returns/{kind}"] = value
        if own.get("tokens/trained") == 0:  # all advantages are 0, so no token met the learner
            entropy = -sum(rollout.logprob_sum for rollout in rollouts) / own["tokens/response"]
            metrics |= {"actor/entropy": entropy, "actor/pg_clipfrac": 0.0}
        limit = config.data.max_prompt_tokens
        return metrics | {
            "prompt_length/clip_ratio": fmean(length == limit for length in prompts),
            "response/aborted_ratio": fmean(length == 0 for length in responses),
            "training/global_step": step,
            "training/epoch": (step - 1) // (self._rows // plan.prompts_per_step),
            "perf/total_num_tokens": tokens,
            "perf/throughput": tokens / own["time/step"] / config.cluster.trainers,
        }

    def _of_validation(self) -> Metrics:
        """Each figure is worked out for each prompt, and then averaged."""
        samples, found = self._plan.config.eval.samples, defaultdict(list)
        for source, scores in self._groups.values():
            scored = [score for score in scores if score.value is not None]
            rows = [_variables(score) for score in scored]
            for name in dict.fromkeys(name for row in rows for name in row):
                values = np.array([row[name] for row in rows if name in row], dtype=float)
                answers = [score.pred for score in scored if score.pred is not None]
                for figure, value in _figures(values, answers, samples).items():
                    found[source, name, figure].append(value)
        metrics, cores = {}, [f"{k}@{samples}" for k in ("mean", "best", "maj")]
        for (source, name, figure), each in found.items():
            core = "acc" if (source, "acc", cores[0]) in found else "reward"
            section = "core" if name == core and figure.partition("/")[0] in cores else "aux"
            metrics[f"val-{section}/{source}/{name}/{figure}"] = fmean(each)
        return metrics


def _of_tokens(rollouts: Sequence[RolloutSummary]) -> Metrics:
    """The mean, the highest and the lowest of the sampled tokens' advantages."""
    counted = [rollout for rollout in rollouts if rollout.advantage is not None]
    rows = [np.asarray(rollout.advantage) for rollout in counted]
    means = [row.mean(dtype=float) for row in rows]
    return {
        "mean": fmean(means, [rollout.sampled for rollout in counted]),
        "max": float(max(row.max() for row in rows)),
        "min": float(min(row.min() for row in rows)),
    }


def _variables(score: Score) -> Metrics:
    assert score.value is not None
    extras = dict(score.extras)
    return {"reward": score.value, "score": extras.pop("raw_score", score.value), **extras}


def _figures(values: np.ndarray, answers: Sequence[str], samples: int) -> Metrics:
    """verl's are bootstrapped with replacement, so they differ from baton's exact pass@k."""
    figures = {f"mean@{samples}": values.mean()}
    if samples == 1:
        return figures
    figures[f"std@{samples}"] = values.std()
    generator = np.random.default_rng(0)
    for k in sorted({samples, *(2**power for power in range(1, samples.bit_length()))}):
        draws = generator.integers(len(values), size=(_DRAWS, k))
        picks = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if len(answers) == len(values):
            # Each draw's answers get codes of their own, so that one count serves all draws.
            codes = np.unique(answers, return_inverse=True)[1][draws]
            codes += len(values) * np.arange(_DRAWS)[:, None]
            winners = np.bincount(codes.ravel())[codes].argmax(1)
            picks["maj"] = values[draws[np.arange(_DRAWS), winners]]
        for name, picked in picks.items():
            figures |= {f"{name}@{k}/mean": picked.mean(), f"{name}@{k}/std": picked.std()}
    return figures
