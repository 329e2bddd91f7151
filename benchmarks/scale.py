"""What a step costs outside the model, in each kind of process, beside an earlier release.

It prints Markdown. docs/scale.md has the method.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product, starmap
from pathlib import Path

import psutil
from scale_meter import ALL, DRIVER, HERE, KINDS, MAPPED, STORE, Figures, TooLarge, measure
from scale_start import data_rows, worker_rows
from workloads import GSM8K, MODEL

RELEASE = "48c6fc3"
GROUP_SIZE = 16
LENGTHS = {"even": (8000, 8000), "uneven": (32000, 1000)}  # of a step's first response, and others
MEMORY_SHARE = 0.75  # of what is free at the start
NOISE = 1.1  # a cost for each token that has risen by less counts as level
RUN_STEPS = 500  # of which a few are made; the length decides the share that rollouts/ keeps
REWARD_WORK = 3_000_000


@dataclass(frozen=True)
class Case:
    runtime: str
    method: str
    lengths: str

    def __str__(self) -> str:
        return f"{self.runtime}-{self.method}-{self.lengths}"

    @property
    def default_sizes(self) -> tuple[list[float], list[float]]:
        """This tree's and the release's, in millions of tokens a step."""
        if str(self) == "ray-grpo-even":
            return [1, 10, 65], [1, 10]
        return [1, 10], [1]

    def prompts(self, millions: float) -> int:
        """512 at 65 million and even lengths. PPO's two updates need an even number."""
        return 2 * max(round(256 * millions / 65 * 8000 / LENGTHS[self.lengths][1]), 1)


CASES = {str(c): c for c in starmap(Case, product(["ray", "local"], ["grpo", "ppo"], LENGTHS))}


@dataclass(frozen=True)
class Bench:
    """What all runs share."""

    args: argparse.Namespace
    model: Path
    release: Path
    limit: float  # bytes, for all processes of a run

    def settings(self, case: Case, prompts: int) -> dict:
        questions = [json.loads(line)["question"] for line in GSM8K.read_text().splitlines()]
        rows = [{"prompt": f"{n}. {questions[n % len(questions)]}"} for n in range(prompts)]
        first, others = LENGTHS[case.lengths]
        on_ray = {
            "cluster.runtime": "ray",
            "cluster.colocate": False,
            "cluster.trainers": 2,
            "cluster.rollout_workers": self.args.rollout_workers,
        }
        return {
            **({"recipe": "ppo"} if case.method == "ppo" else {}),  # GRPO is the default
            "model.path": str(self.model),
            "data.train": rows,
            "reward.function": f"{HERE / 'scale_run.py'}:compute_score",
            "rollout.engine": f"{HERE / 'scale_stand_ins.py'}:Engine",
            "rollout.engine_kwargs": {"first": first, "others": others},
            "rollout.group_size": GROUP_SIZE,
            "rollout.max_response_tokens": first,
            "train.prompts_per_step": prompts,
            "train.steps": RUN_STEPS,
            **(on_ray if case.runtime == "ray" else {}),
            **{key: json.loads(value) for key, value in (s.split("=", 1) for s in self.args.set)},
        }

    def series(self, case: Case, sizes: Iterable[float], source: Path) -> dict[float, Figures]:
        """The figures at each size, up to the first that does not fit."""
        found: dict[float, Figures] = {}
        name = RELEASE if source == self.release else "this tree"
        for size in sorted(sizes):
            say(f"{case}, {size:g} million tokens, {name}")
            settings, steps = self.settings(case, case.prompts(size)), 3 if size <= 1 else 1
            profile = self.args.profile if source != self.release else ""
            try:
                if found:  # a proportion overstates, so only a hopeless run is not even tried
                    last = found[max(found)]
                    if last.before[ALL] + last.growth[ALL] * size / max(found) > 2 * self.limit:
                        raise TooLarge
                found[size] = measure(source, settings, steps, self.limit, profile)
            except TooLarge:
                say(f"  It does not fit in {self.limit / 1e9:.1f} GB.")
                break
        return found


def steps(bench: Bench) -> None:
    args, verdicts = bench.args, []
    for case in map(CASES.get, args.cases):
        sizes, release_sizes = case.default_sizes
        if args.release_sizes is not None or args.sizes:
            release_sizes = args.sizes if args.release_sizes is None else args.release_sizes
        new = bench.series(case, args.sizes or sizes, HERE.parent / "src")
        old = bench.series(case, release_sizes, bench.release)
        rows = [row for size in new for row in kind_rows(size, new[size], old)]
        header = ["CPU, s", "a million", "Memory, MB", "a million", "Peak, MB"]
        print(f"### {case}\n\nIn brackets, {RELEASE}. A ~ marks what is extrapolated.\n")
        table(["Million tokens", "Process", *header], rows)
        verdicts += verdict_rows(case, new, old)
    print("### Against the limits\n")
    header = ["Million tokens", "A million tokens", RELEASE, "Ratio", "Limit", "Met", "Growth"]
    table(["Case", "Figure", *header], verdicts)


def beside(new: Figures, size: float, old: dict[float, Figures]) -> tuple[Figures, float, str]:
    """The release's nearest run, the factor that takes it to `size`, and a mark if it is not 1."""
    nearest = min(old, key=lambda other: abs(other - size))
    return old[nearest], new.tokens / old[nearest].tokens, "" if nearest == size else "~"


def kind_rows(size: float, new: Figures, old: dict[float, Figures]) -> Iterable[list[str]]:
    def numbers(run: Figures, kind: str, factor: float) -> list[float]:
        cpu_s, megabytes = run.cpu_s[kind] * factor, run.growth[kind] * factor / 1e6
        millions, peak = new.tokens / 1e6, run.before[kind] / 1e6 + megabytes
        return [cpu_s, cpu_s / millions, megabytes, megabytes / millions, peak]

    earlier, factor, mark = beside(new, size, old) if old else (None, 1, "")
    for kind in filter(new.peak.get, KINDS):
        cells = list(map(short, numbers(new, kind, 1)))
        if earlier and earlier.peak[kind]:
            others = numbers(earlier, kind, factor)
            cells = [f"{own} ({mark}{short(n)})" for own, n in zip(cells, others, strict=True)]
        yield [f"{size:g}", kind, *(["", "", *cells[2:]] if kind in (STORE, MAPPED) else cells)]


def verdict_rows(
    case: Case, new: dict[float, Figures], old: dict[float, Figures]
) -> Iterable[list[str]]:
    limits = {
        "ray": {
            "driver's CPU, s": (lambda run: run.cpu_s[DRIVER] * 1e6 / run.tokens, 1 / 10),
            "driver's memory, MB": (lambda run: run.growth[DRIVER] / run.tokens, 1 / 10),
        },
        "local": {"all CPU, s": (lambda run: run.cpu_s[ALL] * 1e6 / run.tokens, 1 / 3)},
    }
    for name, (figure, limit) in limits[case.runtime].items():
        smaller = None
        for size, run in new.items():
            own, against = figure(run), ["", "", "", ""]
            if old:
                earlier, _, mark = beside(run, size, old)
                ratio = own / figure(earlier)
                met = "yes" if ratio <= limit else "NO"
                against = [mark + short(figure(earlier)), f"{mark}{ratio:.3f}", f"{limit:.2f}", met]
            growth = ""
            if smaller:
                growth = f"{own / smaller:.2f}" + (" FASTER" if own > NOISE * smaller else "")
            yield [str(case), name, f"{size:g}", short(own), *against, growth]
            smaller = own


def reward(bench: Bench) -> None:
    """Two rollout workers against one, each with one process for a reward that only computes."""
    seconds = {}
    for workers in (1, 2):
        say(f"a reward that is bound by the CPU, cluster.rollout_workers={workers}")
        settings = bench.settings(CASES["ray-grpo-even"], prompts=8) | {
            "rollout.engine_kwargs": {"first": 500, "others": 500},
            "reward.kwargs": {"work": REWARD_WORK},
            "reward.workers": 1,
            "cluster.trainers": 1,
            "cluster.rollout_workers": workers,
        }
        seconds[workers] = measure(HERE.parent / "src", settings, 2, bench.limit).wall_s
    print("### A reward that is bound by the CPU\n")
    speed = seconds[1] / seconds[2]
    row = [*map(short, seconds.values()), f"{speed:.2f}", "1.70", "yes" if speed >= 1.7 else "NO"]
    table(["One worker, s a step", "Two workers", "Speed", "Limit", "Met"], [row])


def start(bench: Bench) -> None:
    say("start-up")
    args = bench.args
    found = [*worker_rows(args.devices, args.workers), *data_rows(bench.model, args.rows)]
    print("### Start-up\n")
    rows = ([name, f"{n:,}", short(a), short(b), f"{a / b:.2f}"] for name, n, a, b in found)
    table(["Phase", "How many", "baton, s", "The plain way, s", "Ratio"], rows)


def make_model(folder: Path) -> None:
    """A real tokenizer, on weights so few that handing them over costs nothing."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 2**15 + 2**10}
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=1, **heads, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def extract_release(folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src"], cwd=HERE.parent, capture_output=True
    )
    if archive.returncode:
        sys.exit(f"This clone lacks commit {RELEASE}. Run: git fetch --unshallow")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def short(number: float) -> str:
    return (
        f"{number:,.0f}" if number >= 100 else f"{number:.3g}" if number >= 0.1 else f"{number:.3f}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    parts = {"steps": steps, "reward": reward, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--sizes", nargs="+", type=float, metavar="MILLIONS", help="of tokens a step")
    add("--release-sizes", nargs="*", type=float, metavar="MILLIONS", help=f"those of {RELEASE}")
    add("--rollout-workers", type=int, default=2)
    add("--devices", nargs="+", type=int, default=[128, 1024], help="logical GPUs to reserve")
    add("--workers", nargs="+", type=int, default=[8, 32], help="to start")
    add("--rows", nargs="+", type=int, default=[10_000, 100_000], help="of data to start with")
    add("--memory-gb", type=float, help=f"for a run; by default {MEMORY_SHARE} of what is free")
    add("--set", nargs="+", default=[], metavar="KEY=JSON", help="further settings")
    add("--profile", default="", metavar="FILE", help="py-spy's stacks of this tree's last run")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run is ended too
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model")
        limit = (args.memory_gb or 0) * 1e9 or MEMORY_SHARE * psutil.virtual_memory().available
        bench = Bench(args, folder / "model", extract_release(folder), limit)
        for part in args.parts:
            parts[part](bench)


if __name__ == "__main__":
    main()
