"""What reward functions get of an agent's episode."""

import asyncio

import pytest
from rewards.scoring import EPISODE, episode, group, prompt, score, scorer

from baton.errors import RewardError

CHAT = [{"role": "user", "content": "2 + 2?"}]
ONE_TURN = [{"role": "assistant", "content": "a"}]


def run(function, row):
    with scorer(function, workers=0) as running:
        running.check([row])
        scores = asyncio.run(running.score([episode(row), *group("a", row)]))
    assert [each.error for each in scores] == [None, None]


def test_response_messages_are_those_after_the_prompt_and_messages_stays_the_column():
    seen = []

    def reward(response_messages, messages):
        seen.append((response_messages, messages))
        return 1

    run(reward, prompt(content=CHAT, messages=CHAT))
    assert seen == [(list(EPISODE), CHAT), (ONE_TURN, CHAT)]
    with pytest.raises(RewardError, match="response_messages for those after it"):
        score(reward, "a", workers=0)


def test_verl_functions_get_the_turns_and_the_tools_rewards():
    seen, row = [], prompt(extra_info={"index": 3})
    run(lambda solution_str, extra_info: seen.append(extra_info) or 1, row)
    assert seen == [
        {"index": 3, "num_turns": 6, "tool_rewards": [0.5, 0.0]},
        {"index": 3, "num_turns": 2, "tool_rewards": []},
    ]
    assert row.columns == {"extra_info": {"index": 3}}


@pytest.mark.parametrize("content", [CHAT, "2 + 2?"])
def test_trl_functions_get_the_episode_where_the_prompt_is_a_conversation(content):
    seen, messages = [], [list(EPISODE), ONE_TURN]

    def reward(completions, response_messages):
        seen.extend((completions, response_messages))
        return [1, 1]

    run(reward, prompt(content=content))
    assert seen == [messages if content == CHAT else ["let me see five four", "a"], messages]


def test_a_scorer_takes_no_rollouts_and_no_parts():
    with scorer(None) as running:
        assert running.weights == {}
        assert asyncio.run(running.begin([])) == asyncio.run(running.finish([])) == []
