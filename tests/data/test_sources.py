import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from baton.errors import DataError


def write_lines(path, *prompts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))


def contents(loaded):
    return [prompt.content for prompt in loaded.prompts]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    # The library reads its environment once, and may have been imported already.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def no_datasets(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)


def test_several_files_and_patterns_are_joined_in_a_fixed_order(load):
    for name in "cab":
        write_lines(f"parts/{name}.jsonl", name)
    Path("x[1].csv").write_text("question\nx\n")
    loaded = load(["x[1].csv", "parts/*.jsonl"])
    assert contents(loaded) == ["x", "a", "b", "c"]
    assert [prompt.index for prompt in loaded.prompts] == [0, 1, 2, 3]


def test_verl_parquet_loads_unchanged(load):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "1+6?"}],
        "answer": "One and six make seven. #### 007",
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 0},
        "images": [],
    }
    pq.write_table(pa.Table.from_pylist([row]), "t.parquet")
    [prompt] = load("t.parquet").prompts
    assert (prompt.content, prompt.answer, prompt.source) == (row["prompt"], "007", "openai/gsm8k")
    assert (prompt.columns, prompt.origin) == (row, "t.parquet, row 1")


def test_parquet_adds_no_keys_to_mixed_rows(load):
    rows = [
        {
            "prompt": [{"role": "user", "content": "a"}],
            "tools": [{"parameters": {"x": {"type": "string"}}}],
            "extra_info": {"zero": 0, "deep": {"items": [1, None]}},
        },
        {
            "prompt": [{"role": "user", "content": "b", "name": "Ann"}],
            "tools": [{"parameters": {"y": {"enum": []}}}],
            "extra_info": {"text": "", "deep": {}},
        },
        {"prompt": [{"role": "user", "content": "c"}], "tools": None, "extra_info": None},
    ]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")
    assert [prompt.columns for prompt in load("t.parquet").prompts] == rows


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="needs Arrow's JSON type")
def test_parquet_maps_and_json_columns_come_back_as_python_values(load):
    columns = {
        "prompt": ["a", "b"],
        "answer": pa.array(['"007"', "7"], pa.json_()),
        "extra": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    prompts = load("t.parquet").prompts
    assert [(each.answer, each.columns["extra"]) for each in prompts] == [
        ("007", {"k": 1}),
        (7, {}),
    ]


@pytest.mark.parametrize(("bad", "message"), [(None, "is empty"), (b"\xff", "cannot be decoded")])
def test_a_bad_parquet_row_is_named_by_its_number(load, bad, message):
    column = pa.array([b"a"] * 1100 + [bad], pa.binary()).view(pa.string())
    pq.write_table(pa.table({"prompt": column}), "t.parquet")
    with pytest.raises(DataError, match=f"t.parquet, row 1101: .*{message}"):
        load("t.parquet")


@pytest.mark.parametrize(
    "path", ["trian.jsonl", "data/trian.jsonl", "dta/train.jsonl", "dta/t.jsnol", "data/t", "*.csv"]
)
def test_a_mistyped_path_is_not_looked_up_on_the_hub(load, no_datasets, path):
    write_lines("data/train.jsonl", "a")
    with pytest.raises(DataError, match=r"data\.train: no such file"):
        load(path)


def test_a_mistyped_name_gets_the_nearest_file(load):
    write_lines("train.jsonl", "a")
    with pytest.raises(DataError, match=r"Did you mean train\.jsonl"):
        load("trian.jsonl")


@pytest.mark.parametrize("name", ["owner/name", "owner/name-v1.5:test", "owner/name:main:test"])
def test_a_hub_name_without_the_extra_names_the_extra(load, no_datasets, name):
    with pytest.raises(DataError, match=r"baton-rl\[datasets\]"):
        load(name)


def test_a_data_set_has_default_splits(load, datasets):
    for split in ("train", "test"):
        write_lines(f"owner/two/{split}.jsonl", split)
    for split in ("train", "validation", "test"):
        write_lines(f"owner/three/{split}.jsonl", split)
    assert contents(load("owner/two")) == ["train"]
    assert contents(load("owner/two", key="data.val")) == ["test"]
    assert contents(load("owner/three", key="data.val")) == ["validation"]
    assert load("owner/two:test").prompts[0].origin == "owner/two:test, row 1"
    with pytest.raises(DataError, match=r"no split tset, only train, test.*Did you mean test"):
        load("owner/two:tset")


def test_a_data_set_config_can_be_named(load, datasets):
    write_lines("set/easy.jsonl", "easy")
    write_lines("set/hard.jsonl", "hard")
    Path("set/README.md").write_text(
        "---\nconfigs:\n- config_name: easy\n  data_files: easy.jsonl\n"
        "- config_name: hard\n  data_files: hard.jsonl\n---\n"
    )
    assert contents(load("set:hard:train")) == ["hard"]
    with pytest.raises(DataError, match="owner/name:config:split"):
        load("set")


def test_a_data_set_adds_no_keys_to_mixed_rows(load, datasets):
    rows = [{"prompt": "a", "extra": {"x": "007"}}, {"prompt": "b", "extra": {"y": 7}}]
    Path("set").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), "set/train.parquet")
    assert [prompt.columns for prompt in load("set").prompts] == rows


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, baton.data; print({'torch', 'pyarrow', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
