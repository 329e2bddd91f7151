"""The rules for the optimizers, and for the critic, whose own follows the policy's."""

from baton.compat.given import Given
from baton.compat.keys import ACTOR, MODEL
from baton.compat.run import Keys, own_files, own_weights

_NAMES = {"AdamW": "adamw", "adamw": "adamw", "adam": "adamw", "SGD": "sgd", "sgd": "sgd"}
_SCHEDULES = {"constant": "constant", "cosine": "cosine"}
_OF_BACK_END = {"veomni": "cosine", "automodel": "cosine", "torchtitan": "linear"}
_VERL_NAMES = {
    "optim.name": "optimizer",
    "optim.weight_decay": "weight_decay",
    "optim.betas": "betas",
    "optim.max_grad_norm": "clip_grad",
    "optim.warmup_steps": "lr_warmup_steps",
    "optim.warmup_ratio": "lr_warmup_steps_ratio",
    "optim.schedule": "lr_scheduler_type",
    "optim.min_lr_ratio": "min_lr_ratio",
}


def optimizer(given: Given, section: str = f"{ACTOR}.optim") -> Keys:
    name, lr = given.choice(f"{section}.optimizer", _NAMES), given.number(f"{section}.lr")
    warmup = given.count(f"{section}.lr_warmup_steps", least=-1)
    ratio = None if warmup else given.number(f"{section}.lr_warmup_steps_ratio") or None
    chooser = "optim" if "optim" in given else "model_engine"  # the SFT trainer has the first
    key, usual = f"{section}.lr_scheduler_type", _OF_BACK_END.get(str(given[chooser]))
    schedule = given.choice(key, _SCHEDULES) if key in given or not usual else usual
    if given[chooser] == "automodel" and f"{section}.lr" not in given and given.is_sft:
        lr = 1e-5
    if schedule not in _SCHEDULES:
        given.refuse(chooser, f"its rate falls linearly. Set {key} to constant or cosine")
    keys = {
        "optim.name": name,
        "optim.lr": lr,
        "optim.weight_decay": given.number(f"{section}.weight_decay"),
        "optim.betas": given[f"{section}.betas"] if name == "adamw" else None,
        "optim.max_grad_norm": given.number(f"{section}.clip_grad"),
        "optim.warmup_steps": warmup,
        "optim.warmup_ratio": ratio,
        "optim.schedule": schedule,
    }
    if schedule == "cosine":
        floor = given.number(f"{section}.min_lr") / lr if lr else 0
        if given[chooser] == "automodel" and f"{section}.min_lr_ratio" not in given:
            floor = floor or 0.01
        keys["optim.min_lr_ratio"] = given.number(f"{section}.min_lr_ratio") or floor
        key = f"{section}.lr_decay_steps"
        if given[key] not in (None, given["trainer.total_training_steps"]):
            given.refuse(key, "baton's cosine ends with the run")
    return keys


def critic(given: Given, has_critic: bool) -> Keys:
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
    for key, name in _VERL_NAMES.items():
        if own.get(key) != policys.get(key):
            _refuse_own(given, f"optim.{name}")
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor"):
        if given[f"critic.{name}"] != given[f"{ACTOR}.{name}"]:
            _refuse_own(given, name)
    path = given["critic.model.path"]
    own_weights(given, "critic")
    own_files(given, "critic.model", path, given[f"{MODEL}.path"])
    return {
        "critic.path": None if path == given[f"{MODEL}.path"] else path,
        "critic.lr": own["optim.lr"],
        "critic.warmup_steps": warmup,
        "critic.clip": given.number("critic.cliprange_value"),
    }


def _refuse_own(given: Given, name: str) -> None:
    key = f"{ACTOR}.{name}"
    reason = f"baton's critic follows {given.name(key)} ({given[key]}). Set both alike"
    given.refuse(f"critic.{name}", reason)
