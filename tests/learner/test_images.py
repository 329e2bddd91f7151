"""Sampling and a step on images equal transformers, one sequence at a time."""

import asyncio
import random
from dataclasses import replace
from functools import cache

import on_ranks
import parts
import pytest
import reference
import tiny
import torch
import vision

from baton.chat import Content, Notes, Renderer
from baton.config import DataConfig, ModelConfig, TrainConfig
from baton.errors import ConfigError
from baton.images import read_image
from baton.model import ModelSource, Policy
from baton.model import image_encoder as encoding
from baton.parallel.mesh import ParallelDims, ParallelSizes
from baton.records import Prompt, Rollout, moved
from baton.sampler import NativeSampler

OTHER_FAST = ("qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma4", "smolvlm", "mistral3")
NEEDS = {"smolvlm": "num2words", "mistral3": "torchvision"}  # for their processors
BATCHED = ("llava", "llava_next", "glm4v")
A, B, TALL = vision.picture(0), vision.picture(1), vision.picture(2, (20, 44))
# The first two differ in their image alone.
CONTENTS = [[A, "How many?"], [B, "How many?"], ["No picture."], ["First\n", TALL, A, A, " Why?"]]


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def user(content, read=lambda image: image):
    def part(each):
        is_text = isinstance(each, str)
        return {"type": "text", "text": each} if is_text else {"type": "image", "image": read(each)}

    is_text = all(isinstance(each, str) for each in content)
    return [{"role": "user", "content": "".join(content) if is_text else list(map(part, content))}]


class Case:
    """A tiny model, with prompts and examples for baton, and transformers' results for them."""

    def __init__(self, folder, name):
        pytest.importorskip(NEEDS.get(name, "PIL"))
        self.path, self.name = vision.save(folder, name), name
        self.net, processor = vision.load(self.path)
        self.inputs = [vision.inputs(processor, user(content)) for content in CONTENTS]
        source = ModelSource.open(ModelConfig(path=self.path))
        renderer = Renderer(DataConfig(), source.tokenizer, Notes(), source.processor)
        chats = [user(content, lambda each: read_image(each, "")) for content in CONTENTS]
        self.prompts = renderer.encode([Content("", chat, None) for chat in chats])
        self.token, rng = source.processor.token, random.Random(0)
        self.rows = [
            (number, [7, *rng.sample(range(8, 200), rng.randrange(6))], rng.uniform(-2, 2))
            for number in (0, 0, 0, 1, 1, 2, 2, 3, 3, 3)
        ]
        self.examples = [self.example(*row) for row in self.rows]
        # The last one has its images in its response, as after a tool.
        (ids, images), (_, response, advantage) = self.prompts[3], self.rows[-1]
        mask = [0] * (len(ids) - 3) + [1] * len(response)
        late = Rollout.from_tokens(ids[:3], [*ids[3:], *response], mask)
        [self.examples[-1]] = replace(late, images=moved(images, -3)).examples(None)
        self.examples[-1] = self.examples[-1]._replace(advantage=advantage)
        self.requests = [
            replace(parts.request(ids, seed, 7 - seed, stop_ids=[self.token]), images=images)
            for ids, images in self.prompts
            for seed in range(3)
        ]

    def example(self, number, response, advantage):
        ids, images = self.prompts[number]
        rollout = Rollout.from_tokens(ids, response)
        rollout = replace(rollout, prompt=Prompt(0, "", "", ids, images=images))
        return rollout.examples(None, advantage=advantage)[0]

    def gradient(self):
        self.net.zero_grad()
        total = sum(a * vision.logprobs(self.net, self.inputs[n], r).sum() for n, r, a in self.rows)
        (-total / sum(len(response) for _, response, _ in self.rows)).backward()
        named = self.net.named_parameters()
        return {n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in named}

    def whole_names(self, tensors):
        """Qwen3.5's causal class has no `language_model` in its names."""
        known = dict(self.net.named_parameters())
        return {
            name if name in known else name.replace("model.", "model.language_model.", 1): tensor
            for name, tensor in tensors.items()
        }

    def assert_step(self, result, train_tower):
        found, expected = self.whole_names(result["gradients"][0]), self.gradient()
        language = ("model.language_model.", "model.text_model.", "lm_head.")
        text = {name for name in expected if name.startswith(language)}
        assert found.keys() == (expected.keys() if train_tower else text)
        for names in filter(None, (text, found.keys() - text)):  # each by its own scale
            reference.assert_same({n: found[n] for n in names}, {n: expected[n] for n in names})
        trained, _ = vision.load(self.path)
        trained.load_state_dict(self.whole_names(result["weights"]), strict=False)
        self.assert_sampled(result["sampled"], trained)

    @torch.no_grad()
    def assert_sampled(self, completions, net=None):
        assert len(completions) == len(self.requests)
        for place, got in enumerate(completions):
            expected = vision.logprobs(net or self.net, self.inputs[place // 3], got.token_ids)
            torch.testing.assert_close(torch.tensor(got.logprobs), expected, atol=1e-4, rtol=0)

    def train(self, call, size, shares, train_tower, **settings):
        settings |= {"optim": {"name": "sgd", "lr": 0.02}, "model": {"train_tower": train_tower}}
        return call(
            size,
            on_ranks.train,
            path=self.path,
            steps=[[shares]],
            requests=self.requests,
            **settings,
        )

    def policy(self, **settings):
        return on_ranks.open_policy(self.path, ParallelDims(), **settings)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return cache(lambda name: Case(tmp_path_factory.mktemp(name), name))


def here(size, function, **settings):
    return [function(size, **settings)]


def count_images(monkeypatch):
    """A list that gets each image that goes through a tower."""
    encoded, run = [], encoding.ImageEncoder._run
    monkeypatch.setattr(
        encoding.ImageEncoder, "_run", lambda own, image: encoded.append(image) or run(own, image)
    )
    return encoded


ON_GPU = [pytest.param(n, marks=pytest.mark.gpu, id=f"{n}-gpu") for n in ("qwen3_vl", "gemma3")]


@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize(
    "name", [*cases((*vision.FAST, *OTHER_FAST, *BATCHED), *vision.FAST, "glm4v"), *ON_GPU]
)
def test_a_step_equals_transformers(case_of, name, train_tower):
    case = case_of(name)
    for (ids, _), inputs in zip(case.prompts, case.inputs, strict=True):
        assert list(ids) == inputs["input_ids"][0].tolist()
    assert case.prompts[0].ids == case.prompts[1].ids
    first, second = (vision.logprobs(case.net, case.inputs[n], [7, 9]) for n in (0, 1))
    assert (first - second).abs().max() > 0.01  # or to merge them would do no harm
    small = {"micro_batch_tokens": 24, "recompute": True} if train_tower else {}
    [result] = case.train(here, 1, [case.examples], train_tower, **small)
    assert result["fast"] == (name not in BATCHED)
    case.assert_step(result, train_tower)


@pytest.mark.slow
@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize("name", (*vision.FAST, *OTHER_FAST, *BATCHED))
def test_the_other_size_of_micro_batch_changes_nothing(case_of, name, train_tower):
    case = case_of(name)
    small = {} if train_tower else {"micro_batch_tokens": 24, "recompute": True}
    case.assert_step(case.train(here, 1, [case.examples], train_tower, **small)[0], train_tower)


def on_two_ranks():
    for name in (*vision.FAST, "llava_next", "glm4v"):
        for axis in ("shards", "replicas", *(("tensor", "sequence") * (name in vision.FAST))):
            for train_tower in (False, True):
                is_quick = (name, axis, train_tower) in QUICK
                yield pytest.param(
                    name, axis, train_tower, marks=[] if is_quick else pytest.mark.slow
                )


QUICK = {("qwen3_vl", "shards", True), ("gemma3", "sequence", False)}


@pytest.mark.parametrize(("name", "axis", "train_tower"), list(on_two_ranks()))
def test_two_ranks_of_which_one_has_no_image(on, case_of, name, axis, train_tower):
    case, settings = case_of(name), {"micro_batch_tokens": 24}
    shares = [[e for e in case.examples if bool(e.images) == has] for has in (True, False)]
    if axis == "replicas":
        settings["shard_size"] = 1
    elif axis != "shards":
        shares, settings["parallel"] = [case.examples], ParallelSizes(**{axis: 2})
    for result in case.train(on, 2, shares, train_tower, **settings):
        case.assert_step(result, train_tower)


@pytest.mark.parametrize("name", cases((*vision.FAST, "gemma4", "glm4v"), "gemma3", "qwen3_5"))
def test_short_passes_and_a_full_cache_change_no_sample(case_of, name):
    case = case_of(name)
    policy = case.policy()
    policy.tuning = replace(policy.tuning, micro_batch_tokens=5)
    longest = max(len(request.prompt_ids) for request in case.requests)
    case.assert_sampled(parts.sample(policy, case.requests, longest + 9))


@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize("name", cases(("qwen3_vl", "idefics3", "llava"), "qwen3_vl"))
def test_an_image_is_encoded_once_for_its_group(case_of, monkeypatch, name, train_tower):
    case, encoded = case_of(name), count_images(monkeypatch)
    policy, examples = case.policy(train_tower=train_tower), case.examples[:7]
    parts.sample(policy, case.requests[:9])
    assert len(encoded) == len(set(encoded)) == 2
    learner = on_ranks.learner_of(policy, ParallelDims())
    if policy.fast:
        learner.reader._config = TrainConfig(micro_batch_tokens=8)
    learner.step(1, [examples])
    assert len(encoded) == (4 if train_tower else 2)  # a frozen tower's are the sampler's


@pytest.mark.parametrize("name", cases(BATCHED, "glm4v"))
def test_responses_go_on_from_their_prompts_cache_on_the_batched_path(case_of, name):
    case, responses = case_of(name), [[7 + n, 20, 30 + n] for n in range(8)]
    policy, examples = case.policy(), [case.example(3, each, 1.0) for each in responses]
    learner, passes = on_ranks.learner_of(policy, ParallelDims()), parts.count_tokens(policy)
    learner.reader._config = TrainConfig(micro_batch_tokens=600)
    for found, response in zip(learner.logprobs(examples), responses, strict=True):
        expected = vision.logprobs(case.net, case.inputs[3], response).detach()
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
    assert passes == [len(case.prompts[3].ids), 8 * 2]


@pytest.mark.parametrize("name", [*cases((*vision.FAST, "llava"), "qwen2_5_vl"), *ON_GPU])
def test_bfloat16_stays_close(case_of, name):
    case = case_of(name)
    [result] = case.train(here, 1, [case.examples], True, dtype=torch.bfloat16)
    found, expected = result["gradients"][0], case.gradient()
    found, expected = (torch.cat([each[n].flatten() for n in found]) for each in (found, expected))
    assert torch.cosine_similarity(found, expected, 0) > 0.97
    sampled = parts.sample(case.policy(dtype=torch.bfloat16), case.requests)
    gaps = [
        vision.logprobs(case.net, case.inputs[n // 3], got.token_ids) - torch.tensor(got.logprobs)
        for n, got in enumerate(sampled)
    ]
    assert torch.cat(gaps).abs().mean() < 0.1


def test_new_weights_of_a_tower_reach_the_next_sample(case_of):
    case = case_of("qwen2_5_vl")
    policy, (changed, _) = case.policy(train_tower=True), vision.load(case.path)

    async def run():
        sampler = NativeSampler(policy, 2**24)
        await asyncio.gather(*map(sampler.generate, case.requests))
        for net in (policy.model, changed):
            net.model.visual.patch_embed.proj.weight.data.neg_()
        await sampler.wake(1)
        return await asyncio.gather(*map(sampler.generate, case.requests))

    case.assert_sampled(asyncio.run(run()), changed)


def test_kept_features_stay_within_their_limit(case_of, monkeypatch):
    encoder = case_of("gemma3").policy().encoder
    monkeypatch.setattr(encoding, "_SAMPLER_BYTES", 3 * 4 * 128 * 4)
    for seed in range(6):
        encoder.encode(read_image(vision.picture(seed), ""), is_sampling=True)
    assert len(encoder._kept) == 3


@pytest.mark.parametrize("name", cases((*vision.FAST, *BATCHED), "qwen3_vl", "glm4v"))
@torch.no_grad()
def test_an_image_token_that_was_sampled_is_an_ordinary_token(case_of, name):
    """As in transformers' `generate`, which gives no pixels after the prompt."""
    case = case_of(name)
    response, (net, _) = [9, case.token, case.token, 11], vision.load(case.path)
    start, forced = case.inputs[0]["input_ids"].shape[1], iter(response)
    output = net.generate(
        **case.inputs[0],
        max_new_tokens=len(response),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda *_: [next(forced)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.sequences[0, start:].tolist() == response
    expected = torch.cat(output.logits).log_softmax(-1)[range(len(response)), response]
    learner = on_ranks.learner_of(case.policy(), ParallelDims())
    [found] = learner.logprobs([case.example(0, response, 1.0)])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", cases(("qwen3_vl", "idefics3", "gemma3"), "qwen3_vl", "idefics3"))
def test_sizes_that_share_an_expansion_get_the_processors_own(case_of, name):
    processor, rng = (
        ModelSource.open(ModelConfig(path=case_of(name).path)).processor,
        random.Random(0),
    )
    for size in [(rng.randrange(4, 90), rng.randrange(4, 90)) for _ in range(60)]:
        own = processor.inputs(read_image(vision.picture(0, size), ""))["input_ids"]
        assert list(processor.expansion(*size).ids) == own[0].tolist()


def test_a_typed_placeholder_is_no_image_and_any_template_shows_one(case_of):
    source = ModelSource.open(ModelConfig(path=case_of("qwen3_vl").path))
    chat = user(["<|image_pad|>", A, "?"], lambda each: read_image(each, ""))
    in_parts = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
    )
    found = []
    for template in (None, tiny.TEMPLATE, in_parts):  # the others know no image
        config = DataConfig(chat_template=template)
        renderer = Renderer(config, source.tokenizer, Notes(), source.processor)
        found += renderer.encode([Content("", chat, None)])
    assert found[0] == found[1] == found[2]
    (ids, [span]), token = found[0], source.processor.token
    assert ids[3] == token and span.runs == ((5, 11),) and ids.count(token) == 7


def test_a_misspelt_setting_of_the_processor_is_named(case_of):
    settings = ModelConfig(path=case_of("qwen3_vl").path, processor_kwargs={"max_pixel": 400})
    with pytest.raises(ConfigError, match=r"has max_pixel, .*max_pixels"):
        ModelSource.open(settings).processor.expansion(20, 20)
    size = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    with pytest.raises(ConfigError, match="max_pixels override it"):
        ModelSource.open(settings.model_copy(update={"processor_kwargs": size})).processor.inline  # noqa: B018
    settings = settings.model_copy(update={"processor_kwargs": {"max_pixels": 256}})
    assert ModelSource.open(settings).processor.expansion(400, 400).features == 4


def test_a_processor_that_does_not_fit_the_tower_is_named(case_of):
    case = case_of("gemma3")
    policy = case.policy(processor_kwargs={"image_seq_length": 5})
    with pytest.raises(ConfigError, match=r"5 tokens, but its tower gives 4.*processor_kwargs"):
        parts.sample(policy, case.requests)


@pytest.mark.slow
def test_a_model_without_its_tower_refuses_images_on_the_batched_path(case_of):
    case = case_of("qwen3_5")
    source = ModelSource.open(ModelConfig(path=case.path))
    policy = Policy(source.load(torch.float32, torch.device("cpu")), fast=False, source=source)
    with pytest.raises(ConfigError, match=r"model\.train_tower=true"):
        parts.sample(policy, case.requests)
