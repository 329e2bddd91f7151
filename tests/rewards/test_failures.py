"""Breaking a reward never pays, and no response gets another's score."""

import os
import sys
from dataclasses import replace

import pytest
from methods import summary
from rewards.scoring import FAILED, group, prompt, run, score, scorer, values

from baton.loops.evaluation import EvalResults, PassRule
from baton.records import Score
from baton.rewards.scorer import score_metrics


def signed(response):
    if response == "down":
        raise ConnectionError("The grader is down.")
    if response == "pipe":
        raise BrokenPipeError
    is_right = int(response) == 4
    return {"score": 1 if is_right else -1, "acc": is_right, "pred": response}


@pytest.mark.parametrize("workers", [0, 1])
def test_failure_is_no_better_than_a_wrong_answer_and_an_outage_is_left_out(workers):
    scores = score(signed, ["4", "5", "four", "pipe", "down"], workers=workers)
    assert [each.value for each in scores] == [1, -1, -1, -1, None]
    metrics = score_metrics(scores)
    assert (metrics["reward/mean"], metrics["reward/acc/mean"]) == (-0.5, 0.25)
    assert (metrics["reward/failed"], metrics["reward/left_out"]) == (3, 1)


def test_failure_among_right_answers_is_not_right():
    assert [each.value for each in score(signed, ["4", "four"])] == [1, 0]


def test_failure_keeps_its_own_penalties_and_gets_the_worst_of_the_part_that_failed():
    functions = [signed, lambda response: len(response)]
    scores = score(functions, ["4", "5", "four"], weights=[1, -1], workers=0)
    assert [each.value for each in scores] == [0, -2, -5]
    penalties = score([lambda response: 3, signed], ["4", "5", "x"], weights=[1, -1], workers=0)
    assert [each.value for each in penalties] == [2, 4, 0]


@pytest.mark.parametrize("least", [None, -1])
def test_failure_never_passes_an_evaluation(least):
    rollouts = group(["4", "four", "down", "4"])
    with scorer(signed, workers=0) as running:
        scores = run(running, rollouts)
    scored = [summary(replace(r, score=s)) for r, s in zip(rollouts, scores, strict=True)]
    results = EvalResults(4, PassRule({"signed": 1}, least))
    results.add([scored])
    metrics = results.metrics()
    assert [metrics["val/pass@1"], metrics["val/reward/mean"]] == pytest.approx([2 / 3] * 2)
    assert (metrics["val/reward/failed"], metrics["val/reward/left_out"]) == (2, 1)


def test_one_response_does_not_fail_the_group_of_a_batch_function():
    def ranks(completions):
        numbers = [int(text) for text in completions]
        return [sorted(numbers).index(number) + 1 for number in numbers]

    assert values(score(ranks, ["7", "x", "3", "5"])) == [3, FAILED, 1, 2]


def test_none_for_a_whole_group_is_not_the_responses_doing():
    assert values(score(lambda completions: [None, None], "ab", workers=0)) == [None, None]


def forks(response):
    """Its child returns, raises or exits, as a response's program may, and is never ended."""
    if (child := os.fork()) == 0:
        if int(response) % 3 == 1:
            raise ValueError
        return sys.exit(7) if int(response) % 3 else -1
    return int(response) * 10 + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


async def forks_async(response):
    return forks(response)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("function", "workers"), [(forks, 2), (forks_async, 2), (forks, 0)])
def test_reward_that_forks_gives_each_response_its_own_score(function, workers):
    scores = score(function, map(str, range(24)), workers=workers)
    assert values(scores) == [n * 10 + (0, 1, 7)[n % 3] for n in range(24)]


def test_reward_file_that_forks_as_it_loads_leaves_one_worker(tmp_path):
    source = "import os\nis_parent = bool(os.fork())\ndef compute_score(response): return is_parent"
    (tmp_path / "mine.py").write_text(source)
    assert values(score(str(tmp_path / "mine.py"), "abcdefgh")) == [1] * 8


@pytest.mark.parametrize("workers", [0, 1])
def test_reward_can_name_the_reply(workers):
    text = "<think>a</think> b"
    functions = [
        lambda response, reply: (response, reply) == (text, "b"),
        lambda completions, reply: [(completions, reply) == ([text], ["b"])],
        lambda response, **rest: "reply" not in rest,
    ]
    assert values(score(functions, [text], workers=workers)) == [3]


def test_column_called_reply_goes_to_a_function_that_has_the_response_too(caplog):
    functions = [lambda response, reply: reply == "gold", lambda reply: reply == "b"]
    assert score(functions, ["b"], prompt(reply="gold"), workers=0)[0] == Score(
        2, {"lambda_1": 1, "lambda_2": 1}
    )
    assert "lambda_1 gets the column or setting called reply" in caplog.text
