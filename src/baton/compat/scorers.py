"""What reward workers run for verl: its built-in scores, and its ways to call a function.

The scores keep verl's quirks, so that results can be compared. Importing needs no other package.
"""

import re
import string
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from baton.errors import RewardError

BUILT_IN = f"{__name__}:by_source"  # as reward.function
_TAIL = 300  # characters that are read
_NONE_FOUND = "[INVALID]"
_SEARCH_SETS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")

# verl compares answers to MATH problems in two normal forms, and neither is symbolic. Each list is
# applied in its order, which decides some results.
_HENDRYCKS = (
    *(("\n", ""), (r"\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")),
    *((mark, "") for mark in (r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$")),
)
_UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits "
    "cents degrees cm gm pounds meters meals edges students childrentickets multiples"
)
_EMPTY_TEXTS = ("{s}", "{.}", "{\ns}", "{}^2", "{}^3", "{\n}", "{}")
_MARKS = (r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots")
_MINERVA = (
    *(("an ", ""), ("a ", ""), (".$", "$"), (r"\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")),
    *((r",\text{and}", ","), (r"\text{and}", ","), (r"\text{m}", r"\text{}")),
    *((mark, "") for mark in (*_UNITS.split(), *(rf"\text{t}" for t in _EMPTY_TEXTS), *_MARKS)),
)
_MINERVA_PATTERNS = (
    (r".*?\$(.*?)\$.*", r"$\1$"),
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def gsm8k(
    solution_str: str,
    ground_truth: str,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """The last number is compared as text, so that `72.` misses `72`."""
    if (given := extract_solution(solution_str, method)) is None:
        return 0.0
    return score if given == ground_truth else format_score


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The last number after `####`, or with "flexible" the last of all."""
    tail = solution_str[-_TAIL:]
    if method == "strict":
        given = [number.replace(",", "") for number in re.findall(r"#### (-?[0-9.,]+)", tail)]
    elif method == "flexible":
        runs = re.findall(r"-?[0-9.,]+", tail)
        given = [number for number in runs if number != "."] or runs
    else:
        raise RewardError(f"method is {method!r}. Give strict or flexible.")
    return given[-1] if given else None


def math(solution_str: str, ground_truth: str) -> float:
    """1 when the last box equals the reference, both as normalised text."""
    _, unbraced, rest = solution_str.rpartition("\\boxed ")
    _, box, after = solution_str.rpartition("\\boxed")
    given = rest.partition("$")[0] if unbraced else _braced(after) if box else None
    return float(given is not None and is_equiv(given, ground_truth))


def is_equiv(str1: Any, str2: Any) -> bool:
    forms = [_hendrycks_form(each) if isinstance(each, str) else None for each in (str1, str2)]
    return bool(str1 == str2 if None in forms else forms[0] == forms[1])


def dapo(solution_str: str, ground_truth: str) -> dict[str, Any]:
    """1 or -1, for what follows the last `Answer:`, or else for a box at the very end."""
    is_right, given = dapo_verdict(solution_str[-_TAIL:], ground_truth)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def dapo_verdict(text: str, ground_truth: str) -> tuple[bool, str]:
    """Whether `text` is right, and the answer that was read from it."""
    lines = re.findall(r"answer\s*:\s*([^\n]+)", text, re.IGNORECASE)
    given = normalize_final_answer(lines[-1]) if lines else _NONE_FOUND
    if given == _NONE_FOUND and (boxed := closing_box(text)) is not None:
        return boxed == ground_truth, boxed
    return given == normalize_final_answer(ground_truth), given


def closing_box(text: str) -> str | None:
    """What the last box holds, if it begins in the last 100 characters."""
    _, box, after = text[-100:].rpartition("\\boxed{")
    return _braced("{" + after) if box else None


def search_r1(solution_str: str, ground_truth: dict[str, Any]) -> float:
    """1 when the last `<answer>` has a target's words, or a quarter with over ten such tags."""
    given = re.findall(r"<answer>(.*?)</answer>", solution_str, re.DOTALL)
    targets = ground_truth["target"]
    targets = [targets] if isinstance(targets, str) else targets
    if not given or _words(given[-1]) not in map(_words, targets):
        return 0.0
    return 0.25 if max(map(solution_str.count, ("<answer>", "</answer>"))) > 10 else 1.0


def geo3k(solution_str: str, ground_truth: str) -> float:
    """0.9 if mathruler, which verl asks, passes the last box, and 0.1 for a thought before one."""
    return 0.9 * acc_reward(solution_str, ground_truth) + 0.1 * format_reward(solution_str)


def acc_reward(predict_str: str, ground_truth: str, use_boxed: bool = True) -> float:
    from mathruler import grader

    given = grader.extract_boxed_content(predict_str) if use_boxed else predict_str
    return float(bool(grader.grade_answer(given, ground_truth)))


def format_reward(predict_str: str) -> float:
    box = predict_str.partition("</think>")[2].partition("\\boxed{")[2]
    return float(predict_str.startswith("<think>") and "}" in box)


def _words(text: str) -> list[str]:
    bare = "".join(letter for letter in text.lower() if letter not in string.punctuation)
    return re.sub(r"\b(?:an?|the)\b", " ", bare).split()


_BY_SOURCE: dict[str, Callable[..., Any]] = {
    "openai/gsm8k": gsm8k,
    "lighteval/MATH": math,
    "DigitalLearningGmbH/MATH-lighteval": math,
    "HuggingFaceH4/MATH-500": math,
    "hiyouga/geometry3k": geo3k,
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning", "aime*"), dapo),
    **{f"searchR1_{name}": search_r1 for name in _SEARCH_SETS},
}


def by_source(data_source: str, solution_str: str, ground_truth: Any) -> Any:
    """verl's default `compute_score`: the built-in score for the row's `data_source`."""
    return scorer_for(data_source, ground_truth)(solution_str, ground_truth)


def scorer_for(data_source: str, ground_truth: Any) -> Callable[..., Any]:
    scorer = dapo if data_source.startswith("aime") else _BY_SOURCE.get(data_source)
    if scorer is None:
        raise RewardError(
            f"Its data_source is {data_source!r}, and of verl's built-in scores baton has those "
            f"for {', '.join(_BY_SOURCE)}. Name a function of your own as reward.function."
        )
    if scorer is geo3k and not all(map(find_spec, ("mathruler", "pylatexenc"))):
        raise RewardError("Its score needs verl's grader. Run: pip install mathruler pylatexenc")
    if scorer is search_r1:
        if not (isinstance(ground_truth, dict) and "target" in ground_truth):
            raise RewardError("Its reward_model.ground_truth should be a struct with a target.")
    elif not isinstance(ground_truth, str):
        raise RewardError(
            f"Its reward_model.ground_truth is {ground_truth!r:.80}, but verl's scores compare "
            "text, so no response could be right. Store it as text."
        )
    return scorer


def _braced(text: str) -> str | None:
    """What the braces at the start of `text` hold."""
    depth = 0
    for place, letter in enumerate(text if text.startswith("{") else ""):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return text[1:place]
    return None


def _hendrycks_form(text: str) -> str | None:
    """The normal form of the MATH data set (Hendrycks et al., 2021), or None if it has none."""
    for old, new in _HENDRYCKS:
        text = text.replace(old, new)
    text, *units = text.split(r"\text{ ")
    text = text.replace(r"\\%", "").replace(r"\%", "")
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)
    text = re.sub(r"\A[^=]{0,2}=(?=[^=]*\Z)", "", text)
    if len(units) > 1 or re.search(r"\\sqrt(\\sqrt|\Z)", text):
        return None
    head, *fractions = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "").split(r"\frac")
    # One that is cut short leaves all as they are, or has no form if nothing follows it.
    short = next((rest for rest in fractions if len(rest) < 2 and rest != "{"), None)
    if short == "":
        return None
    text = r"\frac".join([head, *(fractions if short else map(_with_braces, fractions))])
    ratio = re.fullmatch(r"(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)", "1/2" if text == "0.5" else text)
    return rf"\frac{{{ratio[1]}}}{{{ratio[2]}}}" if ratio else text


def _with_braces(rest: str) -> str:
    if rest[0] == "{":
        return rest
    return f"{{{rest[0]}}}{rest[1:]}" if rest[1] == "{" else f"{{{rest[0]}}}{{{rest[1]}}}{rest[2:]}"


def normalize_final_answer(final_answer: str) -> str:
    """The normal form of Minerva (Lewkowycz et al., 2022, appendix D)."""
    text = final_answer.rpartition("=")[2]
    for old, new in _MINERVA:
        text = text.replace(old, new)
    for pattern, replacement in _MINERVA_PATTERNS:
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()


class _Call:
    """A user's function behind the arguments that baton gives."""

    def __init__(self, function: Any, name: str, options: Mapping[str, Any]) -> None:
        self._named, self.__name__, self._options = function, name, options

    @cached_property
    def _function(self) -> Callable[..., Any]:
        from baton.support.callables import load_callable  # the scores alone need no config

        named = self._named
        return load_callable(named, "reward.function") if isinstance(named, str) else named

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker loads it as it starts, so that a broken file stops the run before any model."""
        vars(self).update(state)
        _ = self._function


class WithLists(_Call):
    """The batch manager's call, once a group. Naming `completions` asks baton for that."""

    def __call__(
        self, completions: list[Any], data_source: list[str], verl_row: list[Any] | None = None
    ) -> Any:
        texts, references, infos = map(list, zip(*verl_row or (), strict=True))
        return self._function(
            data_sources=data_source,
            solution_strs=texts,
            ground_truths=references,
            extra_infos=infos,
            **self._options,
        )


class ByPosition(_Call):
    """The prime manager's call."""

    def __call__(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any
    ) -> Any:
        arguments = data_source, solution_str, ground_truth, extra_info
        returned = self._function(*arguments, **self._options)
        return returned[0] if isinstance(returned, tuple | list) else returned
