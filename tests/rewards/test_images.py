"""What each kind of reward gets of a rollout's images."""

import asyncio
import pickle

import pytest
import tiny
from rewards import classifiers, scoring
from vision import picture

from baton.config.sections.rewards import RewardModelConfig
from baton.images import ImageRef, read_image
from baton.rewards import inputs, pool
from baton.rewards.judge import Rubric
from baton.rewards.model import RewardModel

A, B = picture(0), picture(1)
REF, LATER = read_image(A, ""), read_image(B, "")
CONTENT = [{"type": "image", "image": REF}, {"type": "text", "text": "Which?\nA. cat\nB. dog"}]
ROW = scoring.prompt("B", [{"role": "user", "content": CONTENT}], image=REF)
EPISODE = scoring.episode(
    ROW,
    (
        {"role": "assistant", "content": "Zoom."},
        {"role": "tool", "content": [{"type": "image", "image": LATER}]},
        {"role": "assistant", "content": "B"},
    ),
)


def red(image):
    return image.getpixel((0, 0))[0]


def test_only_a_function_that_asks_is_sent_pixels(monkeypatch):
    def own(images, response_images, prompt, response_messages):
        assert prompt[0]["content"][0]["image"] is images[0]
        assert response_messages[1]["content"][0]["image"] is response_images[0]
        return images[0].getpixel((0, 0))[0] + 1000 * response_images[0].getpixel((0, 0))[0]

    def column(image, prompt):
        return image.getpixel((0, 0))[0] + 0 * prompt[0]["content"][0]["image"].width

    def trl(completions, images, **kwargs):
        return [each[0].getpixel((0, 0))[0] for each in images]

    def blind(prompts, completions, **kwargs):
        return [image.size[0] for image in kwargs["image"]]

    def blind_verl(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        return 5

    def blind_own(prompt, response_messages, **kwargs):
        return response_messages[1]["content"][0]["image"].height

    sent, dumps = [], pool.dumps
    functions = [own, column, trl, blind, blind_verl, blind_own]
    expected = [red(A) + 1000 * red(B), red(A), red(A), 24, 5, 16]
    for workers in (0, 1):
        with scoring.scorer(functions, workers) as scorer:
            scorer.check([ROW])
            monkeypatch.setattr(pool, "dumps", lambda task: sent.append(dumps(task)) or sent[-1])
            [score] = scoring.run(scorer, [EPISODE])
            monkeypatch.undo()
        assert (list(score.extras.values()), score.error) == (expected, None)
    assert [(each.count(REF.data), each.count(LATER.data)) for each in sent] == [
        *[(1, 1), (1, 0), (1, 1)],
        *[(0, 0)] * 3,
    ]
    assert not isinstance(pickle.loads(sent[0])[1]["images"][0], ImageRef)


def test_function_that_has_not_asked_is_told_how_to():
    def reward(response, **kwargs):
        return kwargs["image"].convert("L").width

    [score] = scoring.score(reward, ["a"], ROW, workers=0)
    assert "name images among the reward function's arguments" in score.error


@pytest.mark.parametrize(
    ("columns", "count"), [({}, 0), ({"images": None}, 0), ({"Images": "ubuntu"}, 6)]
)
def test_row_without_images_has_none_or_keeps_its_column(columns, count):
    row = scoring.prompt(**columns)
    assert scoring.score(lambda images: len(images), ["a"], row, workers=0)[0].value == count


def test_choice_reads_the_options_beside_an_image():
    assert scoring.values(scoring.score("choice", ["dog", "cat"], ROW, workers=0)) == [1, 0]


def test_judge_sees_a_mark():
    question = Rubric("{{ image }} {{ prompt }} {{ response }}").question(ROW, EPISODE.messages)
    assert question.text.startswith("[image] [image]Which?\n")
    assert f"tool-{question.tag}: [image]\n" in question.text


@pytest.mark.parametrize(("form", "marks"), [("chat", 2), ("joined", 1), ("pair", 1)])
def test_reward_model_sees_a_mark_and_says_so(tmp_path, caplog, form, marks):
    async def classify(rows):
        return [[float(tiny.tokenizer().decode(row.ids).count("[image]"))] for row in rows]

    path = classifiers.save(tmp_path, template=tiny.TEMPLATE)
    model = RewardModel(RewardModelConfig(path=path, text=form), False)
    model.connect(classify, is_raw=False)
    model.check([ROW])
    inputs._warn_of_images.cache_clear()
    assert scoring.values(asyncio.run(model.score(model.encode([EPISODE])))) == [marks]
    assert "The reward model reads only text" in caplog.text
