"""Images in vLLM: after each hand-over it samples as transformers does."""

import asyncio
import zlib
from dataclasses import replace

import engine_families
import pytest
import torch
import vision
from engine_rig import DTYPE, ON_CPU, Rig, as_on_a_gpu, pretend_ipc, request, with_torchvision
from PIL import Image

import baton
from baton.chat.messages import Content, Notes
from baton.chat.renderer import Renderer
from baton.config import DataConfig, ModelConfig
from baton.errors import ConfigError
from baton.images import read_image
from baton.model import ModelSource
from baton.records import Completion, StopReason

pytestmark = pytest.mark.vllm

STRAY = 263  # in the reference, it stands for an image token outside an image
SMALLER = {
    "idefics3": {"size": {"longest_edge": 48}},
    "gemma3": {"image_mean": [0.2, 0.3, 0.4]},
    "glm4v": {},
}
# It notes each image that the tower gets, and loses its weights in a deep sleep as on a GPU.
WATCHED = """
import os, sys

if "baton.engines.host" in sys.orig_argv:
    from baton.engines import vllm

    def start(launch, start=vllm.start):
        backend, devices = start(launch), launch.settings.devices
        [model] = backend._engine.apply_model(lambda model: model)
        embed, sleep = model.embed_multimodal, backend._engine.sleep

        def noted(**inputs):
            features = embed(**inputs)
            with open(os.environ["ENCODED"], "a") as file:
                file.write("." * len(features))
            return features

        def forgetful(level):
            sleep(level=level)
            for weight in model.parameters() if level == 2 and not any(devices) else ():
                weight.data.fill_(float("nan"))

        model.embed_multimodal, backend._engine.sleep = noted, forgetful
        return backend

    vllm.start = start
"""


@pytest.fixture(autouse=True)
def torchvision(monkeypatch, tmp_path):
    with_torchvision(monkeypatch, tmp_path)


def saved(folder, family):
    """In sizes that vLLM's kernels take. On a CPU, an image of Gemma 3's must be one token."""
    folder = folder / "model"
    with pytest.MonkeyPatch.context() as patch:
        own = vision._MODELS[family]
        if family.startswith("qwen3_5") or family == "qwen3_vl_moe":
            patch.setitem(vision._MODELS, family, engine_families.CASES[family][1])
        if family == "glm4v":  # transformers always has these biases, and vLLM only if told
            text = own["text_config"] | {"attention_bias": True}
            patch.setitem(vision._MODELS, family, own | {"text_config": text})
        if family == "gemma3":
            patch.setitem(vision._MODELS, family, own | {"mm_tokens_per_image": 1})
            patch.setitem(vision.PROCESSORS[family], "processor", {"image_seq_length": 1})
        return vision.save(folder, family)


def user(*parts):
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return [{"role": "user", "content": content}]


class Case:
    """An engine, and transformers with the same weights."""

    def __init__(self, folder, family, ranks=1, **model):
        self.dtype = torch.bfloat16 if family.startswith("qwen3_5") else DTYPE
        options = SMALLER.get(family, {"max_pixels": 1024})
        settings = ModelConfig(path=saved(folder, family), processor_kwargs=options, **model)
        self.source = source = ModelSource.open(settings)
        self.renderer = Renderer(DataConfig(), source.tokenizer, Notes(), source.processor)
        self.net = vision.load(settings.path)[0].to(self.dtype).float()
        self.net.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: (args[0].masked_fill(args[0] == STRAY, source.processor.token),)
        )
        sizes = {"dtype": self.dtype, "max_tokens": 700, "cache_bytes": 2**22, "has_images": True}
        self.rig = Rig("vllm", folder / "unused", ranks=ranks, model=settings, **sizes)

    async def update(self, seed):
        """Every weight that a run would train changes."""
        trained = self.source.load(torch.float32, torch.device("cpu"))
        whole, generator = dict(self.net.named_parameters()), torch.Generator().manual_seed(seed)
        for name, weight in trained.named_parameters():
            if weight.requires_grad:
                noise = 0.05 * torch.randn(weight.shape, generator=generator)
                weight.data = (weight.data + noise).to(self.dtype).float()
                own = name if name in whole else name.replace("model.", "model.language_model.", 1)
                whole[own].data = weight.data
        await self.rig.update(trained)

    def asking(self, *parts, **changes):
        given = [part if isinstance(part, str) else read_image(part, "a test") for part in parts]
        [(ids, images)] = self.renderer.encode([Content("a test", user(*given), None)])
        return request(ids, images=images, **changes)

    @torch.no_grad()
    def gaps(self, asked, done):
        processor = self.source.processor
        ids = torch.tensor([asked.prompt_ids + done.token_ids])
        is_image = torch.zeros_like(ids)
        for start, end in (run for span in asked.images for run in span.runs):
            is_image[0, start:end] = 1
        images = [span.image.open() for span in asked.images]
        inputs = {}
        if images:
            text = [processor.placeholder * len(images)]
            inputs = dict(processor.own(text=text, images=[images], return_tensors="pt"))
            inputs |= dict.fromkeys(
                inputs.keys() & {"token_type_ids", "mm_token_type_ids"}, is_image
            )
            del inputs["attention_mask"]
        hidden = (ids == processor.token) & (is_image == 0)
        if STRAY in ids:  # it was sampled, which the reference cannot tell from the stand-in
            return torch.zeros(0)
        logits = self.net(**inputs | {"input_ids": ids.masked_fill(hidden, STRAY)}, use_cache=False)
        logprobs = logits.logits[0, len(asked.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(len(done.token_ids)), list(done.token_ids)]
        return (expected - torch.tensor(done.logprobs)).abs()

    async def check(self, asked):
        done = await asyncio.gather(*map(self.rig.engine.generate, asked))
        found = [gaps for gaps in map(self.gaps, asked, done) if len(gaps)]
        assert len(found) > len(asked) / 2
        for gaps in found:
            assert gaps.max() < 2e-4 if self.dtype == torch.float32 else gaps.mean() < 0.08

    def prompts(self, max_tokens=8):
        """With 4 images in all. The first two differ in theirs alone, past a cache's block."""
        first, second, wide = vision.picture(0), vision.picture(1), vision.picture(2, (64, 20))
        token = self.source.tokenizer.convert_ids_to_tokens(self.source.processor.token)
        typed, long = "" if token == self.source.processor.placeholder else token, " and so" * 12
        prompts = [
            (first, long),
            (second, long),
            (wide, first, first, "\n\nthen\n", vision.picture(3, (20, 60)), f"{typed}."),
            ("No image.",),
        ]
        asked = [self.asking(*parts, max_tokens=max_tokens) for parts in prompts]
        assert asked[0].prompt_ids == asked[1].prompt_ids
        stray = (self.source.processor.token, 30) * 2
        more = asked[0].after(Completion(stray, (), (), StopReason.ABORT))
        return [*asked, replace(more, max_tokens=max_tokens), replace(asked[0], seed=1)]


@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize(
    "family", [*vision.FAST, "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "glm4v"]
)
def test_vllm_reads_images_as_transformers_does(family, train_tower, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WATCHED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ENCODED", str(encoded := tmp_path / "encoded"))
    if ON_CPU:
        pretend_ipc(monkeypatch, tmp_path)
    case = Case(tmp_path, family, train_tower=train_tower)

    async def run():
        for seed in range(2):
            await case.update(seed)
            encoded.write_text("")
            await case.check(case.prompts())
            assert len(encoded.read_text()) == 4
            await case.check(case.prompts()[::-1])  # from its caches

    try:
        asyncio.run(run())
    finally:
        case.rig.engine.close()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", ["two ranks", "as on a GPU"])
def test_frozen_tower_outlasts_updates_that_leave_it_out(way, tmp_path, monkeypatch):
    if way == "as on a GPU":
        as_on_a_gpu(monkeypatch, tmp_path)
    case = Case(tmp_path, "qwen3_vl", ranks=2 if way == "two ranks" else 1)

    async def run():
        for seed in range(2):
            await case.update(seed)
            await case.check(case.prompts(max_tokens=2))

    try:
        asyncio.run(run())
    finally:
        case.rig.engine.close()


def test_request_ends_at_an_abort_while_its_image_waits(tmp_path):
    case = Case(tmp_path, "idefics3")
    engine = case.rig.engine

    async def run():
        await case.update(0)
        asked = [case.asking(vision.picture(n), "?", max_tokens=500) for n in range(50)]
        tasks = [asyncio.create_task(engine.generate(each)) for each in asked]
        await asyncio.sleep(0)
        await case.update(1)
        assert {each.stop_reason for each in await asyncio.gather(*tasks)} == {StopReason.ABORT}
        await case.check([replace(each, max_tokens=2) for each in asked])

    try:
        asyncio.run(run())
    finally:
        engine.close()


@pytest.mark.skipif(not ON_CPU, reason="a GPU's kernels have that mask")
def test_gemma_3_takes_text_but_no_image_without_its_mask(tmp_path):
    settings = {"model.path": vision.save(tmp_path, "gemma3"), "rollout.engine": "vllm"}
    with baton.Session(settings) as session:
        assert session.sample(["Go."], max_tokens=2)[0][0].response_ids
        with pytest.raises(ConfigError, match="on a CPU it would not let the tokens"):
            session.sample([user(vision.picture(0), "What?")], max_tokens=2)


def run_settings(folder, path):
    """One photo is turned by its EXIF tag."""
    (exif := Image.Exif())[0x0112] = 6
    vision.picture(0).save(photo := folder / "photo.jpg", exif=exif)
    images = [[str(photo)], [vision.picture(1)], [vision.picture(2), vision.picture(1)], []]
    return {
        "model.path": path,
        "model.dtype": "float32" if ON_CPU else "bfloat16",
        "data.train": [{"prompt": "What is it?", "images": each} for each in images],
        "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
        "reward.workers": 0,
        "rollout": {"engine": "vllm", "group_size": 4, "max_response_tokens": 8},
        "train": {"prompts_per_step": 4, "steps": 3},
        "algorithm.kl_coef": 1e-3,
        "optim.lr": 0.01,
        "output_dir": str(folder / "run"),
    }


def check_run(settings):
    metrics = baton.train(settings).metrics
    assert metrics[-1]["kl/mean"] > 0.01  # so the base model would have shown in the gap
    for line in metrics:
        assert line["logprob_gap/max"] < 2e-4 if ON_CPU else line["logprob_gap/mean"] < 0.05


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("qwen2_5_vl", {"train_tower": True}),
        ("idefics3", {"lora_rank": 4}),
        ("qwen3_vl", {"lora_rank": 4, "train_tower": True}),
    ],
)
def test_whole_run(family, model, tmp_path):
    settings = run_settings(tmp_path, saved(tmp_path, family))
    check_run(settings | {f"model.{key}": value for key, value in model.items()})


@pytest.mark.timeout(600)
def test_given_adapter_acts_in_a_frozen_tower(tmp_path):
    settings = run_settings(tmp_path, saved(tmp_path, "idefics3"))
    first = {"model.lora_rank": 4, "model.train_tower": True, "output_dir": str(tmp_path / "first")}
    baton.train(settings | first | {"rollout": settings["rollout"] | {"engine": "native"}})
    check_run(settings | {"model.path": str(tmp_path / "first/model/adapter")})
