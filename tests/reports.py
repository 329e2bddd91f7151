"""Run folders with chosen texts, and what a report holds of them."""

import json
import re

import tiny
import yaml
from typer.testing import CliRunner

from baton.cli.commands import app

TOKENIZER = tiny.tokenizer()


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def line(row=0, sample=0, response="ok", prompt=None, **changes):
    """The nth token has the log-probability -n / 10."""
    tokens, prompt = ids(response), f"Say {row}." if prompt is None else prompt
    return {
        "id": f"0-{row}-{sample}",
        "group": f"0-{row}",
        "prompt": prompt,
        "response": response,
        "reward": float(sample),
        "reward_extras": {},
        "reward_error": None,
        "advantage": 0.0,
        "stop_reason": "stop",
        "prompt_ids": ids(f"u:{prompt}"),
        "response_ids": tokens,
        "response_mask": [1] * len(tokens),
        "logprobs": [-n / 10 for n in range(len(tokens))],
        "policy_versions": [0] * len(tokens),
    } | changes


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))


def write_run(folder, steps, metrics=None, config=None):
    """`steps` has the lines of each step's responses."""
    plain = [{"step": step, "reward/mean": step / 10} for step in range(1, len(steps) + 1)]
    write_lines(folder / "metrics.jsonl", plain if metrics is None else metrics)
    write_lines(folder / "run.json", [{"format": 1, "baton": "0.1.0", "settings": {}}])
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"train": {"steps": 9}}))
    TOKENIZER.backend_tokenizer.save(str(folder / "tokenizer.json"))
    for step, lines in enumerate(steps, 1):
        write_lines(folder / f"rollouts/step_{step}.jsonl", lines)
    return folder


def command(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def report(*folders):
    done = command(*folders)
    assert done.exit_code == 0, done.output
    return folders[0] / "report.html"


def runs_in(page):
    found = re.search(r'type="application/json">(.*?)</script>', page.read_text(), re.DOTALL)
    return json.loads(found[1])["runs"]


def groups(run, kind="training"):
    return [group for step in run[kind]["steps"] for group in step["groups"]]


def responses(run, kind="training"):
    return [response for group in groups(run, kind) for response in group["responses"]]


def text(turn):
    return turn["text"] if "text" in turn else "".join(turn["tokens"])
