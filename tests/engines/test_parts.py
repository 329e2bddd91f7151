"""What the adapters share, which needs no engine."""

import asyncio
import json
import sys
from pathlib import Path

import engine_families
import families
import published
import pytest
import tiny
import torch
from engine_rig import model, request, settings
from safetensors.torch import load_file

from baton import engines
from baton.config import ModelConfig
from baton.engines import check_engine, open_engine
from baton.engines.backend import Sampled
from baton.engines.host import RequestTable
from baton.engines.hosted import environment
from baton.engines.model_files import engine_folder
from baton.engines.sharing import share
from baton.engines.weights import LatentPairs, WeightManifest
from baton.errors import ConfigError, SyncError, TrainingError
from baton.model import ModelSource
from baton.model.handover import handed_over
from baton.records import StopReason

OWN = """
class Engine:
    generate = abort = sleep = begin = load = wake = close = None
    def __init__(self, settings):
        self.settings = settings

async def later(settings):
    return Engine(settings)
"""


def test_unknown_or_absent_engine_is_named_with_the_fix(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean vllm"):
        check_engine("vlm")
    monkeypatch.setitem(sys.modules, "sglang", None)
    with pytest.raises(ConfigError, match="pip install sglang=="):
        check_engine("sglang")


@pytest.mark.parametrize("factory", ["Engine", "later"])
def test_users_factory_may_be_plain_or_async(factory, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    assert asyncio.run(open_engine(f"{tmp_path}/own.py:{factory}", "given")).settings == "given"


def test_users_engine_must_have_every_method():
    with pytest.raises(ConfigError, match="str that it returned has no generate, abort"):
        asyncio.run(open_engine("builtins:str", "given"))


def test_ranks_must_divide_the_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "check_engine", lambda name: None)
    with pytest.raises(ConfigError, match="divisor of 4"):
        asyncio.run(open_engine("vllm", settings(tmp_path, ranks=3)))


def test_engine_gets_its_devices_and_no_trainers_rank(monkeypatch):
    for key in ("RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE", "VLLM_HOST_IP"):
        monkeypatch.setenv(key, "1")
    env = environment("vllm", ["2", "5"])
    assert not {"RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"} & env.keys()
    assert (env["VLLM_HOST_IP"], env["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert "2,5" in env.values()


def test_shared_tensors_outlive_their_sender_and_its_tensors():
    tensors = [torch.ones(3).bfloat16(), torch.randn(4, 5).T, torch.tensor(2.0), torch.ones(0, 2)]
    sent = [(str(index), tensor.clone()) for index, tensor in enumerate(tensors)]
    with share(sent) as shared:
        opened = shared.open()
    for _, tensor in sent:
        tensor.zero_()
    torch.testing.assert_close([tensor for _, tensor in opened], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("shape", ["tied", "untied", "experts"])
def test_engines_get_what_the_models_files_hold(shape, tmp_path):
    net = model(shape, seed=0)
    net.save_pretrained(tmp_path)
    with torch.device("meta"):
        manifest = WeightManifest(type(net)(net.config))
    stored = dict(manifest.as_stored(net.named_parameters()))
    torch.testing.assert_close(stored, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        name if name in ("qwen3_5", "glm4_moe") else pytest.param(name, marks=pytest.mark.slow)
        for name in engine_families.CASES
    ],
)
def test_engines_get_the_published_names_and_buffers_without_the_tower(case, tmp_path):
    source = ModelSource.open(engine_families.save(tmp_path, case))
    manifest = WeightManifest(source.skeleton(), source.config)
    sent = handed_over(source.load(torch.float32, torch.device("cpu"))).items()
    stored = {
        n: t for n, t in published.tensors(tmp_path).items() if not published.OF_TOWER.search(n)
    }
    if case == "qwen3_vl_moe":  # as published, with the inputs first
        stored |= {name: tensor.mT for name, tensor in stored.items() if ".experts." in name}
        assert stored["model.language_model.layers.0.mlp.experts.down_proj"].shape == (4, 64, 128)
    torch.testing.assert_close(dict(manifest.as_stored(sent)), stored, rtol=0, atol=0)
    *rest, (last, _) = sent
    manifest.note_loaded(rest)
    with pytest.raises(SyncError, match=last):  # a buffer, if it has any
        manifest.check_whole()


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_vl_moe"])
def test_engine_builds_a_quantized_checkpoint_unquantized(kind, tmp_path):
    published.quantize(tmp_path, kind)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with engine_folder(ModelSource.open(ModelConfig(path=str(tmp_path)))) as folder:
        config = Path(folder, "config.json").read_text()
        names = [path.name for path in Path(folder).iterdir()]
    assert "quant" not in config
    assert json.loads(config)["architectures"] == published.config_of(tmp_path)["architectures"]
    assert "tokenizer.json" in names
    assert not [name for name in names if "quant" in name or "safetensors" in name]


@pytest.mark.parametrize(("says", "tied"), [(False, False), (True, True), (True, False)])
def test_engine_ties_the_head_as_the_trainer_does(says, tied, tmp_path):
    kind, settings = engine_families.CASES["mistral3"]
    tiny.save(tmp_path, families.build(kind, settings | {"tie_word_embeddings": tied}))
    config = published.config_of(tmp_path) | {"tie_word_embeddings": says}
    assert not config["text_config"]["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = ModelSource.open(ModelConfig(path=str(tmp_path)))
    for net in (source.skeleton(), source.load(torch.float32, torch.device("cpu"))):
        assert (net.lm_head.weight is net.get_input_embeddings().weight) == tied
    with engine_folder(source) as folder:
        config = published.config_of(Path(folder))
    assert config["tie_word_embeddings"] == config["text_config"]["tie_word_embeddings"] == tied


def test_latent_projections_of_a_layer_stay_in_one_call():
    pairs, names = (
        LatentPairs(),
        ["0.q_a_proj.w", "0.norm", "0.kv_a_proj_with_mqa.w", "1.q_a_proj.w"],
    )
    calls = [[name for name, _ in pairs.whole([(each, None)])] for each in names]
    assert calls == [[], [names[1]], [names[0], names[2]], []]
    assert pairs.rest() == [(names[3], None)]


def test_update_must_bring_each_tensor_once():
    net = model("tied", seed=0)
    manifest, (first, *rest) = WeightManifest(net), net.named_parameters()
    with pytest.raises(SyncError, match=r"lm_head\.weight, which is no parameter"):
        manifest.check([("lm_head.weight", first[1])])
    manifest.note_loaded(rest)
    with pytest.raises(SyncError, match="twice"):
        manifest.check(rest)
    with pytest.raises(SyncError, match=first[0]):
        manifest.check_whole()


class Counter:
    """Counts up, and ends by itself at each multiple of 5. It misses its first abort."""

    def __init__(self):
        self.aborts = 0

    async def generate(self, key, asked):
        last = asked.prompt_ids[-1]
        while last < 0 and self.aborts < 2:
            await asyncio.sleep(0.01)
        count = min(5 - last % 5, asked.max_tokens) if last > 0 else 0
        routes = bytes([asked.sampled] * (len(asked.prompt_ids) + count - 1))
        return Sampled(list(range(last + 1, last + 1 + count)), [asked.sampled] * count, routes)

    async def abort(self, keys):
        self.aborts += 1


def test_response_goes_on_past_an_end_id_that_was_not_asked_for():
    sampled, reason = asyncio.run(RequestTable(Counter()).generate("a", request([3], max_tokens=8)))
    assert sampled == (list(range(4, 12)), [0, 0, 2, 2, 2, 2, 2, 7], bytes([0] * 2 + [2] * 5 + [7]))
    assert reason == StopReason.LENGTH
    with pytest.raises(TrainingError, match="gave up"):
        asyncio.run(RequestTable(Counter()).generate("a", request([0])))


def test_lost_abort_is_sent_again():
    async def run():
        requests = RequestTable(Counter())
        flying = asyncio.create_task(requests.generate("a", request([-1])))
        await asyncio.sleep(0)
        await requests.abort()
        return flying.result()

    assert asyncio.run(run()) == (([], [], b""), StopReason.ABORT)
