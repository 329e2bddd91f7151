"""Whole runs: what they show of their data, how long they are, and what a failure costs."""

import json
import zlib
from collections import Counter

import injection
import pandas as pd
import pytest

import baton

ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(7)]


@pytest.mark.parametrize(("epochs", "steps", "verls"), [(4, 7, 4), (None, 2, 1)])
def test_no_epoch_loses_its_last_rows(run, epochs, steps, verls):
    settings = {
        "data.train": pd.DataFrame(ROWS),
        "train.prompts_per_step": 4,
        "rollout.group_size": 2,
    }
    settings |= {"train.steps": None, "train.epochs": epochs}
    result = run(settings)
    assert len(result.metrics) == steps
    seen = Counter(line["prompt"] for n in range(steps) for line in result.rollouts(n + 1))
    assert (len(seen), min(seen.values())) == (7, 2 * (epochs or 1))
    assert len(run(settings | {"verl.drop_last": True}).metrics) == verls


@pytest.mark.parametrize("flags", [["--dry-run"], []])
def test_start_shows_the_first_prompt_and_the_columns_that_nothing_reads(
    model_path, tmp_path, flags
):
    row = {
        "question": "q\x1b",
        "choices": ["x", "y"],
        "answer": 1,
        "hint": "h",
        "Level": 2,
        "no": "",
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (tmp_path / "own.py").write_text("def level(level): return level")
    settings = [f"model.path={model_path}", f"data.train={tmp_path}/rows.jsonl", "reward.workers=0"]
    settings += [f"reward.function=[choice,{tmp_path}/own.py:level]", f"output_dir={tmp_path}/run"]
    done = injection.command("train", *settings, "rollout.max_response_tokens=2", *flags)
    assert done.exit_code == 0
    assert r"prompt '<s>u:q\x1b\n\nA. x\nB. y</s>a:'" in done.output
    assert "unread hint: " in done.output
    assert ("gives 3 on trial responses" in done.output) == bool(flags)


def brittle(response):
    kind = zlib.crc32(response.encode()) % 4
    return 1 / 0 if kind == 0 else (-1, 1, 1)[kind - 1]


def test_run_whose_reward_breaks_is_the_run_that_calls_those_responses_wrong(run):
    def sturdy(response):
        return -1 if zlib.crc32(response.encode()) % 4 == 0 else brittle(response)

    settings = {"train.prompts_per_step": 6, "data.val": ROWS, "eval.samples": 4}
    broken, whole = (run(settings | {"reward.function": each}) for each in (brittle, sturdy))
    assert sum(line.get("reward/failed", 0) for line in broken.metrics) > 0
    for key in ("reward/mean", "val/reward/mean", "val/pass@1", "policy/loss"):
        assert [line.get(key) for line in broken.metrics] == [
            line.get(key) for line in whole.metrics
        ]
    failed = [line for line in broken.rollouts() if line["reward_error"]]
    assert {(line["reward"], line["advantage"] is None) for line in failed} == {(-1, False)}
    with pytest.raises(baton.BatonError, match="8 of 8 rewards failed"):
        run({"reward.function": lambda response: 1 / 0, "reward.max_failure_rate": 1})
