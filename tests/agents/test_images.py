"""Images in the middle of an episode: its tokens are the processor's for the whole conversation."""

import base64
import io
import pickle

import openai
import pytest
import scripted
import vision
from chat_models import from_trl
from docs.pages import examples
from PIL import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from baton.errors import RewardError
from baton.images import ImageRef, decoding
from baton.records import StopReason

A, B, TALL = vision.picture(0), vision.picture(1), vision.picture(2, (20, 44))
ROW = {"prompt": "Look.", "image": A, "answer": "7"}
CALL = '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=zoom>\n</function>\n</tool_call>"


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def said(role, *items):
    if all(isinstance(item, str) for item in items):
        return {"role": role, "content": "".join(items)}
    kinds = ["text" if isinstance(item, str) else "image" for item in items]
    return {"role": role, "content": [{"type": k, k: i} for k, i in zip(kinds, items, strict=True)]}


def pixels(spans):
    return [span.image.open().tobytes() for span in spans]


def of(*images):
    return [image.tobytes() for image in images]


class Model:
    """It says given turns, and keeps the requests."""

    def __init__(self, path, processor):
        self.path, self.processor, self.tokenizer = path, processor, processor.tokenizer
        self.token = AutoConfig.from_pretrained(path).image_token_id

    @classmethod
    def tiny(cls, folder, name, template=None, end=None):
        path = vision.save(folder, name)
        if template:
            tokenizer = AutoTokenizer.from_pretrained(path)
            tokenizer.chat_template = from_trl(template).replace(end, tokenizer.eos_token)
            tokenizer.save_pretrained(path)
        return cls(path, vision.load(path)[1])

    def play(self, agent, turns=("ok",), settings=None, group_size=1):
        ids = [self.tokenizer.encode(turn, add_special_tokens=False) for turn in turns]
        self.script = scripted.Script(*([*each, self.tokenizer.eos_token_id] for each in ids))
        base = {"data.chat_template": None, "data.train": [ROW], "rollout.agent": agent}
        base |= {"rollout.max_response_tokens": 300}
        found = scripted.play(self.path, self.script, base | (settings or {}), group_size)
        self.requests = self.script.requests
        return found if group_size > 1 else found[0]

    def ids(self, messages, **variables):
        lists = [m["content"] for m in messages if isinstance(m["content"], list)]
        images = [part["image"] for parts in lists for part in parts if "image" in part]
        if "content'][0]['type']" in self.tokenizer.chat_template:  # it takes only parts
            texts = ([{"type": "text", "text": m["content"]}] for m in messages)
            pairs = zip(messages, texts, strict=True)
            messages = [
                m | {"content": t} if isinstance(m["content"], str) else m for m, t in pairs
            ]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **variables
        )
        inputs = self.processor(text=[text], images=[images], add_special_tokens=False)
        return tuple(inputs["input_ids"][0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model.tiny(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def assert_placed(ids, spans, token):
    inside = [place for span in spans for run in span.runs for place in range(*run)]
    assert inside == [place for place, each in enumerate(ids) if each == token]


def assert_whole(model, later, turn="ok", settings=None, **variables):
    async def agent(chat):
        for message in later:
            await chat.generate()
            chat.add(message)
        await chat.generate()

    rollout = model.play(agent, [turn], {"data.template_kwargs": variables} | (settings or {}))
    messages = [said("user", A, "Look.")]
    for request, message in zip(model.requests, [*later, None], strict=True):
        assert request.prompt_ids == model.ids(messages, **variables)
        assert_placed(request.prompt_ids, request.images, model.token)
        messages += [said("assistant", turn.strip()), message]
    assert pixels(model.requests[-1].images) == of(A, B, TALL, B, B)
    assert (pixels(rollout.prompt.images), pixels(rollout.images)) == (of(A), of(B, TALL, B, B))
    assert_placed(rollout.response_ids, rollout.images, model.token)
    assert model.token not in scripted.sampled(rollout) and not rollout.restarts


def later(role):
    return [said(role, B, "Closer."), said("user", "No."), said(role, "And\n", TALL, B, B)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "template", "end", "role", "variables"),
    [
        ("qwen2_5_vl", "qwen2_5_vl", "<|im_end|>", "tool", {"add_vision_id": True}),
        slow("qwen2_5_vl", "qwen2_5_vl", "<|im_end|>", "user", {}),
        slow("qwen3_vl", "qwen3_vl", "<|im_end|>", "user", {"add_vision_id": True}),
        slow("qwen3_vl", "qwen3_vl", "<|im_end|>", "tool", {}),
        ("gemma3", "gemma3", "<end_of_turn>", "user", {}),
        slow("idefics3", "smolvlm", "<end_of_utterance>", "tool", {}),
        slow("gemma4", "gemma4", "<turn|>", "user", {}),
        slow("llava", None, None, "tool", {}),
        slow("glm4v", None, None, "tool", {}),
    ],
)
def test_ids_are_the_processors_for_the_whole_conversation(
    tmp_path, name, template, end, role, variables
):
    model = Model.tiny(tmp_path, name, template, end)
    room = {"rollout.max_response_tokens": 800}
    assert_whole(model, later(role), " ok" if name == "idefics3" else "ok", room, **variables)


@pytest.mark.slow
def test_ids_are_those_of_the_published_smolvlm():
    path = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = Model(path, processor := AutoProcessor.from_pretrained(path))
    model.tokenizer.chat_template = processor.chat_template
    assert_whole(model, later("user"), " ok", {"rollout.max_response_tokens": 6000})


@pytest.mark.parametrize(
    ("name", "template", "turn"),
    [slow("qwen3_vl", "qwen3_vl", CALL), slow("qwen3_5", "qwen3_5_nothink", XML_CALL)],
)
def test_tools_image_stands_where_the_template_puts_it(tmp_path, name, template, turn):
    def zoom():
        return [B, "Closer."]

    model = Model.tiny(tmp_path, name, template, "<|im_end|>")
    settings = {"tools.use": zoom, "rollout.max_response_tokens": 300}
    rollout = model.play(None, [turn, "7"], settings)
    messages = [said("user", A, "Look."), rollout.messages[0], said("tool", B, "Closer.")]
    assert model.requests[1].prompt_ids == model.ids(messages, tools=rollout.prompt.tools)
    assert pixels(model.requests[1].images) == of(A, B)


def test_every_form_gives_the_image_as_it_was_when_added(model, tmp_path, monkeypatch):
    encoded, encode, path = [], decoding.encode, tmp_path / "screen.png"
    monkeypatch.setattr(decoding, "encode", lambda image: encoded.append(1) or encode(image))

    async def agent(chat):
        canvas = B.copy()
        B.save(path)
        encoded.clear()
        await chat.generate()
        parts = [
            {"type": "image", "image": canvas},
            {"type": "image", "path": str(path)},
            {"type": "image", "url": url(png(B))},
            {"type": "image_url", "image_url": {"url": url(png(B)), "detail": "low"}},
        ]
        chat.add({"role": "user", "content": [*parts, png(B), path, "Text."]})
        canvas.paste(A)
        path.unlink()
        await chat.generate()
        chat.messages.append({"role": "user", "content": canvas})
        await chat.generate()
        canvas.paste(B)
        await chat.generate()

    rollout = model.play(agent)
    assert (pixels(rollout.images), rollout.restarts) == (of(*[B] * 6, A), ())
    assert (len(encoded), rollout.score.error) == (2, None)


def test_another_image_in_an_earlier_message_starts_a_sequence(model):
    async def agent(chat):
        await chat.generate()
        chat.add(said("user", B, "And?"))
        await chat.generate()
        chat.messages[2] = said("user", B.copy(), "And? ")  # the same
        chat.add(said("user", "On."))
        await chat.generate()
        chat.messages[2] = said("user", vision.picture(3), "And?")
        await chat.generate(stop="k")

    rollout = model.play(agent)
    assert pixels(rollout.images) == of(B, A, vision.picture(3))
    assert_placed(rollout.response_ids, rollout.images, model.token)
    sequences = rollout.examples(0)
    assert [each.images for each in sequences] == [each.images for each in model.requests[2:]]


def test_agents_own_first_request_has_its_own_images(model):
    async def agent(chat, images, image, prompt):
        assert of(*images, image, prompt[0]["content"][0]["image"].open()) == of(A, A, A)
        chat.messages = [said("user", "Mine: ", TALL, images[0].rotate(180))]
        await chat.generate()

    rollout = model.play(agent)
    assert (pixels(rollout.prompt.images), rollout.images) == (of(TALL, A.rotate(180)), ())
    assert rollout.prompt_ids == model.ids([said("user", "Mine: ", TALL, A)])


def test_example_of_the_docs(model, tmp_path):
    [code] = [each.text for each in examples("docs/agents.md") if "def closer" in each.text]
    (tmp_path / "page.py").write_text(code)
    assert pixels(model.play(f"{tmp_path}/page.py:closer").images) == of(A.crop((0, 0, 12, 16)))


def test_image_that_does_not_fit_is_left_out_whole(model):
    async def agent(chat):
        await chat.generate()
        chat.add(said("user", TALL))
        await chat.generate()

    needed = len(model.play(agent).response_ids) - 2  # up to the second turn's first token
    assert pixels(model.play(agent, settings={"rollout.max_response_tokens": needed}).images)
    cut = model.play(agent, settings={"rollout.max_response_tokens": needed - 1})
    assert (len(cut.response_ids), cut.images, cut.message_spans[-1]) == (3, (), None)
    assert cut.stop_reason is StopReason.LENGTH


def test_group_holds_equal_images_once(model):
    async def agent(chat):
        await chat.generate()
        chat.add(said("user", A, B))
        await chat.generate()

    group = model.play(agent, group_size=3)
    sent = pickle.dumps([rollout.examples(0) for rollout in group])
    assert [sent.count(span.image.read()) for span in group[0].images] == [1, 1]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("user", png(A)[:200]), "cannot be decoded"),
        (said("user", Image.new("RGB", (900, 2))), "refuses an image of 900 x 2"),
        (said("assistant", A), "assistant's message has an image"),
        ({"role": "user", "content": [{"type": "image"}]}, "is missing"),
        ({"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}, "holds video"),
    ],
)
def test_bad_image_fails_the_episode(model, message, words):
    async def agent(chat):
        await chat.generate()
        chat.add(message)
        await chat.generate()

    with pytest.raises(RewardError, match=f"(?s)The agent agent failed.*{words}"):
        model.play(agent)


def test_template_that_moves_an_image_to_the_start_is_refused(model):
    async def agent(chat):
        await chat.generate()
        chat.add(said("user", B, "And?"))
        await chat.generate()

    first = "{% for m in messages if m.content is not string %}<|image_pad|>{% endfor %}"
    with pytest.raises(RewardError, match="moves an image from its message"):
        model.play(agent, settings={"data.chat_template": first + vision.template("")})


@pytest.mark.parametrize("is_raw", [False, True])
def test_model_of_text_refuses_an_agents_image(play, is_raw):
    async def agent(chat):
        await chat.generate()
        chat.add(said("user", A, "Look."))
        await chat.generate()

    settings = {"rollout.agent": agent, "data.raw_text": is_raw}
    with pytest.raises(RewardError, match=r"(?s)The agent agent failed.*takes text only"):
        play(scripted.Script("ok</s>"), settings)


def test_client_sends_the_rows_prompt_as_it_is(model, monkeypatch):
    measured, measure = [], decoding.measure
    monkeypatch.setattr(decoding, "measure", lambda data: measured.append(1) or measure(data))
    refusals = []

    def agent(endpoint, prompt):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)

        def ask(*images, role="user"):
            parts = [{"type": "image_url", "image_url": {"url": each}} for each in images]
            messages = [*prompt, *[{"role": role, "content": parts}] * bool(parts)]
            reply = client.chat.completions.create(model=endpoint.model, messages=messages)
            prompt[:] = [*messages, reply.choices[0].message.model_dump()]

        measured.clear()
        for images in ((), [url(png(B))], [url(png(B)), url(png(TALL))]):
            ask(*images)
        assert len(measured) == 3
        wide = url(png(Image.new("RGB", (900, 2))))
        for bad in ("a.png", "file:///a.png", f"{endpoint.base_url}/a.png", url(b"no"), wide):
            with pytest.raises(openai.BadRequestError) as refused:
                ask(bad)
            refusals.append(refused.value.message)
        with pytest.raises(openai.BadRequestError, match="is the assistant's, but has an image"):
            ask(url(png(B)), role="assistant")

    rollout = model.play(agent)
    assert (rollout.score.error, rollout.restarts, rollout.turns) == (None, (), 3)
    assert rollout.prompt.images[0].image is rollout.prompt.content[0]["content"][0]["image"]
    assert pixels(model.requests[-1].images) == of(A, B, B, TALL)
    causes = ["opens no path or address"] * 3 + ["is not a JPEG", "refuses an image of 900 x 2"]
    for cause, refusal in zip(causes, refusals, strict=True):
        assert cause in refusal and "messages[6].content[0]" in refusal
    assert isinstance(rollout.messages[1]["content"][0]["image"], ImageRef)
