"""What reward files import from `verl.utils.reward_score`, beside the functions of `scorers`."""

from typing import Any

from baton.compat.scorers import (
    acc_reward,
    by_source,
    closing_box,
    dapo,
    dapo_verdict,
    format_reward,
)


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any
) -> Any:
    """verl's further arguments are for its scores of code, whose sources are refused."""
    return by_source(data_source, solution_str, ground_truth)


def dapo_score(
    solution_str: str, ground_truth: str, strict_box_verify: bool = False
) -> dict[str, Any]:
    if not strict_box_verify:
        return dapo(solution_str, ground_truth)
    is_right, given = verify(solution_str, ground_truth, strict_box_verify=True)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def verify(solution_str: str, answer: str, strict_box_verify: bool = False) -> tuple[bool, Any]:
    """Whether it is right, and what was read. Unlike the score, it reads the whole text."""
    if strict_box_verify:
        return (given := closing_box(solution_str)) == answer, given
    return dapo_verdict(solution_str, answer)


def last_boxed_only_string(string: str) -> str | None:
    r"""The last box with its command, which may be `\boxed 5` or `\fbox{5}`."""
    _, unbraced, rest = string.rpartition("\\boxed ")
    if unbraced:
        return unbraced + rest.partition("$")[0]
    return _last_command(string, "\\boxed" if "\\boxed" in string else "\\fbox")


def last_braced_box(string: str) -> str | None:
    return _last_command(string, "\\boxed{")


def _last_command(text: str, command: str) -> str | None:
    _, found, rest = text.rpartition(command)
    tail, depth = found and found + rest, 0
    for end, letter in enumerate(tail, 1):
        depth += (letter == "{") - (letter == "}")
        if letter == "}" and not depth:
            return tail[:end]
    return None


def remove_boxed(s: str) -> str:
    """This and the next assert, as verl's do, since reward files catch that."""
    if "\\boxed " not in s:
        return remove_braced_box(s)
    assert s.startswith("\\boxed "), f"{s!r} is no box"
    return s.removeprefix("\\boxed ")


def remove_braced_box(s: str) -> str:
    assert s[:7] + s[-1:] == "\\boxed{}", f"{s!r} is no box"
    return s[7:-1]


def geo3k_score(
    predict_str: str, ground_truth: str, use_boxed: bool = True, format_score: float = 0.1
) -> float:
    accuracy = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * accuracy + format_score * format_reward(predict_str)
