"""verl's built-in scores, quirks included, so that results can be compared with verl's.

Reward workers import this module, so it uses the standard library only.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from baton.compat.latex import braced, hendrycks_form, minerva_form
from baton.errors import RewardError

BUILT_IN = f"{__name__}:by_source"  # as reward.function
_TAIL = 300  # characters that are read
_NONE_FOUND = "[INVALID]"
_SEARCH_SETS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")


def gsm8k(
    solution_str: str,
    ground_truth: str,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """The last number is compared as text, so that `72.` misses `72`."""
    tail = solution_str[-_TAIL:]
    if method == "strict":
        given = [number.replace(",", "") for number in re.findall(r"#### (-?[0-9.,]+)", tail)]
    elif method == "flexible":
        runs = re.findall(r"-?[0-9.,]+", tail)
        given = [number for number in runs if number != "."] or runs
    else:
        raise RewardError(f"method is {method!r}. Give strict or flexible.")
    if not given:
        return 0.0
    return score if given[-1] == ground_truth else format_score


def math(solution_str: str, ground_truth: str) -> float:
    """1 when the last box equals the reference, both as normalised text."""
    _, unbraced, rest = solution_str.rpartition("\\boxed ")
    _, box, after = solution_str.rpartition("\\boxed")
    given = rest.partition("$")[0] if unbraced else braced(after) if box else None
    if given is None:
        return 0.0
    forms = hendrycks_form(given), hendrycks_form(ground_truth)
    return float(given == ground_truth if None in forms else forms[0] == forms[1])


def dapo(solution_str: str, ground_truth: str) -> dict[str, Any]:
    """1 or -1, for what follows the last `Answer:`, or else for a box at the very end."""
    tail = solution_str[-_TAIL:]
    lines = re.findall(r"answer\s*:\s*([^\n]+)", tail, re.IGNORECASE)
    given = minerva_form(lines[-1]) if lines else _NONE_FOUND
    is_right = given == minerva_form(ground_truth)
    _, box, after = tail[-100:].rpartition("\\boxed{")
    if given == _NONE_FOUND and box and (boxed := braced("{" + after)) is not None:
        given, is_right = boxed, boxed == ground_truth
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def search_r1(solution_str: str, ground_truth: dict[str, Any]) -> float:
    """1 when the last `<answer>` has a target's words, or a quarter with over ten such tags."""
    given, targets = (
        re.findall(r"<answer>(.*?)</answer>", solution_str, re.DOTALL),
        ground_truth["target"],
    )
    targets = [targets] if isinstance(targets, str) else targets
    if not given or _words(given[-1]) not in map(_words, targets):
        return 0.0
    return 0.25 if max(map(solution_str.count, ("<answer>", "</answer>"))) > 10 else 1.0


def _words(text: str) -> list[str]:
    bare = "".join(letter for letter in text.lower() if letter not in string.punctuation)
    return re.sub(r"\b(?:an?|the)\b", " ", bare).split()


_BY_SOURCE: dict[str, Callable[..., Any]] = {
    "openai/gsm8k": gsm8k,
    "lighteval/MATH": math,
    "DigitalLearningGmbH/MATH-lighteval": math,
    "HuggingFaceH4/MATH-500": math,
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning", "aime*"), dapo),
    **{f"searchR1_{name}": search_r1 for name in _SEARCH_SETS},
}


def by_source(data_source: str, solution_str: str, ground_truth: Any) -> Any:
    return scorer_for(data_source, ground_truth)(solution_str, ground_truth)


def scorer_for(data_source: str, ground_truth: Any) -> Callable[..., Any]:
    scorer = dapo if data_source.startswith("aime") else _BY_SOURCE.get(data_source)
    if scorer is None:
        raise RewardError(
            f"Its data_source is {data_source!r}, and of verl's built-in scores baton has those "
            f"for {', '.join(_BY_SOURCE)}. Name a function of your own as reward.function."
        )
    if scorer is search_r1:
        if not (isinstance(ground_truth, dict) and "target" in ground_truth):
            raise RewardError("Its reward_model.ground_truth should be a struct with a target.")
    elif not isinstance(ground_truth, str):
        raise RewardError(
            f"Its reward_model.ground_truth is {ground_truth!r:.80}, but verl's scores compare "
            "text, so no response could be right. Store it as text."
        )
    return scorer
