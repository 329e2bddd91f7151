"""`baton sft`, against transformers' own loss with labels."""

import itertools
import json
import os
import signal

import injection
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import baton

# It shows only what follows "|" of a reply once another turn has come.
REWRITING = tiny.TEMPLATE.replace(
    "m.content", "m.content if loop.last else m.content.split('|')[-1]"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


ROWS = [
    {"messages": chat(f"Say {n}.", f"hm|{n}" + "!" * n, *["Again.", f"so|{n}"] * (n % 3))}
    | {"data_source": "odd" if n % 2 else "even"}
    for n in range(5)
]


@pytest.fixture(scope="module")
def sft(model_path, result_at, tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("sft"), itertools.count()

    def run(settings=None):
        config = {"model.path": model_path, "model.dtype": "float32", "data.train": ROWS}
        config |= {"output_dir": root / str(next(numbers))}
        return result_at(baton.sft(config | (settings or {})).output_dir)

    return run


def plain_loss(model, rows, template=tiny.TEMPLATE):
    """Each assistant turn on its own, after the prompt that sampling would use."""
    tokenizer, total, count = tiny.tokenizer(template), 0, 0
    for messages in (row["messages"] for row in rows):
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            reply = [
                *tokenizer.encode(messages[turn]["content"], add_special_tokens=False),
                tiny.EOS,
            ]
            ids = prompt["input_ids"]
            labels = torch.tensor([[-100] * len(ids) + reply])
            total += len(reply) * model(torch.tensor([ids + reply]), labels=labels).loss
            count += len(reply)
    return total / count


def check_one_step(sft, model_path, template, settings):
    plain = {"optim.name": "sgd", "optim.lr": 1, "optim.max_grad_norm": None}
    result = sft(plain | {"data.chat_template": template, "data.val": ROWS[:3]} | settings)
    model, (before, after) = AutoModelForCausalLM.from_pretrained(model_path), result.metrics
    loss = plain_loss(model, ROWS, template)
    loss.backward()
    assert after["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight - result.weights[name], weight.grad, atol=1e-5, rtol=1e-3)
    trained = AutoModelForCausalLM.from_pretrained(result.path / "model")
    for found, weights, rows in (
        (before["val/loss"], model, ROWS[:3]),
        (before["val/odd/loss"], model, ROWS[1:2]),
        (after["val/loss"], trained, ROWS[:3]),
    ):
        assert found == pytest.approx(plain_loss(weights, rows, template).item(), rel=1e-5)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize("tokens", [None, 24])
def test_gradient_and_losses_are_transformers(sft, model_path, template, tokens):
    check_one_step(sft, model_path, template, {"train.micro_batch_tokens": tokens})


@pytest.mark.cluster
def test_gradient_is_the_same_when_sharded(sft, model_path, monkeypatch):
    injection.set_sft_validation_batch(monkeypatch, 1)  # at times none for one rank
    check_one_step(sft, model_path, REWRITING, {"cluster.runtime": "ray", "cluster.trainers": 2})


@pytest.mark.parametrize("lora", [{}, {"model.lora_rank": 4}], ids=["full", "lora"])
@pytest.mark.usefixtures("on_cpu")
def test_stopped_run_resumes_bit_for_bit(sft, lora, tmp_path, monkeypatch):
    settings = {"train.steps": 5, "train.prompts_per_step": 2, "optim.lr": 1e-2, **lora}
    settings |= {"data.val": ROWS, "train.eval_every": 2, "optim.schedule": "cosine"}
    unbroken = sft(settings)
    assert unbroken.metrics[-1]["val/loss"] < unbroken.metrics[0]["val/loss"]

    def stop(step):
        if step == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        injection.after_step_is_recorded(patch, stop)
        with pytest.raises(KeyboardInterrupt):
            sft(settings | {"output_dir": tmp_path})
    resumed = type(unbroken)(tmp_path)
    assert resumed.saved_steps == [1]
    baton.sft(tmp_path / "config.yaml")
    resumed.assert_is(unbroken)


def test_it_starts_no_sampler_or_scorer_and_sees_every_row(sft, monkeypatch, capsys):
    injection.forbid_samplers_and_scorers(monkeypatch)
    result = sft({"train.prompts_per_step": 2, "reward.function": "exact"})
    assert [(line["epoch"], line["optim/lr"]) for line in result.metrics] == [
        (0.4, 1e-5),
        (0.8, 1e-5),
        (1.2, 1e-5),
    ]
    assert "reward.function has no effect, because baton sft" in capsys.readouterr().err
    assert "rollout" not in (result.path / "config.yaml").read_text()


def test_neither_command_continues_the_other(sft, run):
    tuned, trained = sft(), run({"train.steps": 1})
    for settings in ({"output_dir": tuned.path}, {"checkpoint.resume": tuned.path}):
        with pytest.raises(baton.BatonError, match="`baton sft`, which `baton train` cannot"):
            run(settings)
    with pytest.raises(baton.BatonError, match="`baton train`, which `baton sft` cannot"):
        sft({"output_dir": trained.path, "train.steps": 2})
    with pytest.raises(baton.BatonError, match=r"data.train gives other prompts"):
        sft({"output_dir": tuned.path, "data.train": ROWS[::-1], "train.steps": 2})


def test_dry_run_shows_where_the_loss_is(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "Hi", "response": "Ho"}, {"prompt": "Hi", "response": "Ho" * 9}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    arguments = ["sft", f"model.path={model_path}", "data.train=rows.json", "--dry-run"]
    done = injection.command(*arguments, "data.max_row_tokens=20")
    assert "'<s>u:Hi</s>a:[[Ho</s>]]'" in done.output
    assert "1 dropped as too long" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["rows.json"]
    refused = injection.command(*arguments, "data.max_row_tokens=9999")
    assert (refused.exit_code, "exceeds the model's context" in refused.output) == (2, True)
