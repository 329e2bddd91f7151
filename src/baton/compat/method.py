"""Translation rules for the algorithm: advantage, loss, KL terms, optimizer and critic."""

import math
import re
from typing import Any, get_args

from baton.compat.keys import ACTOR, MODEL, ROLLOUT, Keys, VerlArgs
from baton.compat.model import own_files, own_weights
from baton.compat.run import only_validates, tokens
from baton.config.sections.algorithm import (
    ADVANTAGES,
    LOSSES,
    WITHOUT_GROUPS,
    Aggregation,
    OptimConfig,
    Rejection,
)

_LOSS_MODE, _CORRECTION = f"{ACTOR}.policy_loss.loss_mode", "algorithm.rollout_correction"
_DISTILLING = "distillation.distillation_loss"
_TEACHERS, _TEACHER_KEY = "distillation.teacher_models", "distillation.teacher_key"
_OF_TEACHER = re.compile(r"key|model_path|num_replicas|_target_|inference(\..*)?")
_ADVANTAGES = {name: name for name in ADVANTAGES}
_ADVANTAGES |= {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"}
_LOSSES = {"vanilla": "ppo", "bypass_mode": "ppo"} | {n: n for n in LOSSES if n != "ppo"}
_LOSS_OPTIONS = {
    "sapo": {"tau_pos": "tau_pos", "tau_neg": "tau_neg"},
    "dro": {"beta": "policy_loss.dro_beta"},
    "kl_cov": {"share": "policy_loss.kl_cov_ratio", "coef": "policy_loss.ppo_kl_coef"},
    "clip_cov": {
        "share": "policy_loss.clip_cov_ratio",
        "cov_low": "policy_loss.clip_cov_lb",
        "cov_high": "policy_loss.clip_cov_ub",
    },
}
_PLAIN_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"} | {
    n: n for n in ("k1", "abs", "k2", "k3")
}
_KL = {f"{name}{plus}": f"{own}{plus}" for plus in ("", "+") for name, own in _PLAIN_KL.items()}
_MOST_REFILLS = 99  # stands for verl's "no limit"

_OPTIMIZERS = {"AdamW": "adamw", "adamw": "adamw", "adam": "adamw", "SGD": "sgd", "sgd": "sgd"}
_SCHEDULES = {"constant": "constant", "cosine": "cosine", "linear": "linear"}
_OF_BACK_END = {"veomni": "cosine", "automodel": "cosine", "torchtitan": "linear"}


def is_without_task(given: VerlArgs) -> bool:
    """Whether the teacher alone counts."""
    return given.flag("distillation.enabled") and not given.flag(f"{_DISTILLING}.use_task_rewards")


def advantage(given: VerlArgs) -> Keys:
    if is_without_task(given):  # every reward weighs 0, and this one takes a group of any size
        return {"algorithm.advantage": "reinforce_plus_plus"} | critic(given, has_critic=False)
    name = given.choice("algorithm.adv_estimator", _ADVANTAGES)
    keys: Keys = {"algorithm.advantage": name}
    if name in ("grpo", "grpo_passk", "gdpo"):
        keys["algorithm.divide_by_std"] = given.flag("algorithm.norm_adv_by_std_in_grpo")
    if name in ("gae", "reinforce_plus_plus"):
        keys["algorithm.gamma"] = given.number("algorithm.gamma")
    if name == "gae":
        keys["algorithm.lam"] = given.number("algorithm.lam")
    if name == "gdpo" and (parts := given["algorithm.gdpo_reward_keys"]):
        parts = parts if isinstance(parts, list) else [parts]
        weights = given["algorithm.gdpo_reward_weights"] or [1.0] * len(parts)
        if isinstance(weights, list) and len(weights) == len(parts):
            named = dict(zip(map(str, parts), weights, strict=True))
            keys["algorithm.advantage_kwargs"] = {"weights": named}
        else:
            given.refuse("algorithm.gdpo_reward_weights", "give a list, with one for each key")
    if name not in WITHOUT_GROUPS and given.count(f"{ROLLOUT}.n") == 1:
        keys |= _groups_of_one(given)
    return keys | critic(given, has_critic=name == "gae")


def _groups_of_one(given: VerlArgs) -> Keys:
    name, fix = given["algorithm.adv_estimator"], f"Set {ROLLOUT}.n to 2 or more"
    if given["baton.rollout.group_size"] or only_validates(given):
        return {}
    if name in (
        "grpo_passk",
        "rloo_vectorized",
    ):  # verl stops at the first, and has 0 for the other
        given.refuse("algorithm.adv_estimator", f"one response a prompt has no advantage. {fix}")
    given.notes.append(
        f"With {ROLLOUT}.n=1, {name} has no other response to compare with. As in verl its "
        f"baseline is 0, so the advantage comes from the raw reward. {fix} for a baseline."
    )
    return {"verl.groups_of_one": True}


def loss(given: VerlArgs) -> Keys:
    name, modes = given.choice(_LOSS_MODE, _LOSSES), {m: m for m in get_args(Aggregation)}
    if is_without_task(given):  # verl drops that loss, and this one is 0 without an advantage
        name = "ppo"
    of_terms = given.choice(f"{ACTOR}.loss_agg_mode", modes)
    aggregation = "seq-mean-token-mean" if name in ("gspo", "sapo", "geo_mean") else of_terms
    if name == "gspo" and of_terms != aggregation:
        given.notes.append(
            f"gspo's own term is summed by {aggregation}, as in most releases of verl. 0.9.1 "
            f"follows loss_agg_mode: for that, add baton.algorithm.aggregation={of_terms}."
        )
    # Without a task verl drops the actor's whole loss, and so its entropy and KL terms.
    entropy = 0 if is_without_task(given) else given.number(f"{ACTOR}.entropy_coeff")
    of_terms = of_terms if entropy or _has_other_terms(given) else aggregation
    if "seq-mean-token-sum-norm" in (aggregation, of_terms):
        key, width = f"{ACTOR}.loss_scale_factor", tokens(given, "response")
        if given.number(key) not in (None, width):
            given.refuse(key, f"baton divides by data.max_response_length ({width})")
    options = {
        own: given.number(f"{ACTOR}.{key}") for own, key in _LOSS_OPTIONS.get(name, {}).items()
    }
    keys: Keys = {
        "algorithm.loss": name,
        "algorithm.loss_kwargs": {k: v for k, v in options.items() if v is not None} or None,
        "algorithm.aggregation": aggregation,
        "algorithm.term_aggregation": None if of_terms == aggregation else of_terms,
        "algorithm.entropy_coef": entropy,
    }
    if name not in ("sapo", "gpg", "dro", "kl_cov"):
        keys |= {f"algorithm.clip_{side}": _clip(given, ACTOR, side) for side in ("low", "high")}
    if name in ("ppo", "gspo", "cispo", "clip_cov", "dppo_tv"):  # from 1 on, nothing is clipped
        keys["algorithm.clip_low"] = min(keys["algorithm.clip_low"], 1)
    if name in ("ppo", "dppo_tv", "dppo_kl"):
        keys["algorithm.dual_clip"] = given.number(f"{ACTOR}.clip_ratio_c")
    return keys


def _has_other_terms(given: VerlArgs) -> bool:
    has_kl = given.flag(f"{ACTOR}.use_kl_loss") and given.number(f"{ACTOR}.kl_loss_coef")
    return has_kl or given.flag("distillation.enabled") or given["algorithm.adv_estimator"] == "gae"


def _clip(given: VerlArgs, section: str, side: str) -> Any:
    both, own = f"{section}.clip_ratio", f"{section}.clip_ratio_{side}"
    if own in given or not (given.is_changed(both) or given[own] is None):
        return given.number(own)
    if given[own] is not None:
        given.notes.append(f"{both} counts here. verl ignores it unless the two sides are null.")
    return given.number(both)


def kl(given: VerlArgs) -> Keys:
    keys: Keys = {"algorithm.kl_coef": 0.0}
    if is_without_task(given):
        return keys
    if given.flag(f"{ACTOR}.use_kl_loss") and given.number(f"{ACTOR}.kl_loss_coef"):
        keys = _kl_term(given, f"{ACTOR}.kl_loss_coef", "loss", f"{ACTOR}.kl_loss_type")
    if given.flag("algorithm.use_kl_in_reward") and given.number("algorithm.kl_ctrl.kl_coef"):
        keys["algorithm.kl_loss_coef"] = keys["algorithm.kl_coef"] or None
        keys["algorithm.kl_loss_estimator"] = keys.get("algorithm.kl_estimator")
        keys |= _kl_term(given, "algorithm.kl_ctrl.kl_coef", "reward", "algorithm.kl_penalty")
        if given.choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True}):
            keys["algorithm.kl_target"] = given.number("algorithm.kl_ctrl.target_kl")
            keys["algorithm.kl_horizon"] = given.count("algorithm.kl_ctrl.horizon")
    if keys["algorithm.kl_coef"]:
        own_weights(given, "actor_rollout_ref.ref")
    return keys


def _kl_term(given: VerlArgs, coef: str, place: str, estimator: str) -> Keys:
    return {
        "algorithm.kl_coef": given.number(coef),
        "algorithm.kl_in": place,
        "algorithm.kl_estimator": given.choice(estimator, _KL),
        "algorithm.reference": given["actor_rollout_ref.ref.model.path"],
    }


def distillation(given: VerlArgs) -> Keys:
    if not given.flag("distillation.enabled"):
        given.turn_off("distillation.")
        return {}
    coef = 1.0 if is_without_task(given) else given.number(f"{_DISTILLING}.distillation_loss_coef")
    if not coef:
        given.notes.append("No teacher is loaded, as distillation_loss_coef is 0.")
        return {}
    key = f"{_DISTILLING}.loss_mode"
    estimator = given.choice(key, _PLAIN_KL | {"forward_kl_topk": "top_k"})
    keys: Keys = _teachers(given) | {
        "algorithm.teacher_coef": coef,
        "algorithm.teacher_in": "loss",
        "algorithm.teacher_estimator": estimator,
        "algorithm.teacher_clamp": given.number(f"{_DISTILLING}.loss_max_clamp"),
        "algorithm.teacher_temperature": 1.0,  # whatever the policy's is
    }
    if estimator == "top_k":  # the only one that verl's log_prob_min_clamp applies to
        keys["algorithm.teacher_top_k"] = given.count(f"{_DISTILLING}.topk")
        keys["algorithm.teacher_min_logprob"] = given.number(f"{_DISTILLING}.log_prob_min_clamp")
    if given.flag(f"{_DISTILLING}.use_policy_gradient"):
        given.choice(f"{_DISTILLING}.policy_loss_mode", {"vanilla": None})
        keys["algorithm.teacher_in"] = "policy_gradient"
        keys["algorithm.teacher_clip"] = [_clip(given, _DISTILLING, s) for s in ("low", "high")]
    elif estimator == "k1":
        given.refuse(
            key, "its gradient does not depend on the teacher. Set use_policy_gradient=true"
        )
    return keys


def _teachers(given: VerlArgs) -> Keys:
    """Named ones replace `teacher_model`, and a single one reads every row whatever its key."""
    given_keys = [key.removeprefix(f"{_TEACHERS}.") for key in given.inside(_TEACHERS)]
    names = dict.fromkeys(key.partition(".")[0] for key in given_keys)
    names.pop("teacher_model", None)
    if names and f"{_TEACHERS}.teacher_model.model_path" in given:
        given.notes.append("As in verl, teacher_model is left out beside teachers of other names.")
    paths: dict[str, Any] = {}
    for name in names or ["teacher_model"]:
        if not (path := given[key := f"{_TEACHERS}.{name}.model_path"]):
            given.refuse("distillation.enabled", f"it needs {key}")
        value = given[key := f"{_TEACHERS}.{name}.key"] if len(names) > 1 else ""
        if value is None or str(value) in paths:
            given.refuse(key, f"each teacher needs its own value of {given[_TEACHER_KEY]}")
        paths[str(value)] = path
    for name, _, inner in (key.partition(".") for key in given_keys):
        if not _OF_TEACHER.fullmatch(inner):
            key = f"{_TEACHERS}.{name}.{inner}".rstrip(".")
            given.refuse(key, "a teacher has key, model_path, num_replicas and inference")
        elif inner == "inference.quantization" and given[key := f"{_TEACHERS}.{name}.{inner}"]:
            given.refuse(key, "baton runs a teacher in the policy's precision")
    if len(names) < 2:
        return {"algorithm.teacher": paths[""]}
    return {"algorithm.teacher": paths, "algorithm.teacher_key": given[_TEACHER_KEY]}


def refills(given: VerlArgs) -> Keys:
    if not given.flag("algorithm.filter_groups.enable"):
        return {}
    size = given.count("data.train_batch_size")
    batches = given.count("algorithm.filter_groups.max_num_gen_batches", least=-1)
    most = batches and batches * (given.count("data.gen_batch_size") or size)
    metric = given["algorithm.filter_groups.metric"]
    is_reward = metric in (None, "reward", "seq_reward", "seq_final_reward")
    return {
        "algorithm.max_refills": max(math.ceil(most / size) - 1, 1) if most else _MOST_REFILLS,
        "algorithm.refill_metric": None if is_reward else metric,
    }


def correction(given: VerlArgs) -> Keys:
    keys: Keys = {}
    if given.flag(f"{_CORRECTION}.bypass_mode") or given[_LOSS_MODE] == "bypass_mode":
        kinds = {"ppo_clip": "ppo_clip", "reinforce": "reinforce"}
        keys["algorithm.bypass"] = given.choice(f"{_CORRECTION}.loss_type", kinds)
    if keys.get("algorithm.bypass") != "ppo_clip":  # whose ratio is the weight
        levels = {None: None, "token": "token", "sequence": "sequence"}
        level = given.choice(f"{_CORRECTION}.rollout_is", levels)
        keys["algorithm.importance"] = level or ("none" if keys else None)
        if level:
            keys["algorithm.importance_limit"] = _limits(given, "rollout_is_threshold", 1)[0]
            is_normalized = given.flag(f"{_CORRECTION}.rollout_is_batch_normalize")
            keys["algorithm.importance_normalize"] = is_normalized
    if tests := _listed(given[f"{_CORRECTION}.rollout_rs"]):
        if not set(tests) <= set(get_args(Rejection)):
            given.refuse(f"{_CORRECTION}.rollout_rs", f"baton has {', '.join(get_args(Rejection))}")
        limits = _limits(given, "rollout_rs_threshold", len(tests))
        keys["algorithm.rejection"] = dict(zip(tests, limits, strict=True))
    if any(keys.values()) and given.number(f"{ROLLOUT}.temperature") != 1:
        # The raw ones are from before the temperature, and would give other ratios.
        given.choice(f"{ROLLOUT}.logprobs_mode", {"processed_logprobs": None})
    return keys


def _limits(given: VerlArgs, name: str, count: int) -> list[Any]:
    key = f"{_CORRECTION}.{name}"
    try:
        limits = [[float(bound) for bound in text.split("_")] for text in _listed(given[key])]
    except ValueError:
        limits = []
    if len(limits) not in (1, count) or any(len(limit) > 2 for limit in limits):
        given.refuse(key, "give a number or LOW_HIGH, once or for each test")
        return [None] * count
    return [limit if limit[1:] else limit[0] for limit in limits] * (count // len(limits))


def _listed(value: Any) -> list[str]:
    parts = value if isinstance(value, list) else [] if value is None else str(value).split(",")
    return [str(part).strip() for part in parts]


def optimizer(given: VerlArgs, section: str = f"{ACTOR}.optim") -> Keys:
    name, lr = given.choice(f"{section}.optimizer", _OPTIMIZERS), given.number(f"{section}.lr")
    warmup = given.count(f"{section}.lr_warmup_steps", least=-1)
    ratio = None if warmup else given.number(f"{section}.lr_warmup_steps_ratio") or None
    chooser = "optim" if "optim" in given else "model_engine"  # the SFT trainer has the first
    key, usual = f"{section}.lr_scheduler_type", _OF_BACK_END.get(str(given[chooser]))
    schedule = given.choice(key, _SCHEDULES) if key in given or not usual else usual
    if given[chooser] == "automodel" and f"{section}.lr" not in given and given.is_sft:
        lr = 1e-5
    if ratio and (
        length := given.count(f"{section}.lr_decay_steps")
    ):  # Megatron's share is of these
        warmup, ratio = int(ratio * length), None
    keys = {
        "optim.name": name,
        "optim.lr": lr,
        "optim.weight_decay": given.number(f"{section}.weight_decay"),
        "optim.betas": given[f"{section}.betas"] if name == "adamw" else None,
        "optim.eps": _eps(given, section) if name == "adamw" else None,
        "optim.max_grad_norm": given.number(f"{section}.clip_grad"),
        "optim.warmup_steps": warmup,
        "optim.warmup_ratio": ratio,
        "optim.schedule": schedule,
    }
    if schedule != "constant":
        floor = given.number(f"{section}.min_lr") / lr if lr else 0
        if given[chooser] == "automodel" and f"{section}.min_lr_ratio" not in given:
            floor = floor or 0.01
        keys["optim.min_lr_ratio"] = given.number(f"{section}.min_lr_ratio") or floor
        key = f"{section}.lr_decay_steps"
        if given[key] not in (None, given["trainer.total_training_steps"]):
            given.refuse(key, "baton's schedule ends with the run")
        if not given.flag(key := f"{section}.zero_indexed_step"):
            given.refuse(
                key, "baton's rate begins to fall one step later, as verl's does by default"
            )
    return keys


def _eps(given: VerlArgs, section: str) -> Any:
    """TorchTitan and Automodel have a key for it. The others take it among their overrides."""
    names = ("override_optimizer_config.eps", "override_optimizer_config.adam_eps", "eps")
    key = next((key for name in names if (key := f"{section}.{name}") in given), None)
    return key and given.number(key)


def critic(given: VerlArgs, has_critic: bool) -> Keys:
    # verl updates the actor from step `critic_warmup` on, and counts steps from 1.
    warmup = (given.count("trainer.critic_warmup", least=0) or 1) - 1
    if not has_critic:
        if warmup:
            given.refuse("trainer.critic_warmup", "without a critic nothing would learn till then")
        given.turn_off("critic.")
        return {}
    if "critic.enable" in given and not given.flag("critic.enable"):
        given.refuse("critic.enable", "gae needs the critic. Set another algorithm.adv_estimator")
    policys, own = optimizer(given), optimizer(given, "critic.optim")
    if own["optim.name"] != policys["optim.name"]:
        _refuse_own(given, "optim.optimizer")
    differing = {
        name: field.default if own.get(f"optim.{name}") is None else own[f"optim.{name}"]
        for name, field in OptimConfig.model_fields.items()
        if name not in ("name", "lr") and own.get(f"optim.{name}") != policys.get(f"optim.{name}")
    }
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor"):
        if given[f"critic.{name}"] != given[f"{ACTOR}.{name}"]:
            _refuse_own(given, name)
    path = given["critic.model.path"]
    own_weights(given, "critic")
    own_files(given, "critic.model", path, given[f"{MODEL}.path"])
    return {
        "critic.path": None if path == given[f"{MODEL}.path"] else path,
        "critic.lr": own["optim.lr"],
        "critic.optim": differing or None,
        "critic.warmup_steps": warmup,
        "critic.clip": given.number("critic.cliprange_value"),
    }


def _refuse_own(given: VerlArgs, name: str) -> None:
    key = f"{ACTOR}.{name}"
    reason = f"baton's critic follows {given.name(key)} ({given[key]}). Set both alike"
    given.refuse(f"critic.{name}", reason)
