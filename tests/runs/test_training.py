"""Whole runs of a tiny model, through `baton.train`."""

import asyncio
import gc
import json
import statistics
from collections import defaultdict

import injection
import psutil
import pytest
import reference
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import baton
from baton.errors import ConfigError, DataError, RewardError, TrainingError

VAL = [{"prompt": f"Check {n}.", "data_source": "ab"[n % 2], "n": n} for n in range(7)]


def load(path):
    return AutoModelForCausalLM.from_pretrained(path).eval()


def groups_of(rollouts):
    groups = defaultdict(list)
    for row in rollouts:
        groups[row["group"]].append(row)
    return list(groups.values())


def test_reward_rises(run):
    def digits(response):
        return sum(map(str.isdigit, response)) / 8

    settings = {"reward.function": digits, "rollout.group_size": 16, "train.steps": 20}
    metrics = run(settings | {"data.val": VAL}).metrics
    assert metrics[0]["val/reward/mean"] < 0.3
    assert metrics[-1]["val/reward/mean"] > 0.8


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rollout.temperature": 0.5, "rollout.top_p": 0.5, "train.micro_batch_tokens": 16},
        {"rollout.temperature": 1.5, "rollout.top_k": 5, "train.updates_per_step": 2},
    ],
    ids=str,
)
def test_run_equals_a_replay_of_its_rollouts_in_transformers(run, model_path, settings):
    sgd = {"optim.name": "sgd", "optim.lr": 0.1, "optim.max_grad_norm": None, "train.steps": 3}
    result = run(settings | sgd)
    model, temperature = load(model_path), settings.get("rollout.temperature", 1)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    for step in (1, 2, 3):
        batches = []
        for group in groups_of(result.rollouts(step)):
            rewards = [row["reward"] for row in group]
            batches.append([])
            for row in group:
                ids = row["prompt_ids"], row["response_ids"]
                old = reference.logprobs(model, *ids, temperature).detach()
                assert row["logprobs"] == pytest.approx(old.tolist(), abs=1e-4)
                assert row["policy_versions"] == [step - 1] * len(old)
                spread = statistics.stdev(rewards) + 1e-6
                advantage = (row["reward"] - statistics.fmean(rewards)) / spread
                assert row["advantage"] == pytest.approx(advantage)
                batches[-1].append((*ids, row["response_mask"], old, advantage))
        for batch in batches if "train.updates_per_step" in settings else [batches[0] + batches[1]]:
            reference.gradients(model, batch, temperature=temperature, old=[e[3] for e in batch])
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    exported = load(result.path / "model").state_dict()
    reference.assert_same(
        {name: exported[name] - weight for name, weight in start.items()},
        {name: model.state_dict()[name] - weight for name, weight in start.items()},
    )


def test_run_folder_and_printed_arithmetic(run, capsys):
    result = run(
        {"train.steps": 5, "train.eval_every": 2, "data.val": VAL} | {"train.updates_per_step": 2}
    )
    metrics = result.metrics
    assert [line["step"] for line in metrics] == [0, 1, 2, 3, 4, 5]
    assert [line["step"] for line in metrics if "val/reward/mean" in line] == [0, 2, 4, 5]
    for line in metrics[1:]:
        rows = result.rollouts(line["step"])
        assert len({row["id"] for row in rows}) == line["response/count"] == 8
        assert line["tokens/response"] == sum(len(row["response_ids"]) for row in rows)
        assert line["reward/mean"] == pytest.approx(statistics.fmean(r["reward"] for r in rows))
        assert line["optim/updates"] == 2
        assert 0 < line["logprob_gap/max"] < 1e-4
        assert line["time/step"] >= line["time/rollout"] + line["time/update"] > 0
    printed = capsys.readouterr().out
    assert "2 prompts x 4 = 8 responses of up to 8 tokens; 2 updates of 4 responses" in printed
    assert "5 steps, 10 updates" in printed
    assert json.loads((result.path / "run.json").read_text())["format"] == 1
    assert AutoTokenizer.from_pretrained(result.path / "model").chat_template == tiny.TEMPLATE


@pytest.mark.usefixtures("on_cpu")
def test_validation_scores_each_row_once_greedily_and_leaves_training_alone(run, model_path):
    reward = {"reward.function": lambda response, n=None: len(response) if n is None else n}
    result = run(reward | {"data.val": VAL, "train.eval_every": 1})
    first = result.metrics[0]
    assert (first["val/reward/mean"], first["val/response/count"]) == (3, 7)
    assert (first["val/a/reward/max"], first["val/b/reward/max"]) == (6, 5)
    for row in result.lines("validation/step_0.jsonl"):
        ids = torch.tensor([row["prompt_ids"]])
        greedy = load(model_path).generate(ids, max_new_tokens=8, do_sample=False)
        assert row["response_ids"] == greedy[0, ids.shape[1] :].tolist()
    torch.testing.assert_close(result.weights, run(reward).weights, atol=0, rtol=0)


@pytest.mark.usefixtures("on_cpu")
def test_samples_differ_within_a_group_and_across_steps_prompts_and_seeds(run):
    same = {"data.train": [{"prompt": "Hi"}] * 2, "reward.function": lambda: 0}
    runs = [run(same), run(same | {"train.seed": 1})]
    rows = [row for result in runs for step in (1, 2) for row in result.rollouts(step)]
    assert len({tuple(row["response_ids"]) for row in rows}) == len(rows) == 32
    assert len(groups_of(runs[0].rollouts())) == 2  # by row, not by text
    assert run(same).rollouts(2) == runs[0].rollouts(2)


def test_generation_config_gives_only_its_stop_ids_and_survives_export(run, tmp_path):
    stops = list(range(2, 40))
    shipped = {"top_k": 1, "temperature": 0.01, "repetition_penalty": 2.0, "eos_token_id": stops}
    path = tiny.save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(shipped))
    result = run({"model.path": path})
    assert {row["stop_reason"] for row in result.rollouts()} == {"stop", "length"}
    for row, plain in zip(result.rollouts(), run().rollouts(), strict=True):
        ids = row["response_ids"]
        assert ids == plain["response_ids"][: len(ids)]
        assert (row["stop_reason"] == "stop") == (ids[-1] in stops)
        assert not set(ids[:-1]) & set(stops)
    exported = json.loads((result.path / "model/generation_config.json").read_text())
    assert exported.items() >= shipped.items()


def test_sampled_ids_are_trained_on_as_they_are(run, tmp_path):
    """The model can only say "a", "b", half a character, an answer tag, a spare id or the end."""
    tokenizer = tiny.tokenizer()
    a, b, half, tag = tokenizer.convert_tokens_to_ids(["a", "b", "Ã", "<answer>"])
    spare = tiny.VOCAB + 3
    model = tiny.model("phi", vocab_size=tiny.VOCAB + 8, pad_token_id=tiny.EOS)
    model.lm_head.weight.data *= 0.1
    model.lm_head.bias.data[[a, b, half, tag, spare, tiny.EOS]] += 20
    settings = {"model.path": tiny.save(tmp_path, model), "rollout.group_size": 64}
    result = run(settings | {"reward.function": lambda response: response.count("<answer>")})
    rows, text = result.rollouts(), {a: "a", b: "b", half: "\ufffd", tag: "<answer>"}
    for row in rows:
        assert row["response"] == "".join(text.get(token, "") for token in row["response_ids"])
        assert row["reward"] == row["response_ids"].count(tag)
        assert row["response_mask"] == [1] * len(row["logprobs"]) == [1] * len(row["response_ids"])
    assert any("ab" in row["response"] for row in rows)
    assert any(spare in row["response_ids"] for row in rows)
    assert any(row["response_ids"] == [tiny.EOS] for row in rows)
    trained = sum(len(row["response_ids"]) for row in rows if row["advantage"])
    assert result.metrics[0]["tokens/trained"] == trained > 0
    assert max(line["logprob_gap/max"] for line in result.metrics) < 1e-4


def test_outage_is_left_out_of_baseline_and_loss(run, model_path):
    values = iter([-1, -2, None, -3, None, 5, None, None])
    settings = {"optim.max_grad_norm": None, "reward.max_failure_rate": 0.6, "train.steps": 1}

    def reward():
        if (value := next(values)) is None:
            raise ConnectionError
        return value

    result = run(settings | {"reward.function": reward})
    rows, (line,) = result.rollouts(), result.metrics
    advantages = {row["reward"]: row["advantage"] for row in rows}
    assert advantages == pytest.approx({-1: 1, -2: 0, -3: -1, 5: 0, None: None}, abs=1e-5)
    assert (line["reward/failed"], line["reward/mean"]) == (4, -0.25)
    keys = ("prompt_ids", "response_ids", "response_mask", "logprobs", "advantage")
    scored = [[row[key] for key in keys] for row in rows if row["reward"] is not None]
    gradients = reference.gradients(load(model_path), scored).values()
    norm = torch.nn.utils.get_total_norm(gradients).item()
    assert line["optim/grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_many_failed_rewards_stop_the_run_and_the_folder_can_be_used_again(run, tmp_path):
    settings = {"output_dir": tmp_path, "reward.workers": 1}
    before = set(psutil.Process().children())  # such as the S3 server
    with pytest.raises(RewardError, match=r"(?s)8 of 8.*Traceback.*ZeroDivisionError"):
        run(settings | {"reward.function": lambda: 1 / 0})
    assert set(psutil.Process().children()) <= before
    assert len(run(settings).metrics) == 2
    assert set(psutil.Process().children()) <= before


def test_sampler_that_keeps_an_old_cache_stops_the_run(run, monkeypatch):
    injection.keep_stale_cache(monkeypatch)
    with pytest.raises(TrainingError, match="At step 2 the log-probability gap"):
        run()


def test_users_files_are_not_written_over(run, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match=r"already holds config\.yaml"):
        run({"output_dir": tmp_path})


def test_folder_in_use_is_refused(run, tmp_path):
    with (
        injection.run_folder(tmp_path) as folder,
        pytest.raises(ConfigError, match="another run is using"),
    ):
        folder.claim()
        run({"output_dir": tmp_path})


def test_export_has_the_template_that_the_run_used(run):
    result = run({"data.chat_template": "{{ messages[-1].content }}!"})
    assert AutoTokenizer.from_pretrained(result.path / "model").chat_template.endswith("}}!")


def test_long_prompts_are_dropped_before_step_one(run, base, capsys):
    rows = [*base["data.train"], {"prompt": "x" * 2040}]
    result = run({"data.train": rows, "train.steps": None})
    assert "1 dropped as too long" in capsys.readouterr().out
    prompts = [row["prompt"] for step in (1, 2, 3) for row in result.rollouts(step)[::4]]
    assert sorted(prompts) == [row["prompt"] for row in rows[:6]]
    assert len(result.metrics) == 3
    with pytest.raises(ConfigError, match=r"context of 2048. Set data.max_prompt_tokens to 2040"):
        run({"data.train": rows, "data.max_prompt_tokens": 4000})


def test_data_smaller_than_a_step_fails_with_the_counts(run):
    with pytest.raises(DataError, match=r"takes 8 prompts, but data.train has only 6"):
        run({"train.prompts_per_step": 8})


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_export_has_the_asked_dtype_and_stays_tied(run, tmp_path, stored, dtype):
    path = tiny.save(tmp_path, tiny.model(tie_word_embeddings=True).to(stored))
    model = load(run({"model.path": path, "model.dtype": dtype}).path / "model")
    assert model.dtype == getattr(torch, dtype)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", ["bloom", "mixtral"])
def test_base_model_trains_on_raw_text_and_exports_whole(run, tmp_path, kind):
    result = run({"model.path": tiny.save(tmp_path, tiny.model(kind), template=None)})
    row = result.rollouts()[0]
    assert row["prompt_ids"] == tiny.tokenizer().encode(row["prompt"])
    _, report = AutoModelForCausalLM.from_pretrained(
        result.path / "model", output_loading_info=True
    )
    assert not any(report.values())


def test_model_with_missing_weights_is_refused(run, tmp_path):
    with pytest.raises(ConfigError, match=r"lacks 1 of the weights.*lm_head"):
        run({"model.path": tiny.save(tmp_path, tiny.model().model)})


def test_three_keys_are_enough_also_in_a_notebook(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tiny.save(tmp_path / "small", tiny.model(max_position_embeddings=32))
    config = {key: base[key] for key in ("data.train", "reward.function")} | {"model.path": path}

    async def cell():
        return baton.train(config)

    result = asyncio.run(cell())
    assert result.output_dir == tmp_path / "runs/small-rows"
    assert [line["response/count"] for line in result.metrics] == [48]


def test_tensors_do_not_pile_up(run):
    counts = []

    def count_tensors(completions):
        counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
        return list(range(len(completions)))

    gc.collect()
    gc.disable()  # a cycle would hold a GPU's memory until the collector came by
    try:
        settings = {"train.steps": 6, "train.prompts_per_step": 1, "train.micro_batch_tokens": 24}
        run(settings | {"reward.function": count_tensors})
    finally:
        gc.enable()
    assert counts[5] == counts[2]


def test_damaged_generation_config_is_not_taken_for_none(run, tmp_path):
    path = tiny.save(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 3],}')
    with pytest.raises(ConfigError, match="Cannot load the generation config"):
        run({"model.path": path})
    (tmp_path / "generation_config.json").unlink()
    assert run({"model.path": path}).rollouts()


def test_cache_too_small_for_the_longest_prompt_fails_at_the_start(run, base, tmp_path):
    rows = [*base["data.train"], {"prompt": "x" * 300}]
    with pytest.raises(ConfigError, match=r"rollout\.cache_mb is 0\.05.*Set it to 1 or more"):
        run({"data.train": rows, "rollout.cache_mb": 0.05, "output_dir": tmp_path / "out"})
    assert not (tmp_path / "out").exists()


def test_running_out_of_memory_names_the_keys(run, monkeypatch):
    injection.run_out_of_memory_in_updates(monkeypatch)
    with pytest.raises(TrainingError, match=r"ran out of memory. Set train\.recompute"):
        run()


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloaded_state_is_away_while_sampling_and_changes_nothing(run, monkeypatch, dtype):
    with monkeypatch.context() as patch:
        held = injection.record_optimizer_bytes_while_sampling(patch)
        offloaded = run({"model.dtype": dtype, "train.offload": True})
    assert set(held) == {0}
    expected = run({"model.dtype": dtype}).weights
    torch.testing.assert_close(offloaded.weights, expected, atol=0, rtol=0)
