import json
import subprocess
import sys

import pytest

from baton.errors import ConfigError
from baton.support.callables import callable_name, load_callable

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from reward_sibling import VALUE

@dataclass
class Result:
    value: int

def compute_score():
    return Result(VALUE).value
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # the docs' examples have one


def test_files_with_one_stem_each_get_their_own_siblings(tmp_path):
    for value in "12":
        (tmp_path / value).mkdir()
        (tmp_path / value / "reward.py").write_text(SOURCE)
        (tmp_path / value / "reward_sibling.py").write_text(f"VALUE = {value}")
    first = load_callable("1/reward.py", "key")
    second = load_callable("2/reward.py:compute_score", "key")
    assert (first(), second()) == (1, 2)
    assert load_callable(callable_name(first), "key") is first


def test_a_file_does_not_hide_the_module_it_is_named_after(tmp_path):
    (tmp_path / "colorsys.py").write_text("from colorsys import rgb_to_hls")
    assert callable_name(load_callable("colorsys.py:rgb_to_hls", "key")) == "colorsys:rgb_to_hls"


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("", "mien.py:f", "mien.py cannot be read.*Did you mean mine.py"),
        ("def brief(): ...", "mine.py:breif", "has no breif. Did you mean brief"),
        ("from os import walk\ndef a(): ...", "mine.py", "no compute_score.*functions are: a\\."),
        ("f = 3", "mine.py:f", "cannot be called"),
        ("import json\njson.loads('')", "mine.py:f", "mine.py, line 2: JSONDecodeError"),
        ("\ndef f(:", "mine.py:f", "mine.py, line 2: SyntaxError"),
        ("raise SystemExit(1)", "mine.py:f", "mine.py, line 1: SystemExit"),
        ("import not_installed", "mine:f", "mine.py, line 1: ModuleNotFoundError"),
        ("", "not_installed.sub:f", "there is no module not_installed"),
        ("", "json.loads", "Write file.py:name"),
    ],
)
def test_errors_give_the_setting_and_the_cause(tmp_path, source, name, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ConfigError, match=f"reward.function is {name}.*{message}"):
        load_callable(name, "reward.function")


def test_only_what_can_be_loaded_again_has_a_name():
    def closure(): ...

    assert callable_name(json.loads) == "json:loads"
    assert [callable_name(f) for f in (closure, lambda: 0, json.JSONDecoder().decode)] == [None] * 3


@pytest.mark.parametrize("guard", ["", "if __name__ == '__main__': "])
def test_a_script_is_named_only_if_loading_it_would_not_run_it(tmp_path, guard):
    script = tmp_path / "script.py"
    script.write_text(
        "from baton.support.callables import callable_name\n"
        f"def f(): ...\n{guard}print(callable_name(f))"
    )
    printed = subprocess.check_output([sys.executable, script], text=True).strip()
    assert printed == (f"{script}:f" if guard else "None")
