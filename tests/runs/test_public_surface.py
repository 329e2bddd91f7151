"""Released names are permanent. public_surface.txt lists them, and they are held to it."""

import re
import signal
import zlib
from pathlib import Path

import httpx2
import injection
import pytest
import surface
import tiny
from rewards import classifiers
from rewards.judges import serving

import baton
from baton import errors

PINNED = Path(__file__).with_name("public_surface.txt")
ROWS = [{"prompt": f"Say {n}.", "answer": str(n), "data_source": "SOURCE"} for n in range(4)]


def check(kinds, found):
    lines = PINNED.read_text(encoding="utf-8").splitlines()
    pinned, found = {line for line in lines if line.split(" ")[0] in kinds}, set(found)
    assert {line.split(" ")[0] for line in found} == set(kinds)
    gone = [line for line in pinned - found if not any(extends(new, line) for new in found)]
    problems = {
        "These are released, and users rely on them. Restore them in the code: a line of "
        f"{PINNED.name} is never changed or removed.": gone,
        "These are new. If they are meant to be public for good, add the lines to "
        f"{PINNED.name}.": found - pinned,
    }
    if text := "\n\n".join("\n".join([what, *sorted(s)]) for what, s in problems.items() if s):
        pytest.fail(text, pytrace=False)


def extends(new, old):
    """Whether a signature has only gained optional parameters at its end."""
    added = r"(?:(?:(?<=\()|, )(?:\*, )?\w+=[^,]+)+\)"
    return old.endswith(")") and bool(re.fullmatch(re.escape(old[:-1]) + added, new))


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1, c=2)", True),
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=12)", False),
        ("f(a, c=2, b=1)", False),
        ("f(a)", False),
    ],
)
def test_signature_may_gain_optional_parameters_alone(new, is_kept):
    assert extends(new, "f(a, b=1)") is is_kept


def test_python_names():
    check(("name", "member"), surface.python())


def test_commands_and_flags():
    check(("command",), surface.commands())


def test_keys_and_built_ins():
    kinds = "key", "default", "choice", "option", "warning"
    check(kinds, [*surface.keys(), *surface.built_ins()])


def test_arguments_of_users_functions():
    check(("argument",), surface.arguments())


def test_exit_statuses(monkeypatch):
    def status(happening, *more):
        injection.end_runs_with(monkeypatch, happening)
        settings = [f"{key}={value}" for key, value in surface.LEAST.items()]
        return injection.command("train", *settings, *more).exit_code

    causes = {
        "a finished run": status(None),
        "an unknown flag": status(None, "--unknown"),
        "an unknown key": status(None, "unknown=1"),
        "a mistake in the data": status(errors.DataError),
        "a failing reward": status(errors.RewardError),
        "a failing agent": status(errors.AgentError),
        "a checkpoint that cannot be used": status(errors.CheckpointError),
        "a cluster without room": status(errors.ClusterError),
        "a self-check": status(errors.TrainingError),
        "a lost worker": status(errors.WorkerError),
        "a failed hand-over": status(errors.SyncError),
        "SIGTERM": status(signal.SIGTERM),
        "Ctrl-C": status(signal.SIGINT),
    }
    check(("exit",), (f"exit after {cause}: {number}" for cause, number in causes.items()))


def own(response):
    lot = zlib.crc32(response.encode()) / 2**32
    return {"score": lot, "acc": lot > 0.5, "pred": response[:1]}


def idle():
    """Do nothing."""


@pytest.fixture(scope="module")
def seen(run, base, model_path, tmp_path_factory):
    """What some runs of one step give, which between them use every source of metrics."""
    found, folder = set(), tmp_path_factory.mktemp("surface")

    async def agent(chat, endpoint):
        await chat.generate(4)
        await chat.call_tools()
        body = {"model": endpoint.model, "messages": chat.messages[:1], "max_tokens": 2}
        body["input"] = body["messages"]  # as the Responses API names them
        headers = {"Authorization": f"Bearer {endpoint.api_key}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False) as client:
            for method, path in injection.endpoint_routes():
                url = endpoint.base_url.removesuffix("/v1") + path
                answer = await client.request(method, url, json=body if method == "POST" else None)
                found.add(f"route {method} {path}: {answer.status_code}")

    def tracker(samples):
        found.update(f"field of a tracker's sample: {name}" for row in samples for name in row)

    common = {"data.train": ROWS, "reward.function": own, "train.steps": 1}
    validated = {"data.val": ROWS[:2], "eval.samples": 2}
    mixture = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2)
    learning = {
        "model.path": tiny.save(folder / "mixture", mixture),
        "algorithm": {"advantage": "gae", "kl_coef": 0.1, "teacher": model_path, "max_refills": 1},
        "algorithm.overlong_share": 0.5,
        "rollout.max_lag": 1,
        "train.updates_per_step": 2,
        "train.router_loss_coef": 0.01,
        "train.router_z_loss_coef": 0.01,
        "tracking.backends": tracker,
    }
    acting = {"rollout.agent": agent, "tools.use": idle, "rollout.max_response_tokens": 64}
    acting |= {"reward_model.path": classifiers.save(folder / "classifier"), "judge.model": "m"}
    apart = {"cluster.runtime": "ray", "cluster.colocate": False}
    apart |= {
        "data.train": [ROWS, [{"prompt": "Say."}]],
        "data.weights": [1, 1],
        "data.curriculum": True,
        "algorithm": {"teacher": model_path, "teacher_in": "loss", "teacher_estimator": "top_k"},
    }
    with pytest.MonkeyPatch.context() as patch, serving(patch) as judge:
        injection.use_cpu(patch)
        injection.run_ray_layouts_in_process(patch)
        runs = [learning | validated, acting | {"judge.url": judge.url}, apart]
        results = [run(common | settings) for settings in runs]
        with_verls = run(common | runs[0] | {"verl.metrics": True})
        tuned = baton.sft(
            {key: base[key] for key in ("model.path", "model.dtype")}
            | {"data.train": ROWS, "data.val": ROWS, "output_dir": folder / "sft"}
        )
        pairs = [row | {"chosen": "a", "rejected": "b"} for row in ROWS]
        preferred = baton.dpo(
            {"model.path": model_path, "output_dir": folder / "dpo"}
            | {"data.train": pairs, "data.val": pairs}
        )
    for result in results:
        found.update(f"field of a rollout: {name}" for row in result.rollouts() for name in row)
    results += [tuned, preferred]
    metrics = {name for result in results for line in result.metrics for name in line}
    verls = {name for line in with_verls.metrics for name in line} - metrics
    return found | {f"metric {name}" for name in metrics} | {f"verl metric {n}" for n in verls}


def test_routes_fields_and_metrics(seen):
    check(("route", "field", "metric", "verl"), seen)


def test_documented_metrics_are_those_that_runs_give(seen):
    page = (Path(__file__).parents[2] / "docs/run-folder.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `.*", page.partition("## Metrics")[2], re.MULTILINE)
    named = {name for row in rows for name in re.findall(r"`([^`]+)`", row.split("|")[1])}
    named |= set(re.findall(r"`(time/\w+)`", page)) | {"step"}
    patterns = {
        name: re.escape(name).replace(r"\.\.\.", ".+").replace("@k", r"@\d+") for name in named
    }
    metrics = {line.removeprefix("metric ") for line in seen if line.startswith("metric ")}
    absent = [n for n, p in patterns.items() if not any(re.fullmatch(p, m) for m in metrics)]
    assert absent == []
    assert sorted(m for m in metrics if not re.fullmatch("|".join(patterns.values()), m)) == []
