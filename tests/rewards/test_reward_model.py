"""A reward model gives each text what plain transformers gives it alone."""

import asyncio
import json
import logging
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from rewards.classifiers import Plain, save
from rewards.scoring import EPISODE, FAILED, episode, group, prompt, values
from safetensors.torch import load_file, save_file

from baton.config import load_config
from baton.controller.runtime import open_runtime
from baton.errors import ConfigError, RewardError
from baton.rewards.classifier import Classifier, share_batches
from baton.rewards.scorer import Scorer
from baton.workers.reward import RewardClient, RewardSpec, RewardWorker

TEXTS = ["good", "a little longer", "bad", "ab é", "x" * 40, "y" * 33 + "!", "good"]
USER = {"role": "user", "content": "2 + 2?"}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 38,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


def scorer_of(path, others=None, **settings):
    config = {"model.path": "m", "data.train": "d.csv", **(others or {})}
    return Scorer.of(load_config(config | {"reward_model": {"path": path, **settings}}))


@contextmanager
def connected(scorer, is_raw=False):
    with scorer, open_runtime("local") as runtime:
        job = RewardSpec(scorer.model.source, "float32", scorer.model.probe)
        workers = RewardClient(runtime.group(runtime.pool(1), RewardWorker), job, None, 0)
        asyncio.run(workers.load())
        scorer.model.connect(workers.classify, is_raw=is_raw)
        yield scorer


def score(path, rollouts, others=None, is_raw=False, **settings):
    async def both(scorer):
        return await scorer.finish(await scorer.begin(rollouts))

    with connected(scorer_of(path, others, **settings), is_raw) as scorer:
        scorer.check([rollouts[0].prompt])
        return asyncio.run(both(scorer))


def close_to(expected):
    return pytest.approx([float(each) for each in expected], abs=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def batches(monkeypatch):
    """The number of rows in each forward pass that follows the probes."""
    sizes, forward = [], Classifier._forward

    def counting(self, rows, extra=0):
        sizes.extend([len(rows)] * hasattr(self, "takes_padding"))
        return forward(self, rows, extra)

    monkeypatch.setattr(Classifier, "_forward", counting)
    return sizes


@pytest.mark.parametrize(
    ("kind", "settings", "is_batched"),
    [
        ("bert", {}, True),
        ("roberta", {}, True),
        ("deberta-v2", {}, True),
        ("llama", {}, True),
        ("llama", {"pad_token_id": None}, True),
        ("qwen3", {"pad_token_id": tiny.EOS}, True),
        ("gpt2", {"pad_token_id": None}, True),
        ("gpt2", {"pad_token_id": tiny.VOCAB}, True),
        ("fnet", {}, False),  # it has no attention mask
        ("llama", {"rope_parameters": LONGROPE}, False),
    ],
)
def test_scores_are_plain_transformers_whatever_the_batch(
    tmp_path, tune, batches, kind, settings, is_batched
):
    path = save(tmp_path, kind, **settings)
    expected = close_to(map(Plain(path).of_text, TEXTS))
    assert values(score(path, group(TEXTS), text="response")) == expected
    assert (sum(batches), max(batches) > 1) == (len(set(TEXTS)), is_batched)
    tune(micro_batch_tokens=12)
    assert values(score(path, group(TEXTS), text="response")) == expected


def test_stand_in_for_a_missing_pad_id_is_no_rows_last_token(tmp_path):
    path = save(tmp_path, template="{{ messages[-1].content }}<pad>", pad_token_id=None)
    plain = Plain(path)
    expected = [plain.of_chat([{"role": "assistant", "content": text}]) for text in TEXTS]
    assert values(score(path, group(TEXTS))) == close_to(expected)


@pytest.mark.parametrize(
    ("content", "is_raw", "start"),
    [
        ("2 + 2?", False, "2 + 2?\n\n"),
        ("2 + 2 =", True, "2 + 2 ="),
        ([USER], False, "2 + 2?\n\n"),
        ([USER, {"role": "assistant", "content": "So"}], False, "user: 2 + 2?\n\nassistant: So"),
    ],
)
def test_without_a_template_prompt_and_response_are_joined(llama, caplog, content, is_raw, start):
    caplog.set_level(logging.INFO, "baton")
    scores = score(llama, group([" 4", ""], prompt(content=content)), is_raw=is_raw)
    assert values(scores) == close_to(map(Plain(llama).of_text, [f"{start} 4", start]))
    assert "set reward_model.text" in caplog.text


def test_pair_has_token_types_also_for_an_empty_response(tmp_path):
    path = save(tmp_path, "bert")
    plain, expected = Plain(path), []
    for text in ("4", ""):
        first, second = plain.tokenizer.encode("2 + 2?"), plain.tokenizer.encode(text)[1:]
        types = torch.tensor([[0] * len(first) + [1] * len(second)])
        expected.append(plain.of_ids(first + second, token_type_ids=types))
    assert values(score(path, group(["4", ""]), text="pair")) == close_to(expected)


@pytest.mark.parametrize("settings", [{}, {"text": "chat"}])
def test_chat_model_reads_the_whole_conversation_with_one_bos(tmp_path, settings):
    path = save(tmp_path, template=tiny.TEMPLATE, pad_token_id=tiny.EOS)
    begun = prompt(content=[USER, {"role": "assistant", "content": "It is"}])
    rollouts = [*group(["4"]), episode(), *group([" 4"], begun), *group(["4</s>u:Right!"])]
    replies = [[{"role": "assistant", "content": t}] for t in ("4", "It is 4", "4< /s>u:Right!")]
    chats = [[USER, *after] for after in (replies[0], EPISODE, *replies[1:])]
    assert values(score(path, rollouts, **settings)) == close_to(map(Plain(path).of_chat, chats))


def test_episode_that_the_template_refuses_fails_alone(tmp_path):
    refusal = "{% if messages | length > 2 %}{{ raise_exception('one turn') }}{% endif %}"
    path = save(tmp_path, template=refusal + tiny.TEMPLATE)
    failed, scored = score(path, [episode(), *group("4")])
    assert (failed.value, scored.error) == (min(0, scored.value), None)
    assert "one turn" in failed.error
    assert values(score(path, [episode()])) == [FAILED]
    with pytest.raises(RewardError, match=r"line 7.*one turn"):
        scorer_of(path).check([prompt(content=[USER, USER])])


@pytest.mark.parametrize(
    ("kind", "settings", "kept"),
    [
        ("bert", {"limit": 16, "max_position_embeddings": 16}, 14),
        ("roberta", {"max_position_embeddings": 18, "pad_token_id": 1}, 14),
        ("llama", {"limit": 16}, 15),
        ("llama", {"limit": 16, "template": "<s>{{ messages[-1].content }}"}, 15),
    ],
)
def test_too_long_text_loses_its_start_and_is_counted(tmp_path, caplog, kind, settings, kept):
    path, long = save(tmp_path, kind, **settings), "0123456789cdefghijklmnopqrstuvwxyz"
    texts = [long, long[:kept]]
    scores = score(path, group(texts), text="chat" if "template" in settings else "response")
    assert values(scores) == close_to(map(Plain(path).of_text, [long[-kept:], texts[1]]))
    assert [each.extras["reward_model/truncated"] for each in scores] == [1, 0]
    assert "1 of 2 texts exceed the reward model's context of 16" in caplog.text


@pytest.mark.parametrize(
    ("problem", "label", "read"),
    [
        (None, "GOOD", lambda logits: logits.softmax(0)[2]),
        (None, "fair", lambda logits: logits.softmax(0)[1]),
        (None, 0, lambda logits: logits.softmax(0)[0]),
        ("multi_label_classification", "GOOD", lambda logits: logits.sigmoid()[2]),
        ("regression", "GOOD", lambda logits: logits[2]),
    ],
)
def test_label_picks_among_several(tmp_path, problem, label, read):
    path = save(tmp_path, "bert", ("BAD", "FAIR", "GOOD"), problem_type=problem)
    expected = [read(logits) for logits in map(Plain(path).of_text, TEXTS)]
    assert values(score(path, group(TEXTS), text="response", label=label)) == close_to(expected)


def test_model_mixes_with_functions_by_weight(llama):
    others = {"reward.function": "exact", "reward.weights": [3], "reward.workers": 0}
    right, wrong = map(float, map(Plain(llama).of_text, "45"))
    scores = score(llama, group("45"), others, text="response", weight=-2)
    assert values(scores) == close_to([3 - 2 * right, -2 * wrong])
    extras = {"exact": 1, "reward_model": right, "reward_model/truncated": 0}
    assert scores[0].extras == pytest.approx(extras, abs=1e-4)


def test_no_rollouts_need_no_workers(llama):
    assert asyncio.run(scorer_of(llama).finish([])) == []


def test_models_own_code_runs_only_when_trusted(tmp_path):
    path = save(tmp_path, "bert")
    expected = close_to([Plain(path).of_text("2 + 2?\n\n4")])
    (tmp_path / "rater.py").write_text(
        "import transformers\n"
        "class Config(transformers.BertConfig):\n    model_type = 'rater'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    config = json.loads((tmp_path / "config.json").read_text())
    classes = {"AutoConfig": "rater.Config", "AutoModelForSequenceClassification": "rater.Model"}
    config |= {"model_type": "rater", "architectures": ["Model"], "auto_map": classes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"model.trust_remote_code=true"):
        score(path, group("4"))
    assert values(score(path, group("4"), {"model.trust_remote_code": True})) == expected


def rewrite(path, change):
    file = Path(path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    change(weights)
    save_file(weights, file, metadata={"format": "pt"})
    return path


def test_logit_that_is_not_finite_is_a_failure(tmp_path):
    path = rewrite(save(tmp_path), lambda weights: weights["score.weight"].fill_(torch.nan))
    [failed] = score(path, group("4"))
    assert (failed.value, "not finite" in failed.error) == (0, True)


def without_tokenizer(folder):
    save(folder, "bert")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return str(folder)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda folder: str(folder / "nowhere"), {}, "no config.json"),
        (tiny.save, {}, "which is a LlamaForCausalLM"),
        (without_tokenizer, {}, "Cannot load the tokenizer"),
        (lambda f: rewrite(save(f), lambda w: w.pop("score.weight")), {}, "would be random"),
        (lambda f: save(f, labels=("BAD", "GOOD")), {}, "one to reward: BAD, GOOD"),
        (lambda f: save(f, labels=("BAD", "GOOD")), {"label": "god"}, "Did you mean GOOD"),
        (lambda f: save(f, template="{{ messages[0].content }}"), {}, "would not see the response"),
        (save, {"text": "chat"}, "no chat template"),
        (save, {"workers": 1}, "cluster.runtime=ray"),
        (save, {"weight": 0}, "nothing would be learnt"),
    ],
)
def test_model_that_cannot_work_is_refused(tmp_path, make, settings, message):
    with pytest.raises((ConfigError, RewardError), match=message):
        score(make(tmp_path), group("4"), **settings)


@given(st.lists(st.integers(1, 50)), st.integers(1, 100), st.integers(1, 4))
def test_batches_hold_each_row_once_within_the_budget_on_any_number_of_ranks(lengths, limit, ranks):
    batches = [batch for share in share_batches(lengths, limit, ranks) for batch in share]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(b) == 1 or len(b) * max(lengths[row] for row in b) <= limit for b in batches)
    assert sorted(batches) == sorted(share_batches(lengths, limit, 1)[0])
