"""An image reaches an engine once, or is refused. It is never left out."""

import asyncio
import threading
from pathlib import Path

import pytest
import torch
import vision

import baton
from baton.config import ModelConfig
from baton.engines import check_takes_images, pixels
from baton.errors import ConfigError
from baton.images import read_image
from baton.model import ModelSource

OWN = Path(__file__).parents[1] / "runs/own_engine.py"
IMAGES = [read_image(vision.picture(seed), "a test") for seed in range(3)]
CHAT = [{"role": "user", "content": [{"type": "image", "image": vision.picture(0)}]}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ModelSource.open(ModelConfig(path=vision.save(tmp_path_factory.mktemp("m"), "idefics3")))


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("sglang", {}, "sglang, and baton gives it text only"),
        ("trtllm", {}, "trtllm, and baton gives it text only"),
        ("vllm", {"language_model_only": True}, "language_model_only is true"),
        (f"{OWN}:Engine", {}, "takes_images = True"),
    ],
    ids=["sglang", "trtllm", "vllm", "own"],
)
def test_engine_that_takes_no_images_is_named(source, name, kwargs, cause):
    with pytest.raises(ConfigError, match=cause):
        check_takes_images(name, source, kwargs)


def test_data_with_images_is_refused_before_a_worker_starts(source, tmp_path):
    settings = {"model.path": source.files.path, "data.train": [{"prompt": CHAT, "answer": "1"}]}
    settings |= {"reward.function": "exact", "output_dir": str(tmp_path)}
    with pytest.raises(ConfigError, match="takes_images = True"):  # it could not even be built
        baton.train(settings | {"rollout.engine": f"{OWN}:Engine"})


def test_own_engine_samples_text_and_gets_images_only_if_it_says_so(source):
    settings = {"model.path": source.files.path, "rollout.engine_kwargs.devices": 1}
    with baton.Session(settings | {"rollout.engine": f"{OWN}:Engine"}) as session:
        assert session.sample(["Go."], n=1, max_tokens=2)[0][0].response_ids
        with pytest.raises(ConfigError, match="takes_images = True"):
            session.sample([CHAT], n=1, max_tokens=2)


def test_pixels_are_sent_once_and_dropped_when_long_unused(source, monkeypatch):
    monkeypatch.setattr(pixels, "_IDLE_IMAGES", 1)
    held, sent = {}, []

    def call(method, digest, tensors=None):
        if method == "drop_image":
            del held[digest]
        else:
            held[digest] = dict(tensors.open())
            sent.append(digest)

    sender = pixels.PixelSender(source.processor, torch.float32, call)

    async def use(*images):
        async with sender.holding(images) as has_all:
            await asyncio.sleep(0.01)
            assert has_all
            for image in images:
                expected = source.processor.inputs(image)["pixel_values"]
                assert held[image.digest]["pixel_values"].equal(expected)

    async def run():
        first, second, third = IMAGES
        await asyncio.gather(use(first), use(first, second, first), use(second))
        await use(third)
        await use(third)
        await use(first)

    asyncio.run(run())
    assert sent == [IMAGES[index].digest for index in (0, 1, 2, 0)]
    assert IMAGES[1].digest not in held
    sender.close()


def test_abort_ends_the_wait_and_a_failure_is_raised(source):
    busy, go_on, sent = threading.Event(), threading.Event(), []

    def call(method, digest, *_):
        busy.set()
        go_on.wait(10)
        if method == "add_image":
            if digest == IMAGES[2].digest:
                raise OSError("lost")
            sent.append(digest)

    sender = pixels.PixelSender(source.processor, torch.float32, call)

    async def use(image):
        async with sender.holding([image]) as has_all:
            return has_all

    async def run():
        first, second = (asyncio.create_task(use(image)) for image in IMAGES[:2])
        await asyncio.to_thread(busy.wait, 10)
        sender.abort()
        assert not await second
        go_on.set()
        assert not await first
        assert sent == [IMAGES[0].digest]
        assert await use(IMAGES[1])
        with pytest.raises(OSError, match="lost"):
            await use(IMAGES[2])

    asyncio.run(run())
    sender.close()
