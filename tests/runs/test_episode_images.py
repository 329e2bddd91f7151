"""Whole runs whose episodes get images, and what their folders keep of them."""

import json
import shutil
import zlib
from dataclasses import replace
from itertools import pairwise

import pytest
import reference
import torch
import vision
from PIL import Image, ImageChops
from plain_update import SGD
from safetensors.torch import load_file

from baton.images import ImageRef, read_image
from baton.records import ImageSpan
from baton.tracking import thumbnails
from baton.workers.sampler import Replica

PICTURES = [vision.picture(seed) for seed in range(6)]
BY_DIGEST = {read_image(each, "").digest: each for each in PICTURES}
ROWS = [{"prompt": "Look.", "image": PICTURES[0]}, {"prompt": "No picture."}]
TYPES = ("token_type_ids", "mm_token_type_ids")
APART = {"cluster": {"runtime": "ray", "trainers": 1, "samplers": 1, "colocate": False}}


def by_pixels(response, response_images):
    return zlib.crc32(response.encode() + response_images[0].tobytes()) / 2**32


def zooming():
    """A group has two first turns at most, so some episodes differ in a tool's image alone."""
    episodes = iter(range(999))

    async def agent(chat):
        number = next(episodes)
        await chat.generate(max_tokens=1)
        chat.add({"role": "tool", "content": [PICTURES[1 + number % 3], "Closer."]})
        await chat.generate(max_tokens=3, stop="never")
        if number % 4 == 3:
            del chat.messages[1]
        chat.add({"role": "user", "content": ["And", PICTURES[4]]})
        await chat.generate(max_tokens=3)

    return agent


def settings_for(path):
    own = {"model.path": path, "data.train": ROWS, "reward.function": by_pixels}
    return own | {"rollout.agent": zooming(), "rollout.max_response_tokens": 600}


def sampled_logprobs(net, processor, line):
    """By transformers, from the line's ids and the pictures that its digests name."""
    ids, mask = line["response_ids"], line["response_mask"]
    # An image token that was sampled is an ordinary one, so the real ones get an unused id.
    token = min({*range(200, 264)} - {*ids, *line["prompt_ids"]})
    net.config.image_token_id = net.model.image_token_id = token
    for start, end in pairwise([0, *line["restarts"], len(ids)]):
        lead = [] if start else line["prompt_ids"]
        images = [each for each in line["response_images"] if start <= each["runs"][0][0] < end]
        whole = torch.tensor([lead + ids[start:end]])
        for first, last in (run for each in images for run in each["runs"]):
            whole[0, first + len(lead) - start : last + len(lead) - start] = token
        images = (leading := [] if start else line.get("prompt_images", [])) + images
        for first, last in (run for each in leading for run in each["runs"]):
            whole[0, first:last] = token
        pictures = [BY_DIGEST[each["digest"]] for each in images]
        text = processor.image_token * len(pictures)
        inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
        inputs |= {"input_ids": whole, "attention_mask": torch.ones_like(whole)}
        inputs |= dict.fromkeys(inputs.keys() & set(TYPES), (whole == token).long())
        logprobs = net(**inputs).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0]
        yield logprobs[torch.tensor([0] * len(lead) + mask[start:end])[1:].bool()]


def assert_step_is_plain(result, path):
    (net, processor), lines = vision.load(path), result.rollouts()
    assert {(line["turns"], len(line["restarts"])) for line in lines} == {(3, 0), (3, 1)}
    loss = 0
    for line in lines:
        rewards = torch.tensor([each["reward"] for each in lines if each["group"] == line["group"]])
        own = torch.cat(list(sampled_logprobs(net, processor, line)))
        sampled = torch.tensor(line["logprobs"])[torch.tensor(line["response_mask"]).bool()]
        torch.testing.assert_close(own, sampled, atol=1e-4, rtol=0)
        loss = loss - own.sum() * (line["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
    (loss / sum(sum(line["response_mask"]) for line in lines)).backward()
    trained = dict(vision.load(result.path / "model")[0].named_parameters())
    language = ("model.language_model.", "model.text_model.", "lm_head.")
    start = {name: w for name, w in net.named_parameters() if name.startswith(language)}
    found = {name: (weight - trained[name]).detach() for name, weight in start.items()}
    reference.assert_same(found, {name: weight.grad for name, weight in start.items()})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.mark.parametrize(
    "name",
    [
        n if n == "qwen2_5_vl" else pytest.param(n, marks=pytest.mark.slow)
        for n in (*vision.FAST, "llava")
    ],
)
def test_step_with_tools_images_equals_transformers(run, tmp_path, name):
    path = vision.save(tmp_path, name)
    result = run(SGD | settings_for(path) | {"rollout.top_k": 2})
    firsts = [(line, line["response_images"][0]) for line in result.rollouts()[:3]]
    starts = {tuple(line["response_ids"][: image["runs"][-1][1]]) for line, image in firsts}
    assert len(starts) < len({image["digest"] for _, image in firsts})
    assert_step_is_plain(result, path)


@pytest.mark.cluster
def test_each_image_is_sent_to_a_sampler_on_ray_once(run, path, monkeypatch):
    sent, generate, reduce = [], Replica.generate, ImageRef.__reduce__

    class Counted(ImageRef):
        def __reduce__(self):
            sent.append(self.digest)
            return reduce(self)

    async def counting(self, batch, requests, router):
        own = {}
        for ticket, request in requests.items():
            spans = []
            for image, runs in request.images:
                if isinstance(image, ImageRef):
                    fields = image.digest, image.width, image.height, "", image.read()
                    image = own.setdefault(id(image), Counted(*fields))
                spans.append(ImageSpan(image, runs))
            requests = requests | {ticket: replace(request, images=tuple(spans))}
        uses.extend(span.image.digest for each in requests.values() for span in each.images)
        return await generate(self, batch, requests, router)

    uses = []
    monkeypatch.setattr(Replica, "generate", counting)
    result = run(SGD | settings_for(path) | APART | {"rollout.top_k": 2})
    assert sorted(sent) == sorted(list(BY_DIGEST)[:5]) and len(uses) > 30
    assert_step_is_plain(result, path)


@pytest.mark.cluster
def test_images_go_from_rollout_workers_to_samplers_and_trainers(run, path):
    workers = {"cluster.rollout_workers": 2, "rollout.top_k": 2}
    assert_step_is_plain(run(SGD | settings_for(path) | APART | workers), path)


@pytest.mark.cluster
def test_episodes_go_on_over_hand_overs(run, path):
    async def agent(chat):
        for picture in PICTURES[1:]:
            await chat.generate(max_tokens=30)
            chat.add({"role": "tool", "content": picture})

    # The weights hardly move, so the first ones can check every token.
    settings = {"rollout.agent": agent, "rollout.max_lag": 2, "train.steps": 6, "optim.lr": 1e-9}
    result = run(settings_for(path) | APART | settings)
    lines = [line for step in range(1, 7) for line in result.rollouts(step)]
    crossing = [line for line in lines if len(set(line["policy_versions"])) > 1]
    assert crossing
    net, processor = vision.load(path)
    for line in crossing:
        sampled = torch.tensor(line["logprobs"])[torch.tensor(line["response_mask"]).bool()]
        [own] = sampled_logprobs(net, processor, line)
        torch.testing.assert_close(own, sampled, atol=1e-4, rtol=0)


def kept(folder):
    return {digest: file.parent.name for digest, file in thumbnails.thumbnail_files(folder).items()}


def test_folder_refers_to_images_and_takes_their_thumbnails_back(run, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    large = Image.linear_gradient("L").resize((900, 600)).convert("RGB")
    large.save("large.png")
    rows = [{"prompt": "Look.", "image": each} for each in ("large.png", *PICTURES[:2])]
    tables = []
    settings = {"model.path": path, "data.train": rows, "data.shuffle": False, "train.steps": 3}
    settings |= {"train.prompts_per_step": 1, "checkpoint.every": 1, "checkpoint.keep": 3}
    result = run(settings | {"tracking.backends": [lambda samples: tables.extend(samples)]})
    digests = [read_image(row["image"], "").digest for row in rows]
    assert kept(result.path) == {d: f"step_{n}" for n, d in enumerate(digests, 1)}
    assert {row["prompt"] for row in tables} == {"user: [image]Look."}
    line = result.rollouts()[0]
    image = {"digest": digests[0], "width": 900, "height": 600, "path": str(tmp_path / "large.png")}
    assert line["prompt"][0]["content"][0] == {"type": "image", "image": image}
    [[start, end]] = line["prompt_images"][0].pop("runs")
    assert line["prompt_images"] == [image] and set(line["prompt_ids"][start:end]) == {264}
    small = Image.open(result.path / f"thumbnails/step_1/{digests[0]}.jpg")
    assert small.size == (256, 171)
    assert ImageChops.difference(small, large.resize(small.size)).getextrema()[0][1] < 8

    # Its config.yaml gives the same rows, from another working folder too.
    monkeypatch.chdir(result.path)
    stored = [json.loads(text)["image"] for text in (result.path / "rows/train.jsonl").open()]
    assert [read_image(each, "").digest for each in stored] == digests
    before = load_file(result.path / "model/model.safetensors")
    for name in ("model", "checkpoints/global_step_2", "checkpoints/global_step_3"):
        shutil.rmtree(result.path / name)
    seen, add = [], thumbnails.Thumbnails.add
    monkeypatch.setattr(
        thumbnails.Thumbnails, "add", lambda *a: seen.append(kept(result.path)) or add(*a)
    )
    again = run(
        settings | {"output_dir": result.path, "data.train": str(result.path / "rows/train.jsonl")}
    )
    assert seen[0] == {digests[0]: "step_1"} and len(kept(result.path)) == 3
    torch.testing.assert_close(again.weights, before)
