"""A run that an earlier baton began goes on only as the same run, or when its user says so."""

import json
import shutil

import injection
import pytest
import tiny

from baton.errors import ConfigError

ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(6)]
PREFILL = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]
THINKS = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
)
SWITCH = tiny.TEMPLATE + "{{ '!' if think is false }}"


@pytest.fixture
def upgraded(run, monkeypatch):
    """Stores two steps as an earlier baton's, and gives a function that asks for a third."""

    def upgraded(settings):
        with monkeypatch.context() as patches:
            injection.store_runs_as_an_earlier_version(patches)
            path = run(settings).path
        return path, lambda more=(): run(
            settings | {"output_dir": path, "train.steps": 3} | dict(more)
        )

    return upgraded


def edit(path, change):
    file = path / "rollouts/step_2.jsonl"
    lines = list(map(json.loads, file.read_text().splitlines()))
    file.write_text("".join(json.dumps(line | change(line)) + "\n" for line in lines))


def assert_is_refused_until_allowed(path, resume, cause, capsys):
    before = (path / "run.json").read_text()
    with pytest.raises(ConfigError, match=f"earlier baton.*{cause}.*checkpoint.allow_changes=true"):
        resume()
    assert (path / "run.json").read_text() == before
    capsys.readouterr()
    assert len(resume({"checkpoint.allow_changes": True}).metrics) >= 3
    assert cause in capsys.readouterr().out
    assert resume({"train.steps": 4}).metrics[-1]["step"] == 4


def test_built_in_that_gives_the_same_scores_goes_on_with_a_note(upgraded, capsys):
    _, resume = upgraded({"reward.function": "exact", "data.train": ROWS})
    assert len(resume().metrics) == 3
    assert "exact has changed since the run began" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: {"reward": 1.0}, "exact scores 8 of its 16 newest responses differently"),
        (lambda line: {"response": line["response"][1:]}, "responses keep their first space"),
        (None, "no stored response is left"),
    ],
)
def test_other_scores(upgraded, capsys, change, cause):
    path, resume = upgraded({"reward.function": "exact"})
    edit(path, change) if change else shutil.rmtree(path / "rollouts")
    assert_is_refused_until_allowed(path, resume, cause, capsys)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"data.train": [{"prompt": PREFILL}] * 2, "data.chat_template": THINKS},
            "data.train, row 1",
        ),
        (
            {"data.template_kwargs": {"think": "no"}, "data.chat_template": SWITCH},
            "template_kwargs",
        ),
        ({"data.val": [{"question": "q", "choices": ["x", "y"]}]}, "data.val, row 1"),
        ({"reward.function": lambda response: 1 / (len(response) % 4)}, "no longer left out"),
    ],
)
def test_other_prompts_and_failures(upgraded, capsys, settings, cause):
    path, resume = upgraded(settings | {"reward.max_failure_rate": 1})
    assert_is_refused_until_allowed(path, resume, cause, capsys)


def test_rows_of_which_more_is_read_now(upgraded, capsys):
    path, resume = upgraded({"data.train": ROWS})
    rows = {"data.train": [row | {"context": "Counting."} for row in ROWS]}
    assert_is_refused_until_allowed(
        path, lambda more=(): resume(rows | dict(more)), "reads more", capsys
    )


def down(response):
    if len(response) % 4 == 0:
        raise ConnectionError
    return len(response)


def test_outages_and_answers_that_nothing_reads_change_nothing(upgraded):
    rows = [{"prompt": f"{n}? A. x B. y", "choices": ["x", "y"]} for n in range(4)]
    _, resume = upgraded(
        {"data.train": rows, "reward.function": down, "reward.max_failure_rate": 1}
    )
    metrics = resume({"data.train": [row | {"label": 1} for row in rows]}).metrics
    assert (len(metrics), sum(line["reward/failed"] for line in metrics[:2]) > 0) == (3, True)


def test_key_that_an_earlier_run_lacked_is_a_change(run):
    path = run().path
    info = json.loads((path / "run.json").read_text())
    for key in ("optim.eps", "algorithm.teacher_clip", "critic.optim", "fingerprint.adapter"):
        del info["settings"][key]
    (path / "run.json").write_text(json.dumps(info))
    assert len(run({"output_dir": path}).metrics) == 2
    with pytest.raises(ConfigError, match=r"settings: optim\.eps was 1e-08 and is now 0\.1\. "):
        run({"output_dir": path, "optim.eps": 0.1})


def test_earlier_run_keeps_its_length(run):
    settings = {"train.prompts_per_step": 4, "train.steps": 1}
    path = run(settings).path
    info = json.loads((path / "run.json").read_text())
    del info["settings"]["whole_epochs"]
    (path / "run.json").write_text(json.dumps(info))
    settings |= {"train.steps": None, "output_dir": path}
    assert [len(run(settings | {"train.epochs": n}).metrics) for n in (1, 2, 4)] == [1, 2, 4]


def test_prompt_template_gives_the_earlier_prompts_back(upgraded):
    _, resume = upgraded({"data.train": ROWS})
    rows = [row | {"context": "Counting."} for row in ROWS]
    assert len(resume({"data.train": rows, "data.prompt_template": "{{ prompt }}"}).metrics) == 3


def test_system_prompt_that_the_template_left_out_is_a_difference(upgraded, capsys):
    template = "{{ messages[-1].content }}"
    path, resume = upgraded({"data.system_prompt": "Be brief.", "data.chat_template": template})
    assert_is_refused_until_allowed(path, resume, "another prompt", capsys)
