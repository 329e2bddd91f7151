"""A function's hash changes with what it does, and with nothing else."""

import subprocess
import sys

import pytest

from baton.support.callables import load_callable
from baton.user_code import UserCode, changed_parts

FILES = {
    "reward.py": '''
"""A reward."""
import importlib, sys, time
from pathlib import Path
sys.path.insert(0, str(Path(__file__).parent / "lib"))
import helpers
import package.checks
from helpers import CHECKS, configure, register
from in_lib import LIB
from package.inner import deep

STARTED = time.time()
API_KEY = "sk-1"
TABLE = [{"a": 1}]
for row in TABLE:
    row["b"] = 2
configure(3)
STEPS = dict(steps=10)

@register("short")
def short(text):
    return len(text) < 4

class Base: ...
class Derived(Base):
    weight = 5

def score(response):
    """Its score."""
    late = importlib.import_module("late").LATE + Base.__subclasses__()[0].weight + len(API_KEY)
    return helpers.half(CHECKS["short"](response) * TABLE[0]["b"]) + deep() + late + LIB + STARTED

def unused():
    return 6

if __name__ == "__main__":
    TABLE.append(7)
''',
    "helpers.py": "CHECKS = {}\ndef register(name): return lambda f: CHECKS.setdefault(name, f)\n"
    "def configure(n): CHECKS['n'] = n\ndef half(x): return x / 8",
    "late.py": "LATE = 9",
    "lib/in_lib.py": "LIB = 13",
    "package/__init__.py": "from helpers import configure\nconfigure(14)",
    "package/checks.py": "from helpers import register\n@register('x')\ndef x(text): return 15",
    "package/inner.py": "from .deeper import DEPTH\ndef deep(): return DEPTH\ndef no(): return 11",
    "package/deeper.py": "DEPTH = 12",
}


def differ(first, second):
    return changed_parts(UserCode().of_functions(first), UserCode().of_functions(second))


def written(folder, old=""):
    """With a 0 after `old`."""
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, f"{old}0") if old else text)
    return f"{folder}/reward.py:score"


@pytest.mark.parametrize(
    "old", ['"a": 1', '"] = 2', "e(3", "< 4", "= 5", "/ 8", "= 9", "= 12", "= 13", "(14", "n 15"]
)
def test_edit_that_the_function_reaches_is_noticed(tmp_path, old):
    (file,) = (name.rpartition("/")[2] for name, text in FILES.items() if old in text)
    assert differ(written(tmp_path / "a"), written(tmp_path / "b", old)) == [file]


@pytest.mark.parametrize("old", ["A reward.", "Its score.", "=10", "n 6", "d(7", "n 11", "sk-1"])
def test_other_edits_and_moves_are_not(tmp_path, old):
    assert not differ(written(tmp_path / "a"), written(tmp_path / "b", old))


def test_function_is_the_same_by_name_and_from_python(tmp_path):
    name = written(tmp_path)
    before = UserCode().of_functions(name)
    assert not changed_parts(before, UserCode().of_functions(load_callable(name, "key")))


def in_notebook(text):
    names = {"__name__": "notebook"}
    exec(text, names)
    return names["score"]


CELL = """
import decimal, enum, re
import numpy as np
WEIGHTS, FIND, cache, calls = {"a": 1, "train.steps": 90}, re.compile("2").search, {}, 0
API_KEY, URL, FILE = "sk-91", "http://localhost:92", "/run/93/words.txt"
ARRAY, EXACT, KIND = np.arange(200) * 7, decimal.Decimal(8), enum.Enum("Kind", "k9 k90").k9
class Rule:
    _BONUS = 11
    def __init__(self): self.limit, self.count = 3, 0
    @staticmethod
    def static(): return 12
    @property
    def more(self): return 13
    def check(self, text):
        self.count += 1
        return len(text) < self.limit + 4 + self._BONUS + self.static() + self.more
rule = Rule()
def remember(text): cache[text] = 1
def score(response, bonus=5):
    global calls
    calls += 1
    remember(response)
    out = [len(cache), API_KEY, URL, FILE, ARRAY, EXACT, KIND]
    out.append(WEIGHTS["a"] * bool(FIND(response)) + rule.check(response) + bonus + 6)
    return out
"""


@pytest.mark.parametrize(
    "old", ['"a": 1', '("2', "= 3", "+ 4", "=5", "+ 6", "* 7", "l(8", ".k9", "= 11", "n 12", "n 13"]
)
def test_notebooks_function_counts_with_its_values(old):
    assert differ(in_notebook(CELL), in_notebook(CELL.replace(old, f"{old}0")))


@pytest.mark.parametrize("old", [": 90", "sk-91", ":92", "/93"])
def test_but_not_with_its_state_secrets_or_places(old):
    used = in_notebook("\n" + CELL.replace(old, f"{old}0"))
    used("text")
    assert not differ(in_notebook(CELL), used)


def test_values_without_end_are_cut_short():
    deep = cycle = []
    cycle.append(cycle)
    for _ in range(2000):
        deep = [deep]
    assert not differ(*[lambda: (deep, cycle)] * 2)


def test_scripts_arguments_count_but_not_its_length_or_start(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import argparse, time\nfrom baton.user_code import UserCode\n"
        "def score(text): return (text in {'a', 'b', 'c'}) * args.weight + START\n"
        "if __name__ == '__main__':\n"
        "    START = time.time()\n"
        "    for weight, steps in ('11', '12', '21'):\n"
        "        args = argparse.Namespace(weight=weight, steps=steps)\n"
        "        print(UserCode().of_functions([score, lambda text: score(text)]))"
    )
    first, again = (subprocess.check_output([sys.executable, script]) for _ in range(2))
    lines = first.splitlines()
    assert first == again and lines[0] == lines[1] != lines[2]
