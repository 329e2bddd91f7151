"""What `baton report` reads, keeps and refuses. tests/runs/test_report_page.py opens the page."""

import json
import math
import os
import shutil
import subprocess
import sys
import tracemalloc
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reports import (
    TOKENIZER,
    command,
    groups,
    ids,
    line,
    report,
    responses,
    runs_in,
    text,
    write_lines,
    write_run,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.report import page as document
from baton.report.responses import MOST_TOKENS, Vocabulary
from baton.report.sample import spread

STORED = Path(__file__).parents[1] / "stored/format-1/run"
VOCABULARY = Vocabulary(TOKENIZER.backend_tokenizer)


def step_of(rows, size=2, response="ok"):
    return [line(row, sample, response) for row in rows for sample in range(size)]


def test_command_imports_no_model_library(tmp_path):
    code = (
        "import sys; from baton.cli.commands import app; app(standalone_mode=False); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    arguments = ["report", STORED, "--output", tmp_path / "new/page.html"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert len(responses(runs_in(tmp_path / "new/page.html")[0])) == 16


@pytest.mark.parametrize("lacks", [["model"], ["checkpoints"], ["model", "checkpoints"]])
def test_older_folder_is_shaded_while_it_holds_any_tokenizer(tmp_path, lacks):
    folder = shutil.copytree(STORED, tmp_path / "run", ignore=lambda *_: lacks)
    done, [run] = command(folder), runs_in(folder / "report.html")
    is_bare = len(lacks) == 2
    assert {"tokens" in response["turns"][0] for response in responses(run)} == {not is_bare}
    assert ("no readable tokenizer.json" in done.stderr) == is_bare == bool(run["notes"])
    first = json.loads((folder / "rollouts/step_1.jsonl").read_text().splitlines()[0])
    shown = next(response for response in responses(run) if response["id"] == first["id"])
    assert text(shown["turns"][0]) == first["response"]


def test_wrong_tokenizer_changes_no_text(tmp_path):
    [run] = runs_in(report(write_run(tmp_path, [[line(response_ids=ids("no"))]])))
    assert responses(run)[0]["turns"] == [{"role": "assistant", "text": "ok"}]
    assert "does not give back the text of 1 of 1" in run["notes"][0]


def test_tokens_that_share_a_character_share_their_log_probability(tmp_path):
    [run] = runs_in(report(write_run(tmp_path, [[line(response="ab€ ")]])))
    [turn] = responses(run)[0]["turns"]
    assert (turn["tokens"], turn["surprisals"]) == (["ab", "€", " "], [0, 600, 400])


@given(st.lists(st.integers(0, 270), max_size=40))
def test_pieces_of_any_ids_join_to_their_text(tokens):
    pieces = list(VOCABULARY.pieces(tokens))
    assert "".join(piece for piece, _ in pieces) == VOCABULARY.text(tokens)
    assert sum(count for _, count in pieces) == len(tokens)


def test_pieces_keep_the_spaces_that_a_tokenizer_drops_at_a_start():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1, "s": 2}, "s"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces = Vocabulary(tokenizer).pieces([1, 2, 1])
    assert [piece for piece, _ in pieces] == [" cat", "s", " cat"]


def test_live_run_shows_its_whole_steps_and_no_complaint(tmp_path):
    write_run(tmp_path, [step_of([0]), step_of([1]), step_of([2])])
    for name in ("metrics.jsonl", "rollouts/step_3.jsonl", "rollouts/step_2.jsonl"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 9)
    [run] = runs_in(report(tmp_path))
    assert (run["step"], run["finished"], run["notes"]) == (2, False, [])
    assert [response["id"] for response in responses(run)] == ["0-0-1", "0-0-0", "0-1-0"]


@pytest.mark.parametrize("junk", [b'{"step": 2, "rew', b"[1]", b"\xff\x00", b'{"step": null}'])
def test_damaged_lines_are_left_out_and_named(tmp_path, junk):
    write_run(tmp_path, [step_of([0]), step_of([1])])
    for name in ("metrics.jsonl", "rollouts/step_2.jsonl"):
        first, second = (tmp_path / name).read_bytes().splitlines()
        (tmp_path / name).write_bytes(b"\n".join([first, junk, second, b""]))
    [run] = runs_in(report(tmp_path))
    assert (run["series"]["reward/mean"]["y"], len(responses(run))) == ([0.1, 0.2], 4)
    assert "line 2 of metrics.jsonl" in run["notes"][0] and "step_2.jsonl" in run["notes"][1]


def test_numbers_that_are_not_finite_are_gaps(tmp_path):
    values = [1.5, None, math.inf, math.nan, 2]
    metrics = [{"step": step, "loss": value} for step, value in enumerate(values, 1)]
    odd = line(logprobs=[-math.inf, math.nan], advantage=math.nan, reward_extras={"x": math.inf})
    [run] = runs_in(report(write_run(tmp_path, [[odd]], metrics, {"clip": math.inf})))
    loss, [response] = run["series"]["loss"], responses(run)
    assert (loss["y"], loss["gaps"], loss["first_gap"]) == ([1.5, None, None, None, 2], 3, 2)
    assert (response["turns"][0]["surprisals"], response["advantage"]) == ([None, None], None)


def test_no_secret_of_an_older_config_reaches_the_page(tmp_path):
    config = {"judge": {"api_key": "hunter2hunter2", "url": "http://me:swordfish@localhost/v1"}}
    failed = line(reward=None, reward_error=f"No answer from {config['judge']['url']}")
    page = report(write_run(tmp_path, [[failed]], config=config)).read_text()
    assert "judge.api_key" in page and "hunter2" not in page and "swordfish" not in page


def test_large_run_gives_an_even_sample_within_the_bounds(tmp_path, monkeypatch):
    """A fortieth of the real room, for 2,000 steps of 512 responses in 1.3 GB of linked files."""
    assert document.RESPONSE_BYTES + document.METRIC_BYTES + 1_000_000 < 20_000_000
    monkeypatch.setattr(document, "RESPONSE_BYTES", room := document.RESPONSE_BYTES // 40)
    monkeypatch.setattr(document, "METRIC_BYTES", metric_room := document.METRIC_BYTES // 40)
    metrics = [
        {"step": step, "lag/max": 99 * (step == 1234)} | {f"m{n}": step / 7 for n in range(20)}
        for step in range(1, 2001)
    ]
    steps = [step_of(range(64 * n, 64 * n + 64), 8, "word " * 12) for n in range(3)]
    folder = write_run(tmp_path / "run", steps, metrics) / "rollouts"
    for step in range(4, 2001):
        (folder / f"step_{step}.jsonl").hardlink_to(folder / f"step_{step % 3 + 1}.jsonl")
    frame = report(write_run(tmp_path / "empty", [])).stat().st_size
    tracemalloc.start()
    try:
        page = report(folder.parent)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert room * 0.9 < page.stat().st_size - frame < room + metric_room and peak < 20e6
    [run] = runs_in(page)
    kept = [step["step"] for step in run["training"]["steps"]]
    assert (kept[0], kept[-1], run["training"]["size"]) == (1, 2000, 2000)
    assert max(b - a for a, b in pairwise(kept)) <= 125
    assert len({group["row"] for group in groups(run)}) <= 6  # the same prompts, early and late
    assert max(run["series"]["lag/max"]["y"]) == 99 and "mean of" in run["notes"][0]


@pytest.mark.parametrize("is_rewritten", [False, True], ids=["as written", "in another order"])
def test_share_is_told_from_a_whole_step_and_its_extremes_from_its_sample(tmp_path, is_rewritten):
    def kept(row, reason):
        first = {} if is_rewritten else {"id": "", "group": "", "kept_as": reason}
        return [first | each | {"kept_as": reason} for each in step_of([row])]

    def other_order(lines):
        return [dict(sorted(each.items())) for each in lines] if is_rewritten else lines

    steps = [step_of([0, 1]), other_order(kept(0, "worst") + kept(1, "sample") + kept(2, "best"))]
    metrics = [{"step": step, "response/count": n} for step, n in enumerate([4, 20, 20], 1)]
    [run] = runs_in(report(write_run(tmp_path, steps, metrics)))
    whole, part = run["training"]["steps"]
    assert (run["training"]["size"], run["training"]["files"]) == (3, 2)
    assert "stored" not in whole and (part["stored"], part["sampled"]) == (6, 20)
    assert [group.get("extreme") for group in part["groups"]] == ["worst", None, "best"]


def test_large_group_keeps_its_best_and_worst_and_long_text_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "RESPONSE_BYTES", 400_000)
    long = line(1, response="A" + "x" * MOST_TOKENS * 2 + "Z", prompt="P" + "x" * 10**5 + "Q")
    [run] = runs_in(report(write_run(tmp_path, [[*step_of([0], 500), long]])))
    many, single = groups(run)
    rewards = [response["reward"] for response in many["responses"]]
    assert (rewards[0], rewards[-1], many["size"], many["mean"]) == (499, 0, 500, 249.5)
    assert len(rewards) < 500
    for turn, ends in [(single["responses"][0]["turns"][0], "AZ"), (single["prompt"][0], "PQ")]:
        assert text(turn)[0] + text(turn)[-1] == ends and "the report leaves out" in text(turn)


def test_group_without_room_and_missing_files_are_named(tmp_path, monkeypatch):
    write_run(tmp_path, [step_of([0])])
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "config.yaml").write_text("a: [")
    [run] = runs_in(report(tmp_path))
    assert len(responses(run)) == 2
    assert "config.yaml is missing or damaged" in run["notes"][0]
    assert "no metrics.jsonl" in run["notes"][1]
    monkeypatch.setattr(document, "RESPONSE_BYTES", 100)
    assert "Report on fewer runs" in command(tmp_path).stderr


def test_edited_config_costs_only_the_warnings(tmp_path):
    [run] = runs_in(report(write_run(tmp_path, [step_of([0])], config={"train": {"steps": "9"}})))
    assert (run["step"], "wrong type" in run["notes"][0]) == (1, True)


def test_episode_shows_all_that_the_model_was_given(tmp_path):
    parts = ["one", '</s>t:say \\"hi\\"</s>a:', "two", "<s>u:anew</s>a:", "three", "?", "four"]
    mask = [1 - n % 2 for n, part in enumerate(parts) for _ in ids(part)]
    said = [{"role": "assistant", "content": part} for part in parts[::2]]
    spans = list(pairwise(accumulate((len(ids(part)) for part in parts), initial=0)))
    episode = line(response="".join(parts), response_mask=mask) | {
        "response": "\n".join(parts[::2]),
        "messages": [said[0], {"role": "tool", "content": 'say "hi"'}, *said[1:]],
        "message_spans": [spans[n] for n in (0, 1, 2, 4, 6)],
        "restarts": [spans[3][0]],
    }
    turns = responses(runs_in(report(write_run(tmp_path, [[episode]])))[0])[0]["turns"]
    assert [turn.get("before", "") + text(turn) + turn.get("after", "") for turn in turns] == parts
    assert [turn["role"] for turn in turns[1::2]] == ["tool", "new sequence", "context"]


def test_many_short_lines_leave_a_long_one_whole(tmp_path):
    metrics = [{"step": step, "loss": 1 / step} for step in range(1, 2001)]
    metrics[-1] |= {f"val/{n}/loss": 1 for n in range(3000)}
    [run] = runs_in(report(write_run(tmp_path, [], metrics)))
    assert (len(run["series"]["loss"]["x"]), run["notes"]) == (2000, [])


@given(st.integers(0, 200))
def test_spread_visits_each_place_once(count):
    assert sorted(spread(count)) == list(range(count))


def test_runs_are_named_by_what_tells_them_apart(tmp_path):
    folders = [write_run(tmp_path / name, []) for name in ("a/run", "b/run", "c/other")]
    names = [run["name"] for run in runs_in(report(*folders, folders[0]))]
    assert names == ["a/run", "b/run", "other"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["runs"], "Try: baton report runs/one"),
        (["runs/one/metrics.jsonl"], "Try: baton report runs/one"),
        (["runs/one", "empty"], "empty is not a run folder"),
        (["foreign"], "run.json is damaged, or is not baton's"),
        (["newer"], "Upgrade baton"),
        (["runs/one", "--output", "runs/one/config.yaml"], "ends in .html"),
        (["runs/one", "--output", "runs/one/run.json/page.html"], "Set another --output"),
    ],
)
def test_mistakes_are_explained(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/one", [])
    Path("empty").mkdir()
    write_lines(Path("foreign/run.json"), [{"name": "mine"}])
    write_lines(Path("newer/run.json"), [{"format": 2, "baton": "9"}])
    done = command(*arguments)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.rglob("*.html"))


# The frame of the first release's page, which later ones must go on replacing.
RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'sha256-x'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>run · baton</title>
<link rel="icon" href="data:image/svg+xml,%3Csvg%3E%3C/svg%3E">
<style>main > * { margin-top: 20px; }</style>
</head>
<body>
<noscript>This report needs JavaScript. It makes no network request.</noscript>
<script id="data" type="application/json">{"version":"0.1.0","made":1,"runs":[]}</script>
<script>"use strict";
0 < 1;
</script>
</body>
</html>
"""
OWN_FILES = {
    "a page": lambda path: path.write_text("<!doctype html><title>Notes · baton</title>"),
    "no text": lambda path: path.write_bytes(b"\xff\x00"),
    "empty": Path.touch,
    "an edited report": lambda path: path.write_text(
        RELEASED_PAGE.replace("</body>", "<p>Mine</p><script></script>\n</body>")
    ),
    "a pipe": os.mkfifo,
    "a link": lambda path: path.symlink_to("config.yaml"),
    "a broken link": lambda path: path.symlink_to("gone.html"),
}


@pytest.mark.parametrize("make", OWN_FILES.values(), ids=OWN_FILES)
def test_only_a_report_is_replaced(tmp_path, make):
    def files():
        return {p: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in tmp_path.rglob("*")}

    make(page := write_run(tmp_path, []) / "report.html")
    before = files()
    for output in (None, tmp_path, page, tmp_path / "new/../report.html"):
        done = command(tmp_path, *(["--output", output] if output else []))
        assert (done.exit_code, "is not a report" in done.stderr) == (2, True), done.stderr
    assert files() == before


def test_file_that_appears_while_the_runs_are_read_is_kept(tmp_path, monkeypatch):
    def read_run(folder, read=document.read_run):
        (folder / "report.html").write_text("mine")
        return read(folder)

    monkeypatch.setattr(document, "read_run", read_run)
    assert command(write_run(tmp_path, [])).exit_code == 2
    assert (tmp_path / "report.html").read_text() == "mine" and not list(tmp_path.glob(".*"))


def test_report_of_any_release_is_replaced_and_nothing_beside_it(tmp_path):
    folder, page = write_run(tmp_path / "run", [step_of([0])]), tmp_path / "kept.html"
    page.write_text(RELEASED_PAGE)
    page.chmod(0o600)
    (folder / "report.html").symlink_to(page)
    (beside := folder / ".report.html.partial").write_text("mine")
    for _ in ("the released one", "this one"):
        assert report(folder).is_symlink() and len(runs_in(page)) == 1
    assert (beside.read_text(), page.stat().st_mode & 0o777) == ("mine", 0o600)


def test_thumbnails_count_towards_the_pages_room(tmp_path, monkeypatch):
    def pictured(row):
        digests = [f"{row:030}{n:02}" for n in range(8)]
        parts = [
            {"type": "image", "image": {"digest": d, "width": 9, "height": 9}} for d in digests
        ]
        for digest in digests:
            (folder / f"{digest}.jpg").write_bytes(b"\xff\xd8" + bytes(3000) + b"\xff\xd9")
        return line(row) | {"prompt": [{"role": "user", "content": parts}]}

    (folder := tmp_path / "thumbnails/step_1").mkdir(parents=True)
    monkeypatch.setattr("baton.report.page.RESPONSE_BYTES", 240_000)
    [run] = runs_in(report(write_run(tmp_path, [list(map(pictured, range(40)))])))
    held = len(json.dumps([run["training"], run["thumbnails"]], separators=(",", ":")))
    assert 200_000 < held < 240_000 and len(run["thumbnails"]) == 4 * len(groups(run))
    assert any("images are shown only by their size" in note for note in run["notes"])
