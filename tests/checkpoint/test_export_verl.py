"""verl's FSDP checkpoints, as `verl_saves` imitates them."""

import json
import os
import shutil
import subprocess
import sys

import fsspec
import pytest
import tiny
import torch
import torch.distributed.checkpoint
from checkpoint import verl_saves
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
from safetensors.torch import load_file
from transformers import (
    AutoModelForTokenClassification,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from baton.errors import CheckpointError

CASES = ["fsdp2", "fsdp2-hybrid", "fsdp2-moe", "fsdp1", "fsdp1-hybrid", "fsdp1-no-mesh"]


def describe(role, net):
    for part in (net.config, tiny.tokenizer()):
        part.save_pretrained(role / "huggingface")
    return role


def save(role, net, state=None):
    net.config.architectures = net.config.architectures or [type(net).__name__]
    verl_saves.save(role, net.state_dict() if state is None else state)
    return describe(role, net)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Four real ranks. They divide neither the vocabulary nor the experts, so some hold none."""
    folder = tmp_path_factory.mktemp("verl")
    nets = {"tied": tiny.model(tie_word_embeddings=True), "moe": tiny.model("mixtral", **MOE)}
    for name, net in nets.items():
        net.save_pretrained(folder / name)
    command = [sys.executable, verl_saves.__file__, str(folder)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [subprocess.Popen([*command, str(n)], env=env) for n in range(verl_saves.RANKS)]
    try:
        assert not any(rank.wait(200) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    for case in CASES:
        describe(folder / case, nets["moe" if "moe" in case else "tied"])
    return folder


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("case", CASES)
def test_shards_join_to_the_model(saved, tmp_path, out, case, device):
    role = shutil.copytree(saved / case, tmp_path / "actor")
    if device == "cuda":
        for path in role.glob("*.pt"):
            verl_saves.as_if_on_cuda(path)
    allowed = set(torch.serialization.get_safe_globals())
    export(role, out, "float32")
    original = saved / ("moe" if "moe" in case else "tied")
    assert weight_files(out) == weight_files(original)
    assert logprobs(load(out)).equal(logprobs(load(original)))
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("given", ["", "global_step_5", "global_step_5/actor"])
def test_any_level_of_verls_folder_gives_bfloat16(saved, tmp_path, out, given):
    role = shutil.copytree(saved / "fsdp2", tmp_path / "run" / "global_step_5" / "actor")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("5")
    assert export(tmp_path / "run" / given, out) == str(role)
    assert logprobs(load(out)).equal(logprobs(load(saved / "tied", dtype="bfloat16")))
    assert (out / "chat_template.jinja").read_text() == tiny.TEMPLATE


@pytest.mark.parametrize("harm", ["missing", "cut", "flipped"])
def test_a_damaged_save_is_refused_by_name_and_passed_over(saved, tmp_path, out, caplog, harm):
    old, new = (tmp_path / f"global_step_{step}" / "actor" for step in (9, 10))
    for role in (old, new):
        shutil.copytree(saved / "fsdp2", role)
    path = new / "model_world_size_4_rank_2.pt"
    if harm == "missing":
        path.unlink()
    elif harm == "cut":
        os.truncate(path, path.stat().st_size // 2)
    else:
        row = load(saved / "tied").lm_head.weight[140].detach().numpy().tobytes()
        flip_a_bit(path, path.read_bytes().index(row))
    with pytest.raises(CheckpointError, match=path.name):
        export(new, out)
    assert export(tmp_path, out) == str(old)
    assert path.name in caplog.text


@pytest.mark.parametrize("case", ["fsdp2", "fsdp1-no-mesh"])
def test_one_ranks_file_cannot_stand_for_anothers(saved, tmp_path, out, case):
    role = shutil.copytree(saved / case, tmp_path / "actor")
    shutil.copy(role / "model_world_size_4_rank_0.pt", role / "model_world_size_4_rank_1.pt")
    with pytest.raises(CheckpointError, match="do not add up"):
        export(role, out)


def test_a_save_with_transformers_4_keeps_its_experts_and_its_config(tmp_path, out):
    net = tiny.model("mixtral", **MOE)
    net.save_pretrained(tmp_path / "original")
    role = tmp_path / "actor"
    verl_saves.save(role, load_file(tmp_path / "original" / "model.safetensors"))
    old = config_of(tmp_path / "original")
    old |= {"torch_dtype": old.pop("dtype"), "rope_theta": old.pop("rope_parameters")["rope_theta"]}
    (role / "config.json").write_text(json.dumps(old))
    export(role, out)
    assert config_of(out) == old | {"torch_dtype": "bfloat16", "dtype": "bfloat16"}
    assert logprobs(load(out)).equal(logprobs(load(tmp_path / "original", dtype="bfloat16")))
    assert {path.name for path in out.iterdir()} == {"config.json", "model.safetensors"}


def test_names_of_transformers_4_are_understood_and_kept(tmp_path, out, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(text_config=tiny.SIZES, vision_config=vision | {"num_hidden_layers": 1})
    net = Gemma3ForConditionalGeneration(config).eval()
    net.save_pretrained(tmp_path / "original")
    state = {
        name.replace("vision_tower.", "vision_tower.vision_model."): values
        for name, values in load_file(tmp_path / "original" / "model.safetensors").items()
    }
    head = {"language_model.lm_head.weight": net.lm_head.weight.detach()}
    export(save(tmp_path / "actor", net, state | head), out, "float32")
    torch.testing.assert_close(load_file(out / "model.safetensors"), state, atol=0, rtol=0)
    torch.testing.assert_close(logprobs(load(out)), logprobs(net))
    assert "has no place" not in caplog.text


def test_a_critic_keeps_its_value_head(tmp_path, out):
    base = tiny.save(tmp_path / "base", tiny.model(tie_word_embeddings=True))
    critic = AutoModelForTokenClassification.from_pretrained(base, num_labels=1)
    role = save(tmp_path / "global_step_1" / "critic", critic)
    with pytest.raises(CheckpointError, match="has no actor"):
        export(role.parent, out)
    export(role, out, "float32")
    assert config_of(out)["architectures"] == ["LlamaForTokenClassification"]
    exported = load(out, AutoModelForTokenClassification)
    torch.testing.assert_close(exported(IDS).logits, critic(IDS).logits)


@pytest.mark.parametrize("file", ["lora_train_meta.json", "lora_adapter/adapter_config.json"])
def test_a_lora_adapter_is_merged_and_never_dropped(tmp_path, out, file):
    net = tiny.model("qwen2", tie_word_embeddings=True)
    role = save(tmp_path / "actor", net, verl_saves.add_lora(net, rank=4, alpha=12))
    with pytest.raises(CheckpointError, match="lora_alpha"):
        export(role, out)
    (role / file).parent.mkdir(exist_ok=True)
    (role / file).write_text('{"r": 4, "lora_alpha": 12}')
    export(role, out, "float32")
    torch.testing.assert_close(logprobs(load(out)), logprobs(net), atol=1e-4, rtol=0)


def test_adapters_that_cannot_be_merged_are_refused(tmp_path, out):
    net = tiny.model()
    state = verl_saves.add_lora(net, rank=4, alpha=12)
    dora = "base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector.default.weight"
    for message, changed in {
        "save_lora_only": {name: values for name, values in state.items() if "lora_" in name},
        "lora_magnitude_vector": state | {dora: torch.ones(48)},
    }.items():
        with pytest.raises(CheckpointError, match=message):
            export(save(tmp_path / message / "actor", net, changed), out)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["dist_ckpt/.metadata", "huggingface/config.json"], "Megatron"),
        (["dist_ckpt/.metadata", "huggingface/model.safetensors"], "Hugging Face folder already"),
        (["optim_world_size_1_rank_0.pt"], "holds no model_world_size"),
        (["model_world_size_1_rank_0.pt"], "lacks huggingface/config.json"),
        (["model_world_size_1_rank_0.pt", "model_world_size_2_rank_0.pt"], "1 and 2 ranks"),
    ],
)
def test_other_layouts_are_explained(tmp_path, out, files, message):
    for name in files:
        (tmp_path / "actor" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "actor" / name).touch()
    with pytest.raises(CheckpointError, match=message):
        export(tmp_path, out)


def test_a_remote_save_of_verls_must_be_copied_first(tmp_path, out):
    fsspec.filesystem("memory").pipe(f"{tmp_path.name}/model_world_size_1_rank_0.pt", b"")
    with pytest.raises(CheckpointError, match="only from a local folder"):
        export(f"memory://{tmp_path.name}", out)


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("trust", [False, True])
def test_a_pickle_that_calls_something_does_not_run(tmp_path, out, trust):
    mark, net = tmp_path / "ran", tiny.model()
    for call in (
        Call(os.mkdir, str(mark)),
        Call(exec, f"open({str(mark)!r}, 'w')"),
        Call(torch.save, 1, str(mark)),
        Call(torch.distributed.checkpoint.FileSystemWriter, str(mark)),
        Call(getattr, Call(torch.distributed.FileStore, str(mark), 1), "path"),
    ):
        role = save(tmp_path / "actor", net, net.state_dict() | {"lm_head.weight": call})
        with pytest.raises(CheckpointError):
            export(role, out, trust=trust)
        assert not mark.exists()
