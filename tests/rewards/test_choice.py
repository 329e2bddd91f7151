import pytest
from rewards.scoring import group, prompt, run, score, scorer, values

from baton.errors import RewardError
from baton.rewards.builtin import load_builtin

OPTIONS = {"A": "salt", "B": "zinc", "C": "Vitamin A", "D": "salt water"}


def chosen(response, options=OPTIONS, ended=True):
    return load_builtin("choice")(response, "B", ended, options)["pred"]


@pytest.mark.parametrize(
    "response",
    [
        *("B", "b", "B.", "(B)", "B)", "**B**", "B. zinc", "b) zinc", "Zinc.", "Option B"),
        *(
            "Answer: B",
            "answer: (b)",
            "**Answer:** B. zinc",
            "Answer:\nB",
            "#### B",
            "Answer: zinc",
        ),
        *(r"\boxed{B}", r"$\boxed{\text{B}}$", r"\boxed{\text{(B) zinc}}", "<answer>B</answer>"),
        "<think>A? The answer is A.</think>B",
        "The answer is B because A is a compound.",
        "The answer is B, not A.",
        "The answer is B. A is a compound.",
        "The answer is zinc. Salt is a compound.",
        "The correct option is (B), as salt is a compound.",
        "A is a compound, and so is C. B is correct.",
        "A is wrong. C is wrong. So it's B.",
        "A metal conducts, so I choose B.",
        "A metal such as zinc conducts.",
        "Answer: A\nOn second thought:\nAnswer: B",
        "B. zinc\n\nSalt (A) is a compound.",
        "Neither salt nor water will do, which leaves **B**.",
        '{"reasoning": "A is a salt, C is not", "answer": "B"}',
        "The correct answer is B. zinc.\n\nSalt dissolves, so D is incorrect.",
        "$\\boxed{B}$\n\nThus, D can be ruled out.",
        "- **A. salt**: no.\n- **B. zinc**: yes.\n\nThe metal is **B. zinc**.",
        "A is wrong. The correct answer choice is (B).",
        "A is wrong. Option B is the most accurate.",
        "Answer: B) 25°C",
        "The answer is (B) 2 A.",
        "The answer is B. Salt has ions.",
        "故选B。",
    ],
)
def test_usual_ways_to_name_an_option(response):
    assert chosen(response) == "B"


@pytest.mark.parametrize(
    "response",
    [
        *("", "No idea.", "A or B", "A, B", "AB", "A B C D", "B/A", "zinc or salt", "B. salt"),
        *("Answer: B or A", "Answer: A and B", "Answer: (B), (A)", "Answer: B. zinc or A. salt"),
        *(r"\boxed{A, B}", r"$\boxed{A}$ or $\boxed{B}$", "**A** or **B**", "Answer: b or a"),
        *("A. salt\nB. zinc", "B. zinc\nA. salt", "Answer:\nB. zinc\nA. salt", "B\nA", "B) or A)"),
        *("B. zinc A. salt", "A is correct and B is correct.", "Answer: B (or maybe A)"),
        "<think>It is B.",
        "It is not B.",
        "B is incorrect.",
        "It cannot be B.",
        "Definitely not **B**.",
        "The answer is B, but it could be C.",
        "The answer is B. C is also correct.",
        "A is correct.\nB is correct.",
        "Answer: B. zinc\nA. salt",
        r"\boxed{B} or C",
        "The answer isn't B.",
        r"\boxed{B}\quad\text{or}\quad\boxed{C}",
        "The correct answers are:\n\n**B. zinc**\n\n**A. salt**",
        "The temperature is 25 °C.",
    ],
)
def test_naming_several_or_none_earns_nothing(response):
    assert chosen(response) == ""


def test_option_texts_are_not_taken_for_letters_or_for_each_other():
    assert [chosen(text) for text in ("Vitamin A", "C. Vitamin A", "salt water")] == list("CCD")
    numbers = {"A": "1", "B": "1.5", "C": "-1", "D": "15"}
    assert [chosen(f"It is {n}.", numbers) for n in numbers.values()] == list("ABCD")
    for text in (r"\boxed{\frac{1}{7}}", r"\boxed{1\pi}", "Answer: 1 or 2"):
        assert chosen(text, numbers) == ""
    assert chosen("Answer: A", {"A": "B", "B": "A"}) == "A"
    assert chosen("Answer: A and B", OPTIONS | {"D": "A and B"}) == "D"


@pytest.mark.parametrize(
    "content",
    ["Q?\nA. Vitamin C.\nB. Vitamin A.\nC. x", "Q?\n(A) y\n(B) z\n(C) x\nReply (A), (B) or (C)."],
)
def test_letters_elsewhere_in_a_prompt_are_no_options(content):
    assert values(score("choice", ["C", "x", "A"], prompt("x", content), workers=0)) == [1, 1, 0]


def test_cut_off_reply_needs_a_finished_statement():
    texts = ["B", "Answer: A", "Zinc is what I would", "Answer: B\n\nQuestion", r"\boxed{B} as"]
    assert [chosen(text, ended=False) for text in texts] == ["", "", "", "B", "B"]


@pytest.mark.parametrize(
    "answer", ["B", "b", "(B)", "B. zinc", 1, "1", 1.0, "zinc", " Zinc", ["B"]]
)
@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["salt", "zinc"]},
        {"Options": '["salt", "zinc"]'},
        {"choices": {"text": ["salt", "zinc"], "label": ["A", "B"]}},
        {"option_a": "salt", "option_b": "zinc"},
        {"content": "Which is a metal?\n(A) salt\n(B) zinc"},
    ],
)
def test_reference_is_a_letter_an_index_or_a_text(row, answer):
    scores = score("choice", ["B", "zinc", "A", "salt"], prompt(answer, **row), workers=0)
    assert values(scores) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("answers", "options", "right"),
    [
        ([1, 0], [1, 2, 3], "BA"),
        (["1", "0"], [1, 2, 3], "BA"),  # 0 is no option's text, so they are indices
        ([1, 30], [1, 2, 30], "AC"),
        (["1", "3"], ["x", "y", "z"], "AC"),  # counted from 1
        (["2"], {"text": ["x", "y"], "label": ["1", "2"]}, "2"),
    ],
)
def test_the_whole_set_decides_how_a_number_is_meant(answers, options, right):
    rows = [prompt(answer, choices=options) for answer in answers]
    with scorer("choice", workers=0) as running:
        running.check(rows)
        for row, label in zip(rows, right, strict=True):
            assert values(run(running, group([f"Answer: {label}"], row))) == [1]


@pytest.mark.parametrize(
    ("answer", "message"),
    [("E", "options are A, B, C"), (7, "options are"), ("1", "B as an index, but option A")],
)
def test_reference_that_names_no_option_or_two_stops_the_run(answer, message):
    with pytest.raises(RewardError, match=f"line 7.*{message}"):
        score("choice", ["A"], prompt(answer, choices=["1", "2", "3"]), workers=0)
