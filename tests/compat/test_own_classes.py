"""Data set classes and reward files that are written against verl, where it is not installed."""

import json
import shlex
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import vision
from typer.testing import CliRunner

from baton import BatonError
from baton.chat.messages import images_of
from baton.cli.commands import app
from baton.compat.fitting import fitted
from baton.compat.managers import make_scorer
from baton.compat.translate import translate
from baton.loops.prompt_data import PromptData
from baton.support.verl_modules import standing_in_for_verl

COMMAND = """
actor_rollout_ref.model.path={} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=2
data.train_files=train.parquet data.train_batch_size=2 actor_rollout_ref.actor.ppo_mini_batch_size=2
data.max_response_length=4 trainer.n_gpus_per_node=1 trainer.total_epochs=1 trainer.logger=console
custom_reward_function.path=own.py baton.reward.workers=0 trainer.default_local_dir=run
"""
OWN = """
import random, zlib
import datasets, torch
from verl.utils.dataset import RLHFDataset
from verl.utils.reward_score import math_dapo

def compute_score(data_source, solution_str, ground_truth, extra_info):
    from verl.utils.reward_score.gsm8k import extract_solution
    assert extract_solution("#### 1") == "1"
    wrong = math_dapo.compute_score(solution_str, "no", strict_box_verify=True)["score"]
    return {"score": wrong + zlib.crc32(solution_str.encode()) / 2**32, data_source: 1}

def chat(text):
    return [{"role": "user", "content": text}]

class Hinted(RLHFDataset):
    def _read_files_and_tokenize(self):
        super()._read_files_and_tokenize()
        self.dataframe = self.dataframe.map(self.hinted).filter(lambda row: row["n"] != 1)

    def hinted(self, row):
        return {"prompt": chat(row["prompt"][0]["content"] + self.config.hint.text)}

    def __getitem__(self, item):
        row = super().__getitem__(item)
        row["raw_prompt"] = [{"role": "system", "content": "Be brief."}, *row["raw_prompt"]]
        row["tools_kwargs"] = {"look": {"create_kwargs": {"n": row["n"]}}}
        return row

class Plain(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, processor, config):
        self.tokenizer, self.numbers = tokenizer, random.sample(range(1000), 4)

    def __len__(self):
        return 4

    def __getitem__(self, item):
        return {"raw_prompt": chat(f"{self.numbers[item]}?"), "data_source": "made",
                "reward_model": {"ground_truth": "1"}, **self.more(item)}

    def more(self, item):
        return {}

class Encodes(Plain):
    def more(self, item):
        ids = self.tokenizer.apply_chat_template(
            chat(f"{self.numbers[item]}?"), add_generation_prompt=True, return_dict=False)
        return {"raw_prompt_ids": ids, "input_ids": torch.tensor([0, *ids]),
                "attention_mask": torch.tensor([0] + [1] * len(ids))}

class OtherIds(Plain):
    more = lambda self, item: {"input_ids": torch.tensor([5, 6])}

class Pixels(Plain):
    more = lambda self, item: {"multi_modal_inputs": {"pixel_values": torch.ones(1)}}

class Augments(Plain):
    more = lambda self, item: {"raw_prompt": chat(f"{random.random()}?")}

class Fails(Plain):
    more = lambda self, item: {"x": 1 / (item - 2)}

class Curriculum(Plain):
    def on_batch_end(self, batch): ...

class Endless(torch.utils.data.IterableDataset):
    def __init__(self, **_): ...
    def __iter__(self): ...

class Needy(Plain):
    def __init__(self, parquet_files): ...

class Same(RLHFDataset):
    pass

class Crops(RLHFDataset):
    def __getitem__(self, item):
        row = super().__getitem__(item)
        part = row["raw_prompt"][0]["content"][1]
        part["image"] = part["image"].crop((0, 0, 9, 8))
        return row

class OwnVision(RLHFDataset):
    @classmethod
    async def process_vision_info(cls, messages, image_patch_size, config): ...
"""


def named(name):
    return f"data.custom_cls.path=own.py data.custom_cls.name={name} "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def arguments(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("baton.device.hardware.get_device_name", lambda: "cpu")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [
        {
            "n": n,
            "kind": "sums",
            "data_source": "own",
            "prompt": [{"role": "user", "content": f"{n} + 1?"}],
            "reward_model": {"ground_truth": str(n + 1)},
        }
        for n in range(7)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")
    Path("own.py").write_text(OWN)
    return lambda changes: shlex.split(f"{COMMAND.format(model)} {changes}")


@pytest.fixture
def prompts(arguments):
    def read(changes):
        with ExitStack() as stack:
            data = PromptData.read(translate(arguments(changes)).config(), stack, make_scorer)
        return [*data.train.prompts, *data.val.prompts]

    return read


def run(*words, status=0):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_subclass_changes_the_rows_of_both_sets(prompts):
    read = prompts(named("Hinted") + "+data.hint.text=Think. data.val_files=train.parquet")
    assert [(p.content, p.answer, p.columns["extra_info"]["tools_kwargs"]) for p in read] == [
        (
            [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"{n} + 1?Think."},
            ],
            str(n + 1),
            {"look": {"create_kwargs": {"n": n}}},
        )
        for n in (0, 2, 3, 4, 5, 6) * 2
    ]


def test_the_base_class_gives_the_prompts_that_the_file_does(prompts):
    drawn = "data.train_max_samples=3 data.seed=5 "
    plain, through = (
        sorted((p.answer, p.token_ids, p.source) for p in prompts(drawn + how))
        for how in ("", named("Same"))
    )
    places = np.random.default_rng(5).choice(7, size=3, replace=False)
    assert plain == through and [int(each[0]) - 1 for each in plain] == sorted(places)


def test_a_plain_class_needs_no_file_and_draws_from_the_seed(prompts):
    ids = [
        [p.token_ids for p in prompts(named(name) + f"data.train_files=nowhere data.seed={seed}")]
        for name, seed in (("Plain", 1), ("Encodes", 1), ("Plain", 2))
    ]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.slow
def test_images_come_through_as_the_class_leaves_them(arguments, prompts, tmp_path):
    vision.picture(0).save(png := BytesIO(), "PNG")
    row = {
        "prompt": [{"role": "user", "content": "See <image> here."}],
        "images": [{"bytes": png.getvalue(), "path": None}],
        "reward_model": {"ground_truth": "1"},
    }
    pq.write_table(pa.Table.from_pylist([row]), "train.parquet")
    seeing = f"actor_rollout_ref.model.path={vision.save(tmp_path / 'seeing', 'idefics3')} "
    [plain], [same], [cropped] = (prompts(seeing + n) for n in ("", named("Same"), named("Crops")))
    assert (same.token_ids, same.images) == (plain.token_ids, plain.images)
    assert [(each.width, each.height) for each in images_of(*cropped.content)] == [(9, 8)]
    assert fitted(translate(arguments(seeing + named("Crops")))).model.train_tower
    with pytest.raises(BatonError, match=r"never calls OwnVision\.process_vision_info"):
        prompts(seeing + named("OwnVision"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (named("OtherIds"), "OtherIds, row 1: its input_ids are not those of the chat template"),
        (named("Pixels"), "row 1: it has multi_modal_inputs"),
        (named("Augments"), "row 1: prompt differs each time"),
        (named("Fails"), r"(?s)Fails, row 3 has failed.*own\.py.*ZeroDivisionError"),
        (named("Curriculum"), r"never calls Curriculum\.on_batch_end"),
        (named("Endless"), "needs __len__"),
        (named("Needy"), "requires parquet_files"),
        (named("Plain") + "data.train_max_samples=2", "takes no max_samples"),
        (named("Hinted"), "hint"),
        (named("Same") + "data.train_files=none.jsonl", r"cannot read none\.jsonl"),
        ("data.reward_fn_key=knd", "reward_fn_key is knd.*Did you mean kind"),
    ],
)
def test_what_cannot_be_honoured_is_named(prompts, changes, message):
    with pytest.raises(BatonError, match=message):
        prompts(changes)


@pytest.mark.slow
def test_the_printed_config_resumes_to_the_same_run_and_notices_an_edit(arguments):
    own = named("Hinted") + "+data.hint.text=Go. data.reward_fn_key=kind "
    run("verl", *arguments(own + "baton.reward.workers=1"))
    Path("run.yaml").write_text(run("verl", "--print", *arguments(own)).stdout)
    again = ("train", "run.yaml", "output_dir=again", "checkpoint.dir=again")
    run(*again, "train.steps=1")
    Path("own.py").write_text(OWN.replace("(self.hinted)", "(self.hinted, desc='Hints')"))
    assert "verl.dataset_class has changed in own.py" in run(*again, status=2).stderr
    Path("own.py").write_text(OWN)
    assert "Resuming after step 1" in run(*again).stdout
    weights = {Path(name, "model/model.safetensors").read_bytes() for name in ("run", "again")}
    last = json.loads(Path("again/metrics.jsonl").read_text().splitlines()[-1])
    assert len(weights) == 1 and last["step"] == 3
    assert "reward/sums/mean" in last and "reward/own/mean" not in last


@pytest.mark.slow
def test_a_class_that_maps_in_processes_is_measured(arguments):
    Path("own.py").write_text(OWN.replace("(self.hinted)", "(self.hinted, num_proc=2)"))
    rows = "data.val_files=train.parquet data.val_max_samples=4 data.shuffle=false "
    run("verl", *arguments(f"{named('Hinted')}{rows}+data.hint.text=Go. trainer.val_only=true"))
    [responses] = Path("run").rglob("responses.jsonl")
    assert len(responses.read_text().splitlines()) == 3  # the class drops one of the first four


def test_the_helpers_of_reward_files():
    with standing_in_for_verl():
        from verl.utils.reward_score import default_compute_score, geo3k, math_dapo, math_reward

    text = r"<think></think> \boxed{1} or \boxed{\frac{1}{2}}. Answer: 3"
    box = math_reward.last_boxed_only_string(text)
    assert box == math_dapo.last_boxed_only_string(text) == r"\boxed{\frac{1}{2}}"
    assert math_reward.is_equiv(math_reward.remove_boxed(box), "0.5")
    assert math_reward.remove_boxed(math_reward.last_boxed_only_string(r"$\boxed 5$")) == "5"
    assert default_compute_score("math_dapo", text, "3", extra_info={})["score"] == 1
    strict = math_dapo.compute_score(text, "3", strict_box_verify=True)
    assert strict == {"score": -1, "acc": False, "pred": r"\frac{1}{2}"}
    assert geo3k.compute_score(text, "7", format_score=0.25) == 0.25
