"""A reader's folder, with every file that the examples name. Hub names are folders in it."""

import json
import shutil
from contextlib import chdir

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from rewards.classifiers import save as save_classifier
from scripted import REWRITING

import baton

from .pages import ROOT

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-0.5B-Instruct")
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = [{"question": f"{n} + 3?", "answer": str(n + 3), "level": 1} for n in range(2)]
CSV = "question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in ROWS)
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
REWARD = "def compute_score(response):\n    return len(response) / 100\n\nbrief = compute_score\n"
RUN = f"""
model: {{path: {MODELS[0]}}}
data: {{train: sums.jsonl}}
reward: {{function: reward.py, workers: 0}}
rollout: {{group_size: 2, max_response_tokens: 100}}
"""
FILES = {
    **dict.fromkeys(("questions.csv", "sums.csv"), CSV),
    **dict.fromkeys(("sums.jsonl", "chats.jsonl", "held_out.jsonl"), JSONL),
    **dict.fromkeys(("reward.py", "my_reward.py"), REWARD),
    "pairs.jsonl": '{"prompt": "2 + 3?", "chosen": "5", "rejected": "6"}\n',
    "run.yaml": RUN,
}
RUNS = ("runs/demo", "runs/a", "runs/b")


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    # The short context also bounds the responses, where an example does not.
    net = tiny.model(max_position_embeddings=256, num_hidden_layers=1)
    for name in MODELS:
        tiny.save(root / name, net, template=REWRITING)
    save_classifier(root / CLASSIFIER, "bert", ("NEGATIVE", "POSITIVE"))
    for name, text in FILES.items():
        (root / name).write_text(text)
    rows = [
        {"prompt": row["question"], "answer": row["answer"], "data_source": "openai/gsm8k"}
        for row in ROWS
    ]
    for name in ("train.parquet", "test.parquet"):
        pq.write_table(pa.Table.from_pylist(rows), root / name)
    shutil.copytree(ROOT / "examples", root / "examples")
    settings = {"model.path": MODELS[0], "data.train": "sums.csv", "data.val": "sums.csv"}
    settings |= {"reward": {"function": "reward.py", "workers": 0}, "output_dir": "runs/sums"}
    with chdir(root):
        baton.train(settings | {"rollout.max_response_tokens": 8})
    for name in RUNS:
        shutil.copytree(root / "runs/sums", root / name)
    return root


@pytest.fixture
def folder(stock, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(shutil.copytree(stock, tmp_path / "reader"))
    return tmp_path / "reader"
