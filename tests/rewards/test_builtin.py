import asyncio

import pytest
from rewards.scoring import group, prompt, score, scorer, value_of, values

from baton.errors import RewardError
from baton.rewards import builtin

exact, gsm8k = value_of(builtin.exact), value_of(builtin.gsm8k)


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("So #### 72", "Half is 24.\n#### 72", 1),
        ("#### 72.", 72, 1),
        ("####72.0 clips", "72", 1),
        ("#### $1,000", 1000.0, 1),
        ("#### -3", "#### -3", 1),
        ("#### 0.00001", 1e-5, 1),
        ("#### 0", 0, 1),
        ("#### 5\n#### 72", 72, 1),
        ("#### 72\n#### 5", 72, 0),
        ("#### 3", -3, 0),
        ("#### 72/5", 72, 0),
        ("#### 7,2", 72, 0),
        ("#### 720", 72, 0),
        ("72", 72, 1),
        ("", 72, 0),
    ],
)
def test_gsm8k_compares_the_last_stated_number_by_value(response, answer, expected):
    assert gsm8k(response, answer) == expected


def test_exact_ignores_only_surrounding_white_space():
    assert [exact(text, "007") for text in (" 007\n", "7", "007.", "")] == [1, 0, 0, 0]
    assert exact("7", 7) == exact("7", 7.0) == exact("7.0", 7.0) == 1


def test_math_compares_by_meaning_and_refuses_unreadable_references():
    cases = [
        (r"2\sqrt{3}", r"So $\boxed{\sqrt{12}}$.", r"\boxed{2}"),
        (0.5, r"\boxed{\frac12}", ""),
        ("72.", "The answer is 72", "The answer is 7"),
        (r"We add 1 and get $\boxed{x+1}$.", r"\boxed{1+x}", r"\boxed{1}"),
    ]
    with scorer("math") as running:
        running.check([prompt(answer) for answer, _, _ in cases])
        for answer, *responses in cases:
            assert values(asyncio.run(running.score(group(responses, prompt(answer))))) == [1, 0]
        for answer in (r"\frac{1}{", "???", "It is about five", float("nan"), [], ["1", "2"]):
            with pytest.raises(RewardError, match=r"line 9\. The reference is"):
                running.check([prompt(), prompt(answer, line=9)])


def test_an_answer_that_is_only_in_the_prompt_scores_zero():
    row = prompt("72", content="Say #### 72")
    assert values(score("gsm8k", ["No.", "", "#### 72"], row)) == [0, 0, 1]


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("gsm8k", None, "requires the argument answer.*data.answer_key"),
        ("gsm8k", "many", "'many', but it should be a number"),
        ("exact", " ", "should be text or a number"),
    ],
)
def test_a_missing_or_unreadable_reference_fails_at_start(name, answer, message):
    with scorer(name) as running, pytest.raises(RewardError, match=f"line 9.*{message}"):
        running.check([prompt(), prompt(answer, line=9)])


def test_an_unknown_builtin_gets_the_nearest():
    with pytest.raises(RewardError, match="Did you mean gsm8k"):
        scorer("GSM8")


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_regional_number_in_a_table_of_numbers_is_not_guessed_at(name):
    with scorer(name) as running:
        for answer in ("7,5", "1.250.000", "(3)", "3-"):
            with pytest.raises(RewardError, match="line 9"):
                running.check([prompt("1,200"), prompt(answer, line=9)])
        if name == "math":
            running.check([prompt("4"), prompt("$7,5$"), prompt("7,5"), prompt(r"\pi")])
