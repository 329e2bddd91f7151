"""Translation rules for the reward."""

from baton.compat.keys import Keys, VerlArgs
from baton.compat.method import is_without_task
from baton.compat.rows import code_name
from baton.compat.run import tokens
from baton.compat.scorers import BUILT_IN

_FUNCTION, _OPTIONS = "reward.custom_reward_function", "reward.reward_kwargs"
# The others call a function as naive does. They differ in where it runs, or by the penalty below.
_MANAGERS = dict.fromkeys(("naive", "dapo", "gdpo", "remote"), "naive")
_MANAGERS |= {"batch": "batch", "prime": "prime"}


def reward(given: VerlArgs) -> Keys:
    path = given[f"{_FUNCTION}.path"]
    weight = 0 if is_without_task(given) else None
    if not given.flag("reward.reward_model.enable"):
        given.turn_off("reward.reward_model.")
    elif path:
        reason = "baton does not serve it to a reward function. For a judge, see baton.judge.url"
        given.refuse("reward.reward_model.enable", reason)
    else:
        if not (model := given["reward.reward_model.model_path"]):
            given.refuse("reward.reward_model.enable", "it needs reward.reward_model.model_path")
        return {"reward_model.path": model, "reward_model.weight": weight}
    manager = given.choice("reward.reward_manager.name", _MANAGERS)
    keys: Keys = {
        "reward.function": code_name(str(path), given[f"{_FUNCTION}.name"]) if path else BUILT_IN,
        "reward.weights": None if weight is None else [weight],
        "verl.reward_manager": manager if path else "naive",
    }
    if given.is_changed(key := "data.reward_fn_key"):
        given.notes.append(f"The reward gets {given[key]} as data_source. verl 0.9 ignores {key}.")
        keys["verl.reward_fn_key"] = given[key]
    if path:
        options = given.below(_OPTIONS) if manager == "batch" else {}
        keys["reward.kwargs"] = options | given.below(f"{_FUNCTION}.reward_kwargs") or None
        keys["reward.timeout_s"] = given.number("reward.timeout")
    return keys | (_overlong(given) if given["reward.reward_manager.name"] == "dapo" else {})


def _overlong(given: VerlArgs) -> Keys:
    section = f"{_OPTIONS}.overlong_buffer_cfg"
    if not given.flag(f"{section}.enable"):
        return {}
    most = given.count(f"{_OPTIONS}.max_resp_len") or tokens(given, "response")
    buffer, factor = given.count(f"{section}.len"), given.number(f"{section}.penalty_factor")
    if not buffer or buffer > most or factor is None:
        given.refuse(f"{section}.enable", f"it needs penalty_factor, and a len from 1 to {most}")
        return {}
    return {"verl.overlong_after": most - buffer, "verl.overlong_per_token": factor / buffer}
