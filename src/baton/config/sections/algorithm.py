"""The keys of `algorithm`, `critic`, `dpo` and `optim`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
)

from baton.config.sections.values import (
    Beta,
    Count,
    CountOrZero,
    Float,
    Fraction,
    Function,
    Positive,
    PositiveOrZero,
    Section,
    Text,
)

ADVANTAGES = (
    "gae", "gdpo", "gpg", "grpo", "grpo_passk", "opo", "optimal_token_baseline",
    "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "rloo",
    "tir_optimal_token_baseline",
)  # fmt: skip
LOSSES = (
    "cispo", "clip_cov", "dppo_kl", "dppo_tv", "dro", "geo_mean", "gpg", "gspo", "kl_cov", "ppo",
    "sapo",
)  # fmt: skip
WITHOUT_GROUPS = ("gae", "reinforce_plus_plus", "remax")  # advantages that need no siblings


Aggregation = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]
KlEstimator = Literal["k1", "abs", "k2", "k3", "k1+", "abs+", "k2+", "k3+"]
PreferenceLoss = Literal["sigmoid", "ipo", "sigmoid_norm"]
Limit = Positive | tuple[Positive, Positive]
Rejection = Literal[
    "token_k1", "token_k2", "token_k3",
    "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3",
    "seq_max_k2", "seq_max_k3",
]  # fmt: skip


class AlgorithmConfig(Section):
    """What is optimised. See [Algorithms](algorithms.md)."""

    advantage: Function = "grpo"
    """A [built-in](algorithms.md#advantages) or [your own](algorithms.md#your-own)."""
    advantage_kwargs: dict[str, Any] = {}
    """Its options."""
    divide_by_std: bool = True
    """Divide a group's advantages by its rewards' deviation. `false` is Dr. GRPO's advantage."""
    gamma: Fraction = 1.0
    """The discount."""
    lam: Fraction = 1.0
    """GAE's λ."""

    loss: Function = "ppo"
    """A [built-in](algorithms.md#losses) or your own. Some bring other defaults for `aggregation`,
    `clip_low` and `clip_high`."""
    loss_kwargs: dict[str, Any] = {}
    """Its options."""
    aggregation: Aggregation = "token-mean"
    """How token losses are summed."""
    term_aggregation: Aggregation | None = None
    """The same for the entropy, KL and teacher's terms and the critic's loss. Default:
    `aggregation`."""
    clip_low: Annotated[Float, Field(gt=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this, so 1 is no lower clip."""
    clip_high: Positive = 0.2
    """The ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[Float, Field(gt=1)] | None = 3.0
    """Caps the ratio where the advantage is negative; `null` is off."""
    entropy_coef: PositiveOrZero = 0.0
    """The weight of the entropy bonus."""

    kl_coef: PositiveOrZero = 0.0
    """The weight of the [KL from a reference](algorithms.md#the-reference-and-the-teacher)."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where that KL enters."""
    kl_estimator: KlEstimator = "k3"
    """How it is estimated. The default is `k1` with `kl_in=reward`."""
    kl_target: Positive | None = None
    """The KL towards which the coefficient adapts. Default: off."""
    kl_horizon: Count = 10000
    """The responses over which it adapts."""
    reference: Text | None = None
    """The reference model. Default: `model.path`."""
    kl_loss_coef: PositiveOrZero = 0.0
    """With `kl_in=reward`, the fixed weight of a second KL in the loss."""
    kl_loss_estimator: KlEstimator = "k3"
    """How that one is estimated."""

    teacher: Text | Annotated[dict[Text, Text], Field(min_length=1)] | None = None
    """A model to [distil](algorithms.md#distillation) from, or one for each value of the column
    `teacher_key`."""
    teacher_key: Text = "data_source"
    """The column that chooses a row's teacher."""
    teacher_coef: Positive = 1.0
    """The weight of the divergence from the teacher."""
    teacher_in: Literal["advantage", "loss", "policy_gradient"] = "advantage"
    """Where it enters: in each token's advantage, in the loss, or as a clipped term of its own."""
    teacher_estimator: Literal[KlEstimator, "top_k"] = "k1"
    """How it is estimated. `top_k` is the forward KL over the teacher's likeliest tokens. The
    default is `k3` with `teacher_in=loss`."""
    teacher_top_k: Count = 32
    """How many tokens `top_k` takes."""
    teacher_min_logprob: Annotated[Float, Field(lt=0)] | None = None
    """For `top_k`, both models' log-probabilities are raised to this. Default: off."""
    teacher_clamp: Positive | None = None
    """Each token's divergence is held within plus and minus this. Default: off."""
    teacher_clip: tuple[Positive, Positive] = (0.2, 0.2)
    """`clip_low` and `clip_high` for `teacher_in=policy_gradient`."""
    teacher_temperature: Positive | None = None
    """The teacher's logits are divided by this. Default: `rollout.temperature`."""

    max_refills: CountOrZero = 0
    """[Dynamic sampling](algorithms.md#dapo): further batches of prompts that a step may try."""
    refill_metric: Text | None = None
    """The number of the reward's dict that must differ within a group. Default: the reward."""
    overlong_share: Fraction = 0.0
    """The last share of `rollout.max_response_tokens`, over which the overlong penalty grows."""
    overlong_penalty: Positive = 1.0
    """What that penalty grows to."""

    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    """Weights for [off-policy correction](samplers.md#off-policy-correction). `auto` is `token`
    with a lag or an inference engine, and else `none`."""
    importance_limit: Limit = 2.0
    """Caps a weight. A range such as `[0.5, 2]` zeroes it outside instead."""
    importance_normalize: bool = False
    """Divide the weights by their mean over the step."""
    rejection: dict[Rejection, Limit] = {}
    """Tests that a token must pass to have a loss, such as `{seq_mean_k3: 0.01}`."""
    bypass: Literal["ppo_clip", "reinforce"] | None = None
    """Take the sampler's log-probabilities for the old ones, with this loss. Default: off."""


class CriticConfig(Section):
    """For an advantage that uses values. See [The critic](algorithms.md#the-critic)."""

    path: Text | None = None
    """The model that it starts from. Default: `model.path`."""
    lr: Positive = 1e-5
    """Its peak learning rate."""
    warmup_steps: CountOrZero = 0
    """Steps in which it alone learns."""
    clip: Positive | None = 0.5
    """How far a value may move in a step; `null` is off."""
    optim: dict[str, Any] = {}
    """The keys of `optim` in which its optimizer differs, such as `{warmup_ratio: 0.05}`."""

    def optimizer(self, policys: "OptimConfig") -> "OptimConfig":
        """Its optimizer's settings, given the policy's."""
        warmups = dict.fromkeys(("warmup_steps", "warmup_ratio"), 0)
        unset = warmups if warmups.keys() & self.optim.keys() else {}
        values = policys.model_dump() | unset | self.optim | {"lr": self.lr}
        return OptimConfig.model_validate(values)


class DpoConfig(Section):
    """What [`baton dpo`](dpo.md) minimises."""

    loss: PreferenceLoss = "sigmoid"
    """[DPO, IPO, or DPO on each answer's mean log-ratio](dpo.md#losses)."""
    beta: Positive = 0.1
    """How closely the model is held to the reference. The default is 5 with `sigmoid_norm`."""


class OptimConfig(Section):
    """The optimizer and its learning rate."""

    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has no momentum."""
    lr: Positive = 1e-6
    """The peak rate. The default is ten times that with LoRA, and [higher](sft.md) for `baton
    sft`."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """The rate changes once a step, not once an update."""
    warmup_steps: CountOrZero = 0
    """Step n of these has n / warmup_steps of the rate."""
    warmup_ratio: Fraction = 0.0
    """The same as a share of the run's steps."""
    min_lr_ratio: Fraction = 0.0
    """The share of the rate that a falling schedule would reach one step after the last."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """What AdamW adds to its denominator."""
    weight_decay: PositiveOrZero = 0.0
    """Applies to all weights but a vision or audio tower's."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm; `null` is off."""


_BY_RESPONSE = {"algorithm.aggregation": "seq-mean-token-mean"}
# A sequence's mean ratio moves far less than a token's, and GMPO's bounds are on its logarithm.
_BROUGHT: dict[tuple[str, str], dict[str, Any]] = {
    ("algorithm.loss", "gspo"): {"algorithm.clip_low": 3e-4, "algorithm.clip_high": 4e-4}
    | _BY_RESPONSE,
    ("algorithm.loss", "geo_mean"): {"algorithm.clip_low": 0.4, "algorithm.clip_high": 0.4}
    | _BY_RESPONSE,
    ("algorithm.loss", "sapo"): _BY_RESPONSE,
    ("dpo.loss", "sigmoid_norm"): {"dpo.beta": 5.0},  # as in Tülu 3
    ("algorithm.kl_in", "reward"): {"algorithm.kl_estimator": "k1"},
    ("algorithm.teacher_in", "loss"): {"algorithm.teacher_estimator": "k3"},
}


def brought_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that differ from the schema's, given the choices in `values`, by dotted key."""
    brought = {"optim.lr": 1e-5} if values.get("model.lora_rank") else {}
    for (key, choice), defaults in _BROUGHT.items():
        brought |= defaults if values.get(key) == choice else {}
    return brought
