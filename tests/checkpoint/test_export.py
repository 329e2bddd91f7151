"""A checkpoint of baton's becomes the folder that `save_pretrained` would write."""

import errno
import json
import shutil
import weakref
from functools import partialmethod

import fsspec
import pytest
import tiny
import torch
from checkpoint.export_checks import (
    IDS,
    MOE,
    config_of,
    export,
    flip_a_bit,
    load,
    logprobs,
    weight_files,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from baton.checkpoint import CheckpointError, CheckpointManager
from baton.checkpoint.export import layout
from baton.checkpoint.export.folder import replace_model
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.storage import LocalPath, storage_path

MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gpt_neox": {"head_dim": ...},
    "mixtral": MOE,
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
open({mark!r}, "w").close()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def save(path, net=None, optimizer=None, **settings):
    manager = CheckpointManager(net or tiny.model(), optimizer, None, tiny.tokenizer(), settings)
    manager.save_checkpoint(path)
    manager.wait()
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", MODELS)
def test_export_is_what_save_pretrained_writes(tmp_path, out, kind, dtype):
    net = tiny.model(kind, **MODELS[kind])
    expected = load(tiny.save(tmp_path / "float32", net), dtype=dtype)
    tiny.save(tmp_path / "expected", expected)
    net.config.dtype = dtype  # master weights, with the config of the model that computes
    export(save(tmp_path / "step", net), out)
    assert weight_files(out) == weight_files(tmp_path / "expected")
    assert config_of(out) == config_of(tmp_path / "expected")
    assert {p.name for p in out.iterdir()} == {p.name for p in (tmp_path / "expected").iterdir()}
    assert logprobs(load(out)).equal(logprobs(expected))


def test_dtype_tokenizer_and_generation_settings_arrive(tmp_path, out):
    net = tiny.model()
    net.generation_config.temperature = 0.6  # without do_sample, which save_pretrained refuses
    export(save(tmp_path / "step", net), out, "float16")
    exported = load(out)
    assert (exported.dtype, exported.generation_config.temperature) == (torch.float16, 0.6)
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE


def test_a_large_model_gets_several_files_and_an_index(tmp_path, out, monkeypatch):
    monkeypatch.setattr(layout, "FILE_BYTES", 40_000)
    net = tiny.model("mixtral", **MOE)
    net.save_pretrained(tmp_path / "expected", max_shard_size=40_000)
    export(save(tmp_path / "step", net), out)
    index, expected = (
        json.loads((folder / "model.safetensors.index.json").read_text())
        for folder in (out, tmp_path / "expected")
    )
    assert len(set(index["weight_map"].values())) > 3
    assert index["weight_map"].keys() == expected["weight_map"].keys()
    assert index["metadata"] == expected["metadata"]
    torch.testing.assert_close(logprobs(load(out)), logprobs(net))


def test_one_weight_at_a_time_is_in_memory_and_never_the_optimizer(tmp_path, out, monkeypatch):
    net = tiny.model()
    optimizer = torch.optim.AdamW(net.parameters())
    net(IDS, labels=IDS).loss.backward()
    optimizer.step()
    save(tmp_path / "step", net, optimizer)
    fill, read = Checkpoint.fill, []

    def watched(self, pairs):
        assert not any(earlier() is not None for earlier in read)
        read.extend(weakref.ref(target) for _, target in pairs)
        fill(self, pairs)

    monkeypatch.setattr(Checkpoint, "fill", watched)
    export(tmp_path / "step", out)
    assert len(read) == len(net.state_dict())
    assert logprobs(load(out)).equal(logprobs(net))


def test_weights_that_were_untied_stay_untied(tmp_path, out, caplog):
    net = tiny.model(tie_word_embeddings=True)
    net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight * 2)
    export(save(tmp_path / "step", net), out)
    assert config_of(out)["tie_word_embeddings"] is False
    assert logprobs(load(out)).equal(logprobs(net))
    assert "unties" in caplog.text


def test_an_added_head_is_kept_and_reported(tmp_path, out, caplog):
    net = tiny.model()
    net.extra = torch.nn.Linear(3, 1)
    net.save_pretrained(tmp_path / "expected")
    export(save(tmp_path / "step", net), out)
    assert weight_files(out) == weight_files(tmp_path / "expected")
    assert "extra.bias" in caplog.text


@pytest.mark.parametrize("given", ["run", "run/checkpoints", "elsewhere"])
def test_a_folder_gives_its_newest_whole_checkpoint(tmp_path, out, caplog, given):
    root = tmp_path / "run" / "checkpoints"
    for step in (2, 10, 11, 12):
        save(root / f"global_step_{step}", tiny.model(seed=step))
    flip_a_bit(next(root.glob("global_step_11/*/shard_0.safetensors")), -5)
    (root / "global_step_12" / "manifest.json").unlink()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "config.yaml").write_text(f"checkpoint:\n  dir: {root}\n")
    assert export(tmp_path / given, out) == str(root / "global_step_10")
    assert logprobs(load(out)).equal(logprobs(tiny.model(seed=10)))
    assert ["global_step_12" in m for m in caplog.messages if "passed over" in m] == [True, False]


def test_a_url_and_a_step_with_roles_are_read(tmp_path, out):
    root = f"memory://{tmp_path.name}"
    save(f"{root}/global_step_1/actor")
    assert export(root, out) == f"{root}/global_step_1/actor"
    assert logprobs(load(out)).equal(logprobs(tiny.model()))


def test_mistakes_name_their_cause_and_leave_nothing(tmp_path, out):
    save(tmp_path / "good")
    save(tmp_path / "plain", torch.nn.Linear(2, 2))
    save(tmp_path / "extra", save_contents=["extra"])
    save(tmp_path / "all" / "global_step_1")
    flip_a_bit(next(tmp_path.glob("all/*/*/shard_0.safetensors")), -5)
    other = tiny.model()
    other.config.intermediate_size += 1
    save(tmp_path / "other", other)
    tiny.save(tmp_path / "model")
    before = set(tmp_path.iterdir())
    for source, message in {
        "absent": "no checkpoint at",
        "plain": "not a transformers model",
        "extra": "holds no model",
        "all/global_step_1": "does not match its checksum",
        "all": "No checkpoint in",
        "other": r"gate_proj.weight is of shape \[48, 32\], and must be of shape \[49, 32\]",
        "model": "a Hugging Face folder",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            export(tmp_path / source, out)
    with pytest.raises(CheckpointError, match="float32, bfloat16, float16"):
        export(tmp_path / "good", out, "int8")
    with pytest.raises(CheckpointError, match="is a URL"):
        export(tmp_path / "good", type(out)("memory://out"))
    for used in (tmp_path / "model", tmp_path / "model" / "config.json"):
        with pytest.raises(CheckpointError, match="new or empty"):
            export(tmp_path / "good", used)
    assert set(tmp_path.iterdir()) == before


@pytest.fixture
def room(monkeypatch):
    """The disk is full after as many writes as the list has entries."""
    left = [None] * 100

    def counted(self, write, data):
        if not left:
            raise OSError(errno.ENOSPC, "No space left on device")
        left.pop()
        write(self, data)

    for name in ("write", "put"):
        monkeypatch.setattr(LocalPath, name, partialmethod(counted, getattr(LocalPath, name)))
    return left


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_out_as_it_was(tmp_path, out, room, exists):
    step = save(tmp_path / "step")
    if exists:
        out.mkdir()
    before = set(tmp_path.rglob("*"))
    for writes in range(6):
        room[:] = [None] * writes
        with pytest.raises(CheckpointError, match="No space left"):
            export(step, out)
        assert set(tmp_path.rglob("*")) == before
    room[:] = [None] * 6
    export(step, out)
    assert logprobs(load(out)).equal(logprobs(tiny.model()))


def test_a_replacement_that_fails_does_not_look_whole(tmp_path, out, room):
    checkpoint = Checkpoint(storage_path(save(tmp_path / "step")))
    for writes in range(6):
        tiny.save(out, tiny.model(seed=1))
        room[:] = [None] * writes
        with pytest.raises(OSError, match="No space left"):
            replace_model(checkpoint, storage_path(out))
        assert not (out / "config.json").exists()


def test_hf_model_replaces_an_older_one_on_remote_storage(tmp_path, out):
    url, storage = f"memory://{tmp_path.name}/step", fsspec.filesystem("memory")
    storage.pipe(f"{url}/huggingface/model.safetensors.index.json", b"{}")
    net = tiny.model()
    random_state = torch.get_rng_state()
    save(url, net, save_contents=["hf_model"])
    assert torch.get_rng_state().equal(random_state)
    storage.get(f"{url}/huggingface", str(out), recursive=True)
    assert list(weight_files(out)) == ["model.safetensors"]
    assert logprobs(load(out)).equal(logprobs(net))


def test_code_in_a_checkpoint_runs_only_when_trusted(tmp_path, out, monkeypatch):
    cache, mark, own = tmp_path / "modules", tmp_path / "ran", tmp_path / "own"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cache))
    monkeypatch.syspath_prepend(cache)
    tiny.save(own)
    (own / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (own / "config.json").write_text(json.dumps(config_of(own) | changes))
    net = AutoModelForCausalLM.from_pretrained(own, trust_remote_code=True)
    step = save(tmp_path / "step", net, save_contents=["model", "hf_model"])
    shutil.rmtree(own)
    mark.unlink()
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        export(step, out)
    assert not mark.exists()
    export(step, out, trust=True)
    for folder in (out, step / "huggingface"):
        exported = load(folder, trust_remote_code=True)
        assert type(exported).__name__ == "OwnForCausalLM"
        assert logprobs(exported).equal(logprobs(net))


def test_hf_model_works_for_a_class_of_the_callers_own(tmp_path):
    class ScaledForCausalLM(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, 5)

    net = ScaledForCausalLM(LlamaConfig(**tiny.SIZES))
    step = save(tmp_path / "step", net, save_contents=["hf_model"])
    assert logprobs(load(step / "huggingface", ScaledForCausalLM)).equal(logprobs(net))
