import pytest

from baton.rewards.builtin import load_builtin
from baton.rewards.calls import read_one


@pytest.mark.parametrize(
    ("name", "alike", "other", "none"),
    [
        ("gsm8k", ["#### 1,200", "#### 5\n#### $1200.0"], "#### 12", "No idea."),
        ("math", [r"\boxed{\frac{1}{2}}", r"So $\dfrac12$."], r"\boxed{3}", "No idea."),
        ("exact", ["yes", " yes\n"], "Yes", " "),
    ],
)
def test_built_in_gives_the_answer_that_it_read(name, alike, other, none):
    def pred(response):
        return read_one(load_builtin(name)(response, "7")).pred

    assert pred(alike[0]) == pred(alike[1]) != pred(other)
    assert (bool(pred(other)), pred(none)) == (True, "")


def test_no_answer_differs_from_a_reward_that_gives_none():
    returned = [{}, {"pred": None}, {"pred": "[INVALID]"}, {"pred": 0}]
    assert [read_one({"score": 0} | each).pred for each in returned] == [None, "", "", "0"]
