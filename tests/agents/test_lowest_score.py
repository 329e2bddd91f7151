"""A failure's score depends on other responses, also where those are sampled apart from it."""

import pytest
import scripted
import tiny
from scripted import Script

from baton.loops.rollouts import with_greedy
from baton.summaries import load


def signed(response, answer):
    return 1 if int(response) == int(answer) else -1


class Pair(Script):
    """Says the first text where `is_first(request)`, and else the second."""

    def __init__(self, is_first, *texts):
        self.is_first, self.scripts = is_first, [Script(text) for text in texts]

    async def generate(self, request):
        return await self.scripts[not self.is_first(request)].generate(request)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings():
    return {"reward.function": signed, "reward.max_failure_rate": 1}


def test_group_with_a_failure_is_not_trained_on_before_its_step_has_ended(model_path, settings):
    rows, early = [{"prompt": text, "answer": "7"} for text in ("Hi", "Ho")], {}
    sampler = Pair(lambda request: "Hi" in scripted.text(request.prompt_ids), "x</s>", "5</s>")

    def run(episodes, draws, step):
        return episodes.run(draws, step, early.__setitem__)

    rollouts = scripted.play(model_path, sampler, settings | {"data.train": rows}, how=run)
    assert [rollout.score.value for rollout in rollouts] == [-1, -1]
    assert (early[0], load(early[1])) == ([], rollouts[1:])


def test_failure_does_not_beat_a_wrong_greedy_response(model_path, settings):
    rows = [{"prompt": text, "answer": "7"} for text in ("Hi", "Ho")]
    sampled = Pair(lambda request: "Hi" in scripted.text(request.prompt_ids), "x</s>", "7</s>")
    sampler = Pair(lambda request: request.temperature == 0, "5</s>")
    sampler.scripts.append(sampled)
    groups = []

    async def run(*arguments):
        groups.extend(await with_greedy(*arguments))
        return groups

    scripted.play(model_path, sampler, settings | {"data.train": rows}, how=run)
    [failed], [right] = groups
    assert (failed.score.value, failed.greedy.score.value, right.score.value) == (-1, -1, 1)
