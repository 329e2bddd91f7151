"""Every config key, with its type, range and default."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from baton.errors import ConfigError


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_refuse_bool)]
Float = Annotated[float, BeforeValidator(_refuse_bool)]
Count = Annotated[Int, Field(ge=1)]
Positive = Annotated[Float, Field(gt=0)]
Fraction = Annotated[Float, Field(ge=0, le=1)]
Beta = Annotated[Float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]

DataSource = Text | list[Text] | list[dict[str, Any]]
RewardFunction = Text | Callable[..., Any]
Aggregation = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]
Limit = Positive | tuple[Positive, Positive]
Rejection = Literal[
    "token_k1", "token_k2", "token_k3",
    "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3",
    "seq_max_k2", "seq_max_k3",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class ModelConfig(Section):
    path: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    trust_remote_code: bool = False


class DataConfig(Section):
    train: DataSource
    val: DataSource | None = None
    prompt_key: Text | None = None
    answer_key: Text | None = None
    system_prompt: str | None = None
    max_prompt_tokens: Count | None = None
    shuffle: bool = True
    raw_text: bool = False
    chat_template: Text | None = None
    template_kwargs: dict[str, Any] = {}


class RewardConfig(Section):
    function: RewardFunction | Annotated[list[RewardFunction], Field(min_length=1)]
    weights: list[Float] | None = None
    kwargs: dict[str, Any] = {}
    timeout_s: Positive = 30.0
    workers: Annotated[Int, Field(ge=0)] | None = None
    max_failure_rate: Fraction = 0.5

    @property
    def functions(self) -> list[RewardFunction]:
        return self.function if isinstance(self.function, list) else [self.function]

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ConfigError(
                f"reward.weights has {len(self.weights)} numbers, but reward.function names "
                f"{len(self.functions)}. Give one weight for each function."
            )
        if self.weights is not None and not any(self.weights):
            raise ConfigError("reward.weights are all 0, so nothing would be learnt. Raise one.")
        return self


class RolloutConfig(Section):
    group_size: Count = 8
    max_response_tokens: Count | None = None
    temperature: Annotated[Float, Field(ge=0)] = 1.0
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    cache_mb: Positive | None = None
    engine: Text = "native"
    engine_kwargs: dict[str, Any] = {}
    tensor_parallel: Count = 1
    max_lag: Annotated[Int, Field(ge=0)] = 0


class AlgorithmConfig(Section):
    advantage: Literal["grpo"] = "grpo"
    loss: Literal["ppo"] = "ppo"
    aggregation: Aggregation = "token-mean"
    clip_low: Annotated[Float, Field(gt=0, le=1)] = 0.2
    clip_high: Positive = 0.2
    dual_clip: Annotated[Float, Field(gt=1)] | None = 3.0
    kl_coef: Annotated[Float, Field(ge=0)] = 0.0
    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    importance_limit: Limit = 2.0
    importance_normalize: bool = False
    rejection: dict[Rejection, Limit] = {}
    bypass: Literal["ppo_clip", "reinforce"] | None = None


class OptimConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: Positive = 1e-6
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_steps: Annotated[Int, Field(ge=0)] = 0
    min_lr_ratio: Fraction = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Annotated[Float, Field(ge=0)] = 0.0
    max_grad_norm: Positive | None = 1.0


class TrainConfig(Section):
    steps: Count | None = None
    prompts_per_step: Count | None = None
    updates_per_step: Count = 1
    micro_batch_tokens: Count | None = None
    recompute: bool | None = None
    offload: bool = False
    seed: Annotated[Int, Field(ge=0, lt=2**63)] = 0
    eval_every: Count | None = None
    max_logprob_gap: Positive | None = None


class CheckpointConfig(Section):
    every: Count | None = None
    minutes: Positive | None = 15.0
    keep: Count | None = None
    resume: Text = "auto"
    dir: Text | None = None


class ClusterConfig(Section):
    runtime: Literal["local", "ray"] = "local"
    address: Text | None = None
    timeout_s: Positive = 1800.0
    max_restarts: Annotated[Int, Field(ge=0)] = 3
    trainers: Count = 1
    shard_size: Count | None = None
    samplers: Count = 1
    colocate: bool = True


class SyncConfig(Section):
    backend: Text = "auto"
    bucket_mb: Positive | None = None
    engine_kwargs: dict[str, dict[str, Any]] = {}


class Config(Section):
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    sync: SyncConfig = SyncConfig()
    output_dir: Text | None = None

    @property
    def importance(self) -> Literal["none", "token", "sequence"]:
        """`algorithm.importance`, with `auto` decided."""
        algorithm = self.algorithm
        if algorithm.importance != "auto":
            return algorithm.importance
        if algorithm.bypass:
            return "sequence" if algorithm.bypass == "reinforce" else "none"
        return "token" if self.rollout.max_lag else "none"
