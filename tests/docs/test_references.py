"""What the pages point to exists: files, headings, config keys, make targets and extras."""

import os
import re
import tomllib
from urllib.parse import urlsplit

import injection
import pytest

from .pages import PAGES, ROOT, anchors, fences, spans

KEYS = injection.config_fields()
each_page = pytest.mark.parametrize("page", PAGES)
# They look like keys of baton's.
OF_OTHERS = {
    "docs/verl.md": {
        *("data.custom_cls", "data.reward_fn_key", "data.seed"),
        "critic.model.path",
        "data.val_files",
        "reward.timeout",
        "rollout.n",
        "rollout.name",
    },
    "docs/data.md": {"data.custom_cls", "reward_model.ground_truth", "train.parquet"},
}


def links(page):
    """Each relative link as a path from the root, with its anchor."""
    for span in spans(page, "link_open", "image"):
        url = urlsplit(span.attrs.get("href") or span.attrs["src"])
        if not url.scheme:
            path = (ROOT / page).parent / url.path if url.path else ROOT / page
            yield os.path.relpath(path, ROOT), url.fragment


def code(page):
    return [each.content for each in (*spans(page, "code_inline"), *fences(page))]


@each_page
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not (ROOT / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = ["README.md"]
    for page in reached:
        reached += {path for path, _ in links(page) if path in PAGES} - set(reached)
    assert sorted(reached) == PAGES


@each_page
def test_config_keys_exist(page):
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    pattern = rf"(?:^|[ '])((?:{sections})\.(?!(?:py|yaml|jsonl?|safetensors)\b)\w[\w.]*)"
    named = {
        key for span in spans(page, "code_inline") for key in re.findall(pattern, span.content)
    }
    unknown = {key for key in named if ".".join(key.split(".")[:2]) not in KEYS}
    unknown = {key for key in unknown if not re.match(r"verl\.(tools|trainer|utils)\.", key)}
    assert unknown - OF_OTHERS.get(page, set()) == set()


@each_page
def test_make_targets_and_extras_exist(page):
    text = "\n".join(code(page))
    phony = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([\w-]+)", text, re.MULTILINE)) <= set(" ".join(phony).split())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.findall(r"(?:\.|baton-rl)\[([\w,]+)\]", text)
    assert {e for some in extras for e in some.split(",")} <= set(project["optional-dependencies"])


@each_page
def test_tests_that_a_cpu_skips_are_not_cited_as_run(page):
    for paragraph in (ROOT / page).read_text().split("\n\n"):
        for name in re.findall(r"`(tests/[\w/]+\.py)`", paragraph):
            assert "pytestmark = pytest.mark.gpu" not in (ROOT / name).read_text() or (
                "skipped" in paragraph
            )
