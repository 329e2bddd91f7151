"""A function's hash changes with what it does, and with nothing else."""

import itertools
import subprocess
import sys
from functools import partial

import pytest

from baton.config.callables import load_callable
from baton.config.code_hash import code_hash

FILES = {
    "reward.py": '''
"""A reward."""
import time
import helpers
from package.inner import deep

STARTED = time.time()
CHECKS, WEIGHTS, BONUS = {}, {"a": 1}, 0
WEIGHTS["b"] = 2
WEIGHTS.update(c=3)
STEPS = 10

def register(check):
    CHECKS[check.__name__] = check
    return check

@register
def short(text):
    return len(text) < 4

def set_up():
    global BONUS
    BONUS = 5

set_up()

def score(response):
    """Its score."""
    from late import LATE
    return helpers.half(CHECKS["short"](response) * WEIGHTS["a"]) + deep() + BONUS + LATE + STARTED

def unused():
    return 6

if __name__ == "__main__":
    WEIGHTS["steps"] = 7
''',
    "helpers.py": "def half(x):\n    return x / 8",
    "late.py": "LATE = 9",
    "package/__init__.py": "",
    "package/inner.py": "from .deeper import DEPTH\ndef deep(): return DEPTH\n"
    "def other(): return 11",
    "package/deeper.py": "DEPTH = 12",
}


def written(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    return f"{folder}/reward.py:score"


@pytest.mark.parametrize("old", ['"a": 1', '"b"] = 2', "c=3", "< 4", "= 5", "/ 8", "= 9", "= 12"])
def test_edit_that_the_function_reaches_is_noticed(tmp_path, old):
    assert code_hash(written(tmp_path / "a")) != code_hash(written(tmp_path / "b", old, f"{old}0"))


@pytest.mark.parametrize("old", ["A reward.", "Its score.", "= 10", "return 6", "= 7", "return 11"])
def test_other_edits_and_moves_are_not(tmp_path, old):
    assert code_hash(written(tmp_path / "a")) == code_hash(written(tmp_path / "b", old, f"{old}0"))


def test_function_is_the_same_by_name_and_from_python(tmp_path):
    name = written(tmp_path)
    assert code_hash(load_callable(name, "reward.function")) == code_hash(name)


def in_notebook(text):
    names = {"__name__": "notebook"}
    exec(text, names)
    return names["score"]


CELL = """
import re
WEIGHTS, PATTERN, seen, calls = {"a": 1}, re.compile("2"), [], 0
class Rule:
    def __init__(self): self.limit, self.count = 3, 0
    def check(self, text):
        self.count += 1
        return len(text) < self.limit + 4
rule = Rule()
def score(response, bonus=5):
    global calls
    calls += 1
    seen.append(response)
    return WEIGHTS["a"] * bool(PATTERN.search(response)) + rule.check(response) + bonus + 6
"""


def test_notebooks_function_counts_with_its_values_but_not_its_state():
    score = in_notebook(CELL)
    before = code_hash(score)
    score("text")
    assert code_hash(score) == before == code_hash(in_notebook(f"\n\n{CELL}"))
    edits = ['"a": 1', '("2', "= 3", "+ 4", "=5", "+ 6"]
    found = {code_hash(in_notebook(CELL.replace(old, f"{old}0"))) for old in edits}
    assert len(found | {before}) == len(edits) + 1


def test_closures_and_partials_differ_by_their_values():
    def make(weight):
        counter = itertools.count()
        return lambda response: weight * next(counter)

    assert code_hash(make(1)) == code_hash(make(1)) != code_hash(make(2))
    assert code_hash(partial(make, 1)) == code_hash(partial(make, 1)) != code_hash(partial(make, 2))


def test_scripts_hash_is_the_same_in_each_process_and_for_any_length(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import argparse, sys\nfrom baton.config.code_hash import code_hash\n"
        "WORDS, args = {'a', 'b', 'c'}, argparse.Namespace(weight=sys.argv[1], steps=sys.argv[2])\n"
        "def score(text, args): return (text in {'e', 'f', 'g'}) + (text in WORDS) * args.weight\n"
        "print(code_hash(lambda text: score(text, args)))"
    )
    first, longer, other = (
        subprocess.check_output([sys.executable, script, *words]) for words in ("11", "12", "21")
    )
    assert first == longer != other
