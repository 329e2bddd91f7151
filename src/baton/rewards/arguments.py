"""Work out a function's arguments from the names in its signature."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from baton.errors import RewardError, suggestion
from baton.records import Prompt, Rollout
from baton.rewards.calls import LOGGERS, Arguments, Signature
from baton.rewards.texts import response_messages

# What differs between the responses to one prompt, so that reward.kwargs cannot stand for it.
PER_RESPONSE = ("response", "solution_str", "response_messages", "completions", "completion_ids")


def row_arguments(signature: Signature, prompt: Prompt, kwargs: Collection[str]) -> Arguments:
    """Return the arguments that come from the row, or raise if it lacks a required one.

    `kwargs` are the keys of reward.kwargs, whose values the function's own process adds.
    """
    offered = _offered(signature, prompt)
    # verl passes its four names and nothing else, and its functions may hand **kwargs on.
    spread = _verl(prompt) if "solution_str" in signature.names else offered
    arguments = dict(spread) if signature.takes_any else {}
    any_case = {name.casefold(): value for name, value in offered.items()}
    fallbacks = (
        _verl(prompt) if prompt.answer is not None else {"data_source": "", "extra_info": {}}
    )
    own = _per_response_names(signature, prompt, kwargs)
    for name in signature.names:
        if name in own or name in kwargs:
            continue
        if name in offered:
            arguments[name] = offered[name]
        elif name.casefold() in any_case:
            arguments[name] = any_case[name.casefold()]
        elif name in fallbacks:
            arguments[name] = fallbacks[name]
        elif name in signature.required:
            raise _missing(name, prompt, [*own, *offered, *kwargs])
    return {name: value for name, value in arguments.items() if name not in signature.bound}


def single_arguments(signature: Signature, rollout: Rollout, kwargs: Collection[str]) -> Arguments:
    arguments = row_arguments(signature, rollout.prompt, kwargs)
    own: Arguments = dict.fromkeys(("response", "solution_str"), rollout.response)
    if signature.takes_any and own.keys().isdisjoint(signature.names):  # its form is unknown
        arguments = _verl(rollout.prompt) | arguments | own
    own["response_messages"] = response_messages(rollout)
    if wants_reply(signature, rollout.prompt, kwargs):
        own["reply"] = rollout.reply
    arguments |= {name: value for name, value in own.items() if name in signature.names}
    if "solution_str" in arguments and isinstance(info := arguments.get("extra_info"), Mapping):
        arguments["extra_info"] = {**info, **_verl_episode(rollout)}
    return arguments


def batch_arguments(
    signature: Signature, group: Sequence[Rollout], kwargs: Collection[str]
) -> Arguments:
    rows = [row_arguments(signature, rollout.prompt, kwargs) for rollout in group]
    names = dict.fromkeys(name for row in rows for name in row)
    arguments = {name: [row.get(name) for row in rows] for name in names}
    if signature.takes("completions"):
        arguments["completions"] = [_completion(rollout) for rollout in group]
    if signature.takes("completion_ids"):
        arguments["completion_ids"] = [list(rollout.response_ids) for rollout in group]
    if "response_messages" in signature.names:
        arguments["response_messages"] = [response_messages(rollout) for rollout in group]
    if wants_reply(signature, group[0].prompt, kwargs):
        arguments["reply"] = [rollout.reply for rollout in group]
    return arguments


def wants_reply(signature: Signature, prompt: Prompt, kwargs: Collection[str]) -> bool:
    """A function that gets the response by another name may mean a column or setting `reply`."""
    if "reply" not in signature.names or "reply" in signature.bound:
        return False
    is_taken = "reply" in kwargs or any(str(name).casefold() == "reply" for name in prompt.columns)
    return not (is_taken and set(PER_RESPONSE) & set(signature.names))


def _per_response_names(signature: Signature, prompt: Prompt, kwargs: Collection[str]) -> list[str]:
    is_free = "reply" not in signature.names or wants_reply(signature, prompt, kwargs)
    names = (
        ["completions", "completion_ids"] if signature.is_batch else ["response", "solution_str"]
    )
    return [*names, *["reply"] * is_free, "response_messages", *LOGGERS * signature.is_batch]


def _offered(signature: Signature, prompt: Prompt) -> Arguments:
    offered = {str(name): value for name, value in prompt.columns.items()}
    if prompt.answer is not None:
        offered["answer"] = prompt.answer
    elif not signature.is_batch:  # a blank cell is no reference
        offered = {name: value for name, value in offered.items() if name.casefold() != "answer"}
    if signature.is_batch:
        offered.pop("prompt", None)
        return offered | {"prompts": prompt.content}
    offered["prompt"] = prompt.content
    return offered | _verl(prompt) if "solution_str" in signature.names else offered


def _verl(prompt: Prompt) -> Arguments:
    return {
        "data_source": prompt.source or "",
        "ground_truth": prompt.answer,
        "extra_info": prompt.columns.get("extra_info") or {},
    }


def _verl_episode(rollout: Rollout) -> Arguments:
    """verl counts the prompt as a turn, and all that answers one of the model's turns as one."""
    runs = groupby(message["role"] != "assistant" for message in rollout.messages)
    return {
        "num_turns": 1 + rollout.turns + sum(is_answer for is_answer, _ in runs),
        "tool_rewards": list(rollout.tool_rewards),
    }


def _completion(rollout: Rollout) -> Any:
    is_text = isinstance(rollout.prompt.content, str)
    return rollout.response if is_text else response_messages(rollout)


def _missing(name: str, prompt: Prompt, known: list[str]) -> RewardError:
    if name in ("answer", "ground_truth"):
        fix = "Fill in the row's reference, or set data.answer_key to the column that holds it."
    elif name == "messages":
        fix = "Name prompt for the prompt's messages, or response_messages for those after it."
    else:
        fix = "Rename the argument, add the column, set it in reward.kwargs or give it a default."
    return RewardError(
        f"It requires the argument {name}, which this row cannot supply."
        f"{suggestion(name, known)} The row's columns are: "
        f"{', '.join(map(str, prompt.columns)) or 'none'}. The arguments on offer are: "
        f"{', '.join(known)}. {fix}"
    )
