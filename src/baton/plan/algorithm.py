"""The advantage and the loss that a config names, with their settings bound to them."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from baton import algorithms
from baton.algorithms.advantages import ADVANTAGES, gdpo, is_whitened
from baton.algorithms.calls import names
from baton.algorithms.distillation import Distillation
from baton.algorithms.groups_of_one import STAND_INS
from baton.algorithms.losses import LOSSES, PICKERS, Correction
from baton.config import AlgorithmConfig, Config
from baton.config.checks import check_algorithm
from baton.config.idle import is_changed
from baton.config.sections.algorithm import CriticConfig, brought_defaults
from baton.errors import ConfigError, SessionError, suggestion
from baton.learner import Objective
from baton.learner.objective import LOSS_ARGUMENTS
from baton.support.callables import load_callable
from baton.support.plugins import OWN_STEP, Parameters

logger = logging.getLogger(__name__)

Function = Callable[..., Any]
CROSS_ENTROPY = "cross_entropy"  # the policy gradient, where each advantage is 1
ADVANTAGE_ARGUMENTS = (
    "rewards", "token_rewards", "lengths", "mask", "groups", "extras", "logprobs",
    "values", "energies", "greedy_rewards", "step",
)  # fmt: skip
_SETTINGS = {
    "advantage": ("gamma", "lam", "divide_by_std"),
    "loss": ("clip_low", "clip_high", "dual_clip"),
}


@dataclass(frozen=True, slots=True)
class Algorithm:
    """What the learner minimises, and the advantage function, unless the loop has its own."""

    objective: Objective
    advantage: Function | None = None
    has_reference: bool = False  # also without a KL

    @property
    def advantage_arguments(self) -> list[str]:
        return names(self.advantage) if self.advantage else []

    @property
    def sees_whole_step(self) -> bool:
        function = self.advantage
        return function is not None and ("groups" in names(function) or is_whitened(function))

    @property
    def has_critic(self) -> bool:
        return "values" in self.advantage_arguments

    @property
    def samples_greedily(self) -> bool:
        return "greedy_rewards" in self.advantage_arguments


def make_algorithm(config: Config, reward_weights: Mapping[str, float]) -> Algorithm:
    """The algorithm of an RL run. `reward_weights` are those of the reward's parts."""
    made = Algorithm(advantage=_advantage(config, reward_weights), objective=make_objective(config))
    algorithm = config.algorithm
    for key in () if made.has_critic else CriticConfig.model_fields:
        if is_changed(config, f"critic.{key}"):
            logger.warning("critic.%s has no effect, because algorithm.advantage is not gae.", key)
    responses = (config.train.prompts_per_step or 0) * config.rollout.group_size
    if algorithm.kl_target and responses >= 5 * algorithm.kl_horizon:
        raise ConfigError(
            f"algorithm.kl_horizon is {algorithm.kl_horizon}, so one step of {responses} responses "
            f"could turn the coefficient's sign. Set it to {responses} or more."
        )
    return made


def _advantage(config: Config, reward_weights: Mapping[str, float]) -> Function:
    algorithm = config.algorithm
    function, options = _load(algorithm, "advantage", ADVANTAGES), dict(algorithm.advantage_kwargs)
    if function is gdpo:
        parts = dict(reward_weights) if len(reward_weights) > 1 else {"score": 1.0}
        options.setdefault("weights", parts | ({"overlong": 1} if algorithm.overlong_share else {}))
        weights = options["weights"]
        if not (
            isinstance(weights, Mapping) and weights and all(map(_is_number, weights.values()))
        ):
            raise ConfigError(
                f"algorithm.advantage_kwargs.weights is {weights!r}. Map the reward's parts to "
                "numbers, as in {correct: 1, brief: 0.5}."
            )
        if algorithm.overlong_share and "overlong" not in weights:
            raise ConfigError(
                "algorithm.overlong_share is set, but algorithm.advantage_kwargs.weights lacks "
                "overlong, so the penalty would feed nothing. Add it there, as in {overlong: 1}."
            )
    if config.verl.groups_of_one and config.rollout.group_size == 1:
        function = next((own for known, own in STAND_INS.items() if known is function), function)
    (bound,) = _bind([function], config, "advantage", options, ADVANTAGE_ARGUMENTS)
    sees_rewards = {"rewards", "token_rewards"} & set(names(bound))
    if algorithm.kl_coef and algorithm.kl_in == "reward" and not sees_rewards:
        raise ConfigError(
            "algorithm.kl_in is reward, but algorithm.advantage takes neither rewards nor "
            "token_rewards, so the KL would feed nothing. Set algorithm.kl_in=loss."
        )
    return bound


def make_objective(config: Config) -> Objective:
    """The config's loss with all that goes with it: aggregation, correction, entropy and KL."""
    algorithm, options = config.algorithm, config.algorithm.loss_kwargs
    if algorithm.loss == "gspo" and (clip := max(algorithm.clip_low, algorithm.clip_high)) >= 0.1:
        logger.warning(
            "A clip of %g suits a token's ratio, but gspo clips a response's mean, which hardly "
            "ever moves so far. Set algorithm.clip_low=3e-4 and algorithm.clip_high=4e-4.",
            clip,
        )
    estimator = algorithm.kl_estimator if algorithm.kl_coef and algorithm.kl_in == "loss" else None
    estimator = algorithm.kl_loss_estimator if algorithm.kl_loss_coef else estimator
    if estimator == "k1":
        logger.warning(
            "In the loss, k1 has a gradient of 0 on average, so the KL holds nothing back. Set "
            "algorithm.kl_estimator to k3 or k1+, or algorithm.kl_in=reward."
        )
    loss = algorithms.reinforce if algorithm.bypass == "reinforce" else None
    loss = loss or _load(algorithm, "loss", LOSSES)
    pickers = [picker for known, picker in PICKERS.items() if known is loss]
    offered = (*LOSS_ARGUMENTS, *(("picked", "generator") if pickers else ()))
    bound, *picks = _bind([loss, *pickers], config, "loss", options, offered)
    for name, value in options.items() if loss in LOSSES.values() else ():
        if not (_is_number(value) and value > 0):
            raise ConfigError(f"algorithm.loss_kwargs.{name} is {value!r}. Give a number above 0.")
    correction = Correction(
        importance=config.importance,
        limit=algorithm.importance_limit,
        normalize=algorithm.importance_normalize,
        rejection=algorithm.rejection,
        bypass=algorithm.bypass,
    )
    is_off_policy = config.rollout.max_lag or correction.importance != "none"
    weights = partial(
        algorithms.response_weights, max_length=config.rollout.max_response_tokens or 1
    )
    of_terms = algorithm.term_aggregation
    is_apart = of_terms not in (None, algorithm.aggregation)
    is_taught = algorithm.teacher and algorithm.teacher_in != "advantage"
    return Objective(
        loss=bound,
        weights=partial(weights, aggregation=algorithm.aggregation),
        term_weights=partial(weights, aggregation=of_terms) if is_apart else None,
        temperature=config.rollout.temperature,
        correction=correction if is_off_policy or algorithm.rejection or algorithm.bypass else None,
        entropy_coef=algorithm.entropy_coef,
        kl_estimator=estimator,
        pick=picks[0] if picks else None,
        distillation=Distillation.of(algorithm) if is_taught else None,
        router_coef=config.train.router_loss_coef,
        router_z_coef=config.train.router_z_loss_coef,
        counts_load=bool(config.train.router_bias_rate),
    )


def objective_for(
    config: Config, device: torch.device, loss: str | Function | None, together: int
) -> Objective:
    """The config's objective with another loss, which brings its defaults as it would to a run."""
    if loss not in (None, config.algorithm.loss):
        name = "gpg" if loss == CROSS_ENTROPY else loss
        own, brought = (
            brought_defaults({"algorithm.loss": n}) for n in (config.algorithm.loss, name)
        )
        changes: dict[str, Any] = {"algorithm.loss": name, "algorithm.loss_kwargs": {}}
        for field in ("clip_low", "clip_high", "aggregation"):
            key, is_set = f"algorithm.{field}", field in config.algorithm.model_fields_set
            # A step's losses share their aggregation, but one's clips mean nothing to another.
            if not is_set or (field != "aggregation" and own.get(key) == config.get(key)):
                changes[key] = brought.get(key, AlgorithmConfig.model_fields[field].default)
        config = config.changed(changes)
        check_algorithm(config)
    objective = make_objective(config)
    if objective.pick:
        raise SessionError(
            f"The loss {config.algorithm.loss} picks among all the tokens of an update, which no "
            "single call has. Use it with `baton train`, or choose another."
        )
    if getattr(objective.loss, "func", None) not in LOSSES.values():
        _try_loss(objective, device, [2, 3] * together)
    return objective


def _try_loss(objective: Objective, device: torch.device, lengths: list[int]) -> None:
    """Call it on made-up tokens. On the ranks, its mistake would cost the gradient so far."""
    logprobs = torch.linspace(-2, -1, sum(lengths), device=device, requires_grad=True)
    offer = {
        "logprobs": lambda: logprobs,
        "old_logprobs": logprobs.detach,
        "advantages": lambda: torch.ones_like(logprobs),
        "lengths": lambda: torch.tensor(lengths, device=device),
        "entropy": lambda: -logprobs,
        "step": lambda: 1,
    }
    try:
        with torch.enable_grad():
            torch.autograd.grad(objective.token_losses(offer)[0].sum(), logprobs, allow_unused=True)
    except (ConfigError, RuntimeError) as error:
        raise SessionError(f"The loss fails in a trial on made-up tokens. {error}") from error


def _load(algorithm: AlgorithmConfig, key: str, built_in: Mapping[str, Function]) -> Function:
    choice = getattr(algorithm, key)
    if isinstance(choice, str):
        return built_in.get(choice) or load_callable(choice, f"algorithm.{key}")
    return choice


def _bind(
    functions: list[Function],
    config: Config,
    key: str,
    options: Mapping[str, Any],
    offered: Collection[str],
) -> list[Function]:
    """Give each function the settings that it names. All its other arguments must be on offer."""
    settings = {name: getattr(config.algorithm, name) for name in _SETTINGS[key]}
    taken = [name for function in functions for name in names(function)]
    own = [name for name in taken if name not in offered and name not in settings]
    for name in options:
        if name not in own and not (name == "step" and name in taken):
            place = f" Set algorithm.{name}." if name in settings else suggestion(name, own)
            raise ConfigError(
                f"algorithm.{key}_kwargs has {name}, which is no option of algorithm.{key}.{place} "
                f"Its options are: {', '.join(own) or 'none'}."
            )
    for name in settings:
        if name not in taken and is_changed(config, f"algorithm.{name}"):
            logger.warning("algorithm.%s has no effect, because the %s does not use it.", name, key)
    for parameters in map(Parameters.of, functions):
        if parameters.has_own_step and "step" not in (*options, *parameters.fixed):
            logger.warning(OWN_STEP, f"The function of algorithm.{key}")
    bound: list[Function] = []
    for function in functions:
        parameters = Parameters.of(function)
        values = {n: v for n, v in settings.items() if n not in parameters.fixed} | dict(options)
        if missing := parameters.missing((*offered, *values)):
            raise ConfigError(
                f"The function of algorithm.{key} requires the argument {missing}, which baton "
                f"cannot give by that name.{suggestion(missing, offered)} Name any of "
                f"{', '.join((*offered, *settings))}, or set it in algorithm.{key}_kwargs."
            )
        bound.append(partial(function, **{n: values[n] for n in names(function) if n in values}))
    return bound


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
