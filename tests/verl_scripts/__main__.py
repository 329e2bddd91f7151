"""Translate each list of verl's arguments, plan it at its full size, and train a step, cut down."""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from pathlib import Path

import published
from transformers.utils import logging
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.compat.keys import ROLLOUT
from baton.compat.translate import translate
from baton.config import load_config
from baton.errors import ConfigError
from verl_scripts.cutting import Script

LEAST_TRANSLATED = 0.9
MOST_GAP = 1e-3  # baton's own limit in float32
LEAST_CHANGE = 1e-10  # of a weight: one that starts at 0 would show a step of any size
NEEDS = """This check needs the arguments of verl's scripts, which are not part of baton:

    make test-verl-scripts SCRIPTS=path/to/verl-example-args.json

The file maps each script's name to the list that it passes to verl.trainer.main_ppo:

    {"run.sh": ["actor_rollout_ref.model.path=Qwen/Qwen3-8B", "data.train_files=gsm8k.parquet"]}
"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="make test-verl-scripts", description=__doc__)
    parser.add_argument("scripts", nargs="?", type=Path, help="a JSON file of lists, by name")
    parser.add_argument("--only", default="", help="a pattern of the names to check")
    parser.add_argument("--engine", default="hf", help="in place of each rollout.name")
    parser.add_argument("--no-ray", action="store_true", help="run every list on one worker")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which then stay")
    options = parser.parse_args(argv)
    scripts = {n: each for n, each in read(options.scripts).items() if re.search(options.only, n)}
    if not scripts:
        sys.exit(f"No name in {options.scripts} matches {options.only!r}.")
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).resolve()
        results = check(scripts, root, options.engine, with_ray=not options.no_ray)
    refused, failed = results.count("refused"), results.count("FAILED")
    translated = len(results) - refused
    print(f"\n{translated} of {len(results)} translate, and {translated - failed} of those train.")
    if is_short := translated < LEAST_TRANSLATED * len(results):
        print(f"At least {LEAST_TRANSLATED:.0%} must translate.")
    return int(is_short or failed > 0)


def read(file: Path | None) -> dict[str, list[str]]:
    if file is None:
        sys.exit(NEEDS)
    try:
        scripts = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {file}: {error}\n\n{NEEDS}")
    lists = scripts.values() if isinstance(scripts, dict) else [None]
    if not all(isinstance(each, list) and all(isinstance(a, str) for a in each) for each in lists):
        sys.exit(f"{file} is not a mapping of names to lists of strings.\n\n{NEEDS}")
    return scripts


def check(scripts: dict[str, list[str]], root: Path, engine: str, with_ray: bool) -> list[str]:
    """Prints a row for each script. Two workers run each family once along each axis."""
    results, split, width = [], set(), max(map(len, scripts))
    print(
        f"{'Script':{width}}  {'Result':7}  {'Model':20}  {'Layout':10}  Gradient  Gap      Seconds"
    )
    for number, (name, arguments) in enumerate(scripts.items()):
        result, row, start = "trained", "", time.monotonic()
        try:
            if reason := refusal(arguments):
                result, row = "refused", _indented(reason)
            else:
                script, folder = Script(arguments), root / str(number)
                model = script.kind + ", images" * script.has_images
                axes = [axis for axis in script.axes * with_ray if (model, axis) not in split]
                axis = next(iter(axes), None)
                split.add((model, axis))
                row = f"{model:20}  "
                remark = plan(script.whole(folder / "whole", root / "models"), folder / "whole")
                row += train(
                    script.cut(folder / "cut", root / "models", axis, engine), folder / "cut"
                )
                row += f"{time.monotonic() - start:9.1f}{remark}"
        except (AssertionError, LookupError) as error:
            result, row = "FAILED", row + _indented(f"{type(error).__name__}: {error}")
        except Exception:
            result, row = "FAILED", row + _indented(traceback.format_exc())
        print(f"{name:{width}}  {result:7}  {row}", flush=True)
        results.append(result)
    return results


def refusal(arguments: list[str]) -> str | None:
    """Why the list, at its full size, makes no config of baton's."""
    try:
        translate(arguments).config()
    except ConfigError as error:
        return str(error)
    return None


def command(arguments: list[str], folder: Path) -> str | None:
    """Run `baton verl`. Gives what it said, if it failed."""
    with chdir(folder):
        done = CliRunner().invoke(app, ["verl", *arguments], catch_exceptions=False)
    (folder / "output.txt").write_text(done.output)
    return re.sub(r"(?m)^(not needed|note:).*\n", "", done.output) if done.exit_code else None


def plan(arguments: list[str], folder: Path) -> str:
    """Assert that a dry run passes. If it does only with another sampler, gives the reason."""
    failure = command(["--dry-run", *arguments], folder)
    if of_engine := re.search(r"(?m)^error: (.* rollout\.engine is .*)", failure or ""):
        failure = command(["--dry-run", *arguments, f"{ROLLOUT}.name=hf"], folder)
    assert failure is None, f"At its full size:\n{failure}"
    return _indented(f"Not with its own engine. {of_engine[1]}") if of_engine else ""


def train(arguments: list[str], folder: Path) -> str:
    """Assert that the command makes a real step, and describe that."""
    failure = command(arguments, folder)
    assert failure is None, failure
    run = folder / "run"
    step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    config = load_config(run / "config.yaml", command=translate(arguments).command)
    loss, gap = (
        ("loss", 0.0) if config.command == "sft" else ("policy/loss", step["logprob_gap/mean"])
    )
    assert step["step"] == 1 and math.isfinite(step[loss]), f"The loss is {step[loss]}."
    assert 0 < step["optim/grad_norm"] < math.inf, f"The gradient is {step['optim/grad_norm']}."
    assert not step["optim/skipped_updates"], "An update was skipped."
    assert gap < MOST_GAP, f"The sampler and the learner are {gap} apart."
    if config.algorithm.advantage == "gae":
        assert 0 < step["critic/grad_norm"] < math.inf, "The critic has no gradient."
    before, after = map(published.tensors, (Path(config.model.path), run / "model"))
    assert before.keys() == after.keys(), f"The export differs in {before.keys() ^ after.keys()}."
    moved = [name for name in before if (before[name] - after[name]).abs().max() > LEAST_CHANGE]
    assert moved, "No weight has changed."
    if config.model.train_tower:
        assert any(map(published.OF_TOWER.search, moved)), "The tower has not changed."
    cluster = config.cluster
    sizes = {
        axis: getattr(cluster, f"{axis}_parallel") for axis in ("tensor", "sequence", "expert")
    }
    axis = next((axis for axis, size in sizes.items() if size > 1), "data")
    layout = f"{axis} {cluster.trainers}" if cluster.trainers > 1 else "local"
    return f"{layout:10}  {step['optim/grad_norm']:<8.2g}  {gap:<7.1g}"


def _indented(text: str) -> str:
    return "".join(f"\n    {line.strip()}" for line in text.strip().splitlines())


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # each "GPU" is a CPU worker, in float32
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    sys.exit(main(sys.argv[1:]))
