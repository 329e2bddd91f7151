"""Each expected score is the one that verl 0.9.1 gives."""

import subprocess
import sys

import pytest

from baton.compat.scorers import by_source, gsm8k
from baton.errors import RewardError

GSM8K = [
    ("#### 72", "72", 1),
    ("#### 1 and then #### 72", "72", 1),
    ("#### 72 and then #### 1", "72", 0),
    ("#### -1,000 dollars", "-1000", 1),
    ("#### 72.", "72", 0),
    ("#### 72.0", "72", 0),
    ("####72", "72", 0),
    ("####  72", "72", 0),
    ("#### $72", "72", 0),
    ("72", "72", 0),
    ("#### 72" + " " * 293, "72", 1),
    ("#### 72" + " " * 294, "72", 0),
]
MATH = [
    (r"\boxed{1} or \boxed{\frac{a}{b}}.", r"\frac{a}{b}", 1),
    (r"$\boxed 5$ or \boxed{6}", "5", 1),
    (r"\boxed{5", "5", 0),
    (r"\fbox{5}", "5", 0),
    ("5", "5", 0),
    (r"\boxed{5}" + " " * 999, "5", 1),
    ("\\boxed{\\left(1,\n \\!2\\right)}", "(1,2)", 1),
    (r"\boxed{90^\circ}", r"90^{\circ}", 1),
    (r"\boxed{\$5}", r"5\%", 1),
    (r"\boxed{5\text{ cm}}", "5", 1),
    (r"\boxed{5\text{ a}\text{ b}}", "5", 0),
    (r"\boxed{x=5}", "5", 1),
    (r"\boxed{xyz=5}", "5", 0),
    (r"\boxed{\\pi}", r"\pi", 1),
    (r"\boxed{\dfrac12}", r"\tfrac{1}{2}", 1),
    (r"\boxed{\frac1{72}}", "1/72", 1),
    (r"\boxed{.25}", "0.25", 1),
    (r"\boxed{\sqrt3}", r"\sqrt{3}", 1),
    (r"\boxed{0.5}", "1/2", 1),
    (r"\boxed{0.25}", "1/4", 0),
    (r"\boxed{1+x}", "x+1", 0),
]
DAPO = [
    ("Answer: 1\nANSWER : 72\nDone.", "72", 1, "72"),
    ("Answer: 72.", "72", -1, "72."),
    ("Answer: x = y = $1,000$ dollars", "1000", 1, "1000"),
    (r"Answer: an \textbf{8}", r"\text{8}", 1, "8"),
    (r"Answer: \boxed{\overline{3}}", "3", 1, "3"),
    (r"Answer: \frac12+\sqrt3", r"\frac{1}{2}+\sqrt{3}", 1, r"\frac{1}{2}+\sqrt{3}"),
    ("Answer: 1.5,2", "1.52", -1, "1.5,2"),
    (r"\boxed{72} Answer: 1", "72", -1, "1"),
    (r"\boxed{72}" + " " * 90, "72", 1, "72"),
    (r"\boxed{72}" + " " * 91, "72", -1, "[INVALID]"),
    (r"\boxed{ 72}", "72", -1, " 72"),
    ("Answer: 72\n" + "." * 295, "72", -1, "[INVALID]"),
]
SEARCH = [
    ("<answer>x</answer> <answer> The Eiffel\ntower! </answer>", 1),
    ("<answer>in the Eiffel Tower</answer>", 0),
    ("Eiffel Tower", 0),
    ("<answer>Eiffel Tower</answer>" * 11, 0.25),
]


@pytest.mark.parametrize(("response", "reference", "score"), GSM8K)
def test_gsm8k(response, reference, score):
    assert by_source("openai/gsm8k", response, reference) == score


def test_gsm8k_options():
    assert gsm8k("It is 7 or 72 .", "72", method="flexible") == 1
    assert gsm8k("It is 1,000", "1000", method="flexible") == 0
    assert [gsm8k(text, "72", format_score=0.1) for text in ("#### 7", "7")] == [0.1, 0]


@pytest.mark.parametrize(("response", "reference", "score"), MATH)
def test_math(response, reference, score):
    for source in (
        "lighteval/MATH",
        "DigitalLearningGmbH/MATH-lighteval",
        "HuggingFaceH4/MATH-500",
    ):
        assert by_source(source, response, reference) == score


@pytest.mark.parametrize(("response", "reference", "score", "pred"), DAPO)
def test_dapo(response, reference, score, pred):
    for source in ("math_dapo", "math", "math_dapo_reasoning", "aime_2024"):
        expected = {"score": score, "acc": score == 1, "pred": pred}
        assert by_source(source, response, reference) == expected


@pytest.mark.parametrize(("response", "score"), SEARCH)
def test_search(response, score):
    assert by_source("searchR1_nq", response, {"target": ["Paris", "Eiffel Tower"]}) == score


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [("taco", "1", "'taco'"), ("openai/gsm8k", 72, "as text"), ("searchR1_nq", "x", "a target")],
)
def test_row_that_cannot_be_scored_is_refused(source, reference, cause):
    with pytest.raises(RewardError, match=cause):
        by_source(source, "", reference)


def test_reward_workers_and_print_need_no_torch():
    code = (
        "import sys, baton.compat.scorers; assert 'pydantic' not in sys.modules\n"
        "import baton.compat.translate; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_geometry_is_graded_by_verls_grader_or_not_at_all(monkeypatch):
    monkeypatch.setitem(sys.modules, "mathruler", None)
    with pytest.raises(RewardError, match="pip install mathruler"):
        by_source("hiyouga/geometry3k", r"\boxed{3}", "3")


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<think>\nHalf.</think> So \\boxed{0.5}.", 1),
        (r"\boxed{7} or \boxed{\dfrac12}", 0.9),
        (r" <think></think>\boxed{1/2}", 0.9),
        (r"<think>\boxed{1/2}</think>", 0.9),
        (r"<think></think>\boxed{2}", 0.1),
        (r"<think></think>\boxed{1/2", 0),
    ],
)
def test_geometry_has_a_part_for_the_format(response, score):
    assert by_source("hiyouga/geometry3k", response, r"\frac{1}{2}") == pytest.approx(score)
