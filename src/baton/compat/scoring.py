"""The rules for rewards, agents and tools."""

from baton.compat.given import Given
from baton.compat.keys import ROLLOUT
from baton.compat.method import is_without_task
from baton.compat.run import Keys, tokens
from baton.compat.scorers import BUILT_IN

_FUNCTION, _OPTIONS = "reward.custom_reward_function", "reward.reward_kwargs"
_TURNS, _LOOP = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent.default_agent_loop"
# The others call a function as naive does. They differ in where it runs, or by the penalty below.
_MANAGERS = dict.fromkeys(("naive", "dapo", "gdpo", "remote"), "naive")
_MANAGERS |= {"batch": "batch", "prime": "prime"}


def reward(given: Given) -> Keys:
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
        "reward.function": _function(str(path), given[f"{_FUNCTION}.name"]) if path else BUILT_IN,
        "reward.weights": None if weight is None else [weight],
        "verl.reward_manager": manager if path else "naive",
    }
    if path:
        options = given.below(_OPTIONS) if manager == "batch" else {}
        keys["reward.kwargs"] = options | given.below(f"{_FUNCTION}.reward_kwargs") or None
        keys["reward.timeout_s"] = given.number("reward.timeout")
    return keys | (_overlong(given) if given["reward.reward_manager.name"] == "dapo" else {})


def _function(path: str, name: object) -> str:
    if path.startswith("pkg://"):
        path = path.removeprefix("pkg://").replace("/", ".")
    return f"{path.removeprefix('file://')}:{name}"


def _overlong(given: Given) -> Keys:
    section = f"{_OPTIONS}.overlong_buffer_cfg"
    if not given.flag(f"{section}.enable"):
        return {}
    most = given.count(f"{_OPTIONS}.max_resp_len") or tokens(given, "response")
    buffer, factor = given.count(f"{section}.len"), given.number(f"{section}.penalty_factor")
    if not buffer or buffer > most or factor is None:
        given.refuse(f"{section}.enable", f"it needs penalty_factor, and a len from 1 to {most}")
        return {}
    return {"verl.overlong_after": most - buffer, "verl.overlong_per_token": factor / buffer}


def agent(given: Given) -> Keys:
    """A row's agent_name wins over the default, in baton as in verl."""
    name = given.choice(_LOOP, {"single_turn_agent": "single_turn", "tool_agent": "tools"})
    paths = [given[f"{_TURNS}.{kind}_path"] for kind in ("tool_config", "function_tool")]
    if not any(paths):
        if name == "tools":
            given.notes.append("tool_agent has no tools, so each episode is a single turn.")
        return {}
    if given.flag(f"{_TURNS}.enable") and _LOOP not in given:
        name = "tools"
        given.notes.append(
            "Rows without an agent_name use the tools, because multi_turn.enable is set. verl now "
            "wants agent.default_agent_loop=tool_agent for that."
        )
    # The model has one more turn than the tools do. Without a limit, only its tokens end it.
    rounds = given.count(f"{_TURNS}.max_user_turns", least=0)
    limits = (given.count(f"{_TURNS}.max_assistant_turns", least=0), rounds and rounds + 1)
    return {
        "rollout.agent": name,
        "rollout.max_turns": min(filter(None, limits), default=tokens(given, "response")),
        "tools.use": [path for path in paths if path],
        "tools.format": given[f"{_TURNS}.format"],
        "tools.max_calls": given.count(f"{_TURNS}.max_parallel_calls"),
        "tools.max_result_chars": given.count(f"{_TURNS}.max_tool_response_length"),
        "tools.truncate": given[f"{_TURNS}.tool_response_truncate_side"],
    }
