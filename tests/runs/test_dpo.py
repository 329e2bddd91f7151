"""`baton dpo`, against the papers' formulas in plain torch, and against TRL."""

import itertools
import os
import signal

import injection
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import baton

ROWS = [
    {"prompt": f"Say {n}.", "chosen": f" {n}, yes" + "!" * n, "rejected": f" no{'?' * (7 - n)}"}
    | {"data_source": "odd" if n % 2 else "even"}
    for n in range(5)
]
PLAIN = {"optim.name": "sgd", "optim.lr": 0.1, "optim.max_grad_norm": None}
LOSSES = ["sigmoid", "ipo", "sigmoid_norm"]
# It shows only what follows "|" of a reply once another turn has come.
REWRITING = tiny.TEMPLATE.replace(
    "m.content", "m.content if loop.last else m.content.split('|')[-1]"
)
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module")
def dpo(model_path, result_at, tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("dpo"), itertools.count()

    def run(settings=None):
        config = {"model.path": model_path, "data.train": ROWS}
        config |= {"output_dir": root / str(next(numbers))}
        return result_at(baton.dpo(config | (settings or {})).output_dir)

    return run


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def answer_logprobs(model, messages, template):
    """Each assistant turn on its own, after the prompt that sampling would use."""
    tokenizer, found = tiny.tokenizer(template), []
    for turn in range(1, len(messages), 2):
        ids = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True).input_ids
        reply = [*tokenizer.encode(messages[turn]["content"], add_special_tokens=False), tiny.EOS]
        logits = model(torch.tensor([ids + reply[:-1]])).logits[0, len(ids) - 1 :]
        found.append(-F.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return torch.cat(found)


def plain(model, reference, pairs, kind, beta, template):
    """The mean loss, and each pair's margin."""
    leads = []
    for pair in pairs:
        ratios = [
            answer_logprobs(model, each, template) - answer_logprobs(reference, each, template)
            for each in pair
        ]
        chosen, rejected = (each.sum() if kind == "sigmoid" else each.mean() for each in ratios)
        leads.append(chosen - rejected)
    lead = torch.stack(leads)
    losses = (lead - 1 / (2 * beta)) ** 2 if kind == "ipo" else -F.logsigmoid(beta * lead)
    return losses.mean(), beta * lead


def check_one_step(dpo, folder, kind, settings, family="llama", template=tiny.TEMPLATE):
    """The reference is another model, so that the pairs' weights differ from the first step on."""
    pairs = [[chat(row["prompt"], row[name]) for name in ("chosen", "rejected")] for row in ROWS]
    pairs[1][0] = chat(ROWS[1]["prompt"], "hm|1", "Again.", "so|1")
    rows = [
        {"chosen": chosen, "rejected": rejected, "data_source": row["data_source"]}
        for row, (chosen, rejected) in zip(ROWS, pairs, strict=True)
    ]
    model, reference = tiny.model(family), tiny.model(family, seed=1).requires_grad_(False)
    paths = {
        "model.path": tiny.save(folder / "policy", model, template=template),
        "algorithm.reference": tiny.save(folder / "reference", reference),
    }
    data = {"data.train": rows, "data.val": rows, "dpo": {"loss": kind, "beta": 0.3}}
    result = dpo(PLAIN | paths | data | settings)
    (loss, margins), (before, after) = (
        plain(model, reference, pairs, kind, 0.3, template),
        result.metrics,
    )
    loss.backward()
    trained = AutoModelForCausalLM.from_pretrained(result.path / "model")
    for weight, new in zip(model.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(weight - new, 0.1 * weight.grad, atol=1e-5, rtol=1e-3)
    later = plain(trained, reference, pairs, kind, 0.3, template)[0]
    for found, expected in (
        (after["loss"], loss),
        (after["dpo/margin"], margins.mean()),
        (after["dpo/chosen_reward"] - after["dpo/rejected_reward"], margins.mean()),
        (after["dpo/accuracy"], (margins > 0).float().mean()),
        (before["val/loss"], loss),
        (before["val/odd/margin"], margins[1::2].mean()),
        (after["val/loss"], later),
    ):
        assert found == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("kind", LOSSES)
def test_gradient_and_metrics_follow_the_formula(dpo, tmp_path, kind):
    check_one_step(dpo, tmp_path, kind, {})


@pytest.mark.parametrize("family", ["llama", "opt"], ids=["fast path", "plain path"])
def test_pairs_stay_whole_in_small_micro_batches_and_rewritten_turns(dpo, tmp_path, family):
    check_one_step(dpo, tmp_path, "ipo", {"train.micro_batch_tokens": 40}, family, REWRITING)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("opt", {}), ("llama", {"sequence_parallel": 2})],
    ids=["fast path", "plain path", "sequence"],
)
def test_gradient_is_the_same_when_sharded(dpo, tmp_path, family, layout):
    cluster = {"runtime": "ray", "address": "local", "trainers": 2, **layout}
    settings = {"cluster": cluster, "train.micro_batch_tokens": 60}
    check_one_step(dpo, tmp_path, "sigmoid", settings, family, REWRITING)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("layout", ["text", "messages"])
def test_losses_and_updates_are_trls(dpo, model_path, tmp_path, kind, layout):
    import trl
    from datasets import Dataset

    rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in ROWS[:4]]
    if layout == "messages":
        rows = [{n: chat(row["prompt"], row[n]) for n in ("chosen", "rejected")} for row in rows]
    own = {"data.raw_text": layout == "text", "dpo": {"loss": kind, "beta": 0.1}, "train.steps": 3}
    result = dpo(PLAIN | own | {"data.train": rows, "optim.lr": 0.02})
    config = trl.DPOConfig(
        output_dir=tmp_path,
        loss_type=kind,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=4,
        max_steps=3,
        optim="sgd",
        learning_rate=0.02,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(model=model_path, args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert [line["loss"] for line in result.metrics] == pytest.approx(theirs, abs=1e-4)
    assert theirs[0] - theirs[2] > 1e-3
    torch.testing.assert_close(result.weights, dict(trainer.model.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [{}, {"model.lora_rank": 4}], ids=["full", "lora"])
def test_stopped_run_resumes_bit_for_bit_in_a_later_epoch(dpo, lora, tmp_path, monkeypatch):
    settings = {"train.steps": 6, "train.prompts_per_step": 2, "optim.lr": 1e-2, **lora}
    unseen = [row | {"prompt": f"Now {n}."} for n, row in enumerate(ROWS)]
    settings |= {"data.val": unseen, "train.eval_every": 2}
    unbroken = dpo(settings)
    assert unbroken.metrics[0]["val/margin"] == pytest.approx(0, abs=1e-5)
    assert unbroken.metrics[-1]["val/accuracy"] == 1

    def stop(step):
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        injection.after_step_is_recorded(patch, stop)
        with pytest.raises(KeyboardInterrupt):
            dpo(settings | {"output_dir": tmp_path})
    with pytest.raises(baton.BatonError, match=r"dpo\.loss was sigmoid and is now ipo"):
        dpo(settings | {"output_dir": tmp_path, "dpo.loss": "ipo"})
    assert injection.command("dpo", str(tmp_path / "config.yaml")).exit_code == 0
    type(unbroken)(tmp_path).assert_is(unbroken)
    assert injection.command("report", str(tmp_path)).exit_code == 0
    assert "Preference accuracy" in (tmp_path / "report.html").read_text()


def test_a_resumed_run_reads_the_reference_in_the_first_epochs_batches(dpo, tmp_path, monkeypatch):
    """What shares a batch decides the rounding, which a tiny model may not show."""
    batches, plain_read = [], baton.Session.logprobs_async

    async def read(session, rollouts, model):
        batches.append(tuple(rollout.response_ids for rollout in rollouts))
        return await plain_read(session, rollouts, model)

    monkeypatch.setattr(baton.Session, "logprobs_async", read)
    settings = {"output_dir": tmp_path, "train.prompts_per_step": 2}
    dpo(settings | {"train.steps": 3})
    first = sorted(batches)
    batches.clear()
    dpo(settings | {"train.steps": 8})
    assert len(first) == 3 and sorted(batches) == first


def test_each_token_passes_through_the_reference_once_and_the_policy_once_a_step(dpo):
    rows = [{"prompt": "x" * 50, "chosen": "12", "rejected": "345"}]
    counts = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 50:
            counts.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        dpo({"data.train": rows, "data.raw_text": True, "train.steps": 3})
    assert counts[-4:] == [1 + 50 + 2 + 3] * 4 and counts.count(56) == 4


def test_dry_run_shows_both_answers_and_names_idle_keys(model_path, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n2 + 3?,5,6\n")
    settings = f"model.path={model_path}", f"data.train={path}", "algorithm.kl_coef=0.1"
    result = injection.command("dpo", *settings, "--dry-run")
    assert "a:[[5</s>]]' over '<s>u:2 + 3?</s>a:[[6</s>]]'" in result.output
    assert "algorithm.kl_coef has no effect, because baton dpo follows dpo.loss" in result.output


def test_beta_suits_the_loss_unless_it_is_set(base):
    def beta(*keys):
        settings = {"model.path": base["model.path"], "data.train": "pairs.jsonl"}
        return injection.loaded_config(settings, keys, "dpo").dpo.beta

    assert (beta(), beta("dpo.loss=sigmoid_norm")) == (0.1, 5)
    assert beta("dpo.loss=sigmoid_norm", "dpo.beta=0.1") == 0.1
