"""However an episode ends, its tools are released and it asks the model nothing more."""

import asyncio
import contextlib

import pytest
from scripted import Script, text

from baton.errors import RewardError, TrainingError

ROWS = [{"prompt": "Hi", "answer": "7", "level": n} for n in range(4)]


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call></s>'


@pytest.fixture
def counter():
    class Counter:
        made, closed = [], []

        def __init__(self):
            self.made.append(self)
            self._count = 0

        def count(self) -> int:
            self._count += 1
            return self._count

        def flood(self) -> str:
            return "x" * 2**20

        def fail(self) -> str:
            raise ValueError("no")

        async def hang(self) -> str:
            await asyncio.Future()

        async def close(self):
            await asyncio.sleep(0.05)
            self.closed.append(self)

    return Counter


def results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


def test_endless_calls_keep_a_state_for_each_episode_and_end_with_the_turns(play, counter):
    settings = {"tools.use": counter, "rollout.max_turns": 3}
    for rollout in play(Script(call("count")), settings, group_size=3):
        assert (results(rollout), rollout.stop_reason) == (["1", "2", "3"], "turns")
    assert len(counter.made) == len(counter.closed) == 3


@pytest.mark.parametrize(
    ("turn", "count"),
    [
        (call("count", "{,"), "malformed"),
        (call("other"), "unknown"),
        (call("count", '{"by": 2}'), "bad_arguments"),
        (call("fail"), "errors"),
        (call("hang"), "timeouts"),
        (call("flood"), "truncated"),
    ],
)
def test_fault_of_a_call_is_shown_to_the_model_and_not_trained_on(play, counter, turn, count):
    settings = {"tools.use": counter, "tools.max_result_chars": 150}
    settings |= {"tools.timeout_s": 0.5} if count == "timeouts" else {}
    (rollout,) = play(Script(turn, "7</s>"), settings)
    (result,) = results(rollout)
    glue = f"\n<s>tool\n{result}</s>\n<s>assistant\n"
    assert text(rollout.response_ids) == f"{turn}{glue}7</s>"
    assert (
        text(i for i, m in zip(rollout.response_ids, rollout.response_mask, strict=True) if not m)
        == glue
    )
    assert (rollout.counts[count], rollout.score.value, len(counter.closed)) == (1, 1, 1)


def test_tools_are_released_after_an_error_a_time_out_and_a_refusal(play, counter):
    async def agent(chat, level):
        await chat.generate()
        if level == 1:
            raise ValueError
        if level == 2:
            await asyncio.Future()
        while level == 3:
            await chat.generate()

    settings = {"rollout.agent": agent, "rollout.agent_timeout_s": 0.5, "rollout.max_turns": 2}
    settings |= {"tools.use": counter, "data.train": ROWS, "reward.max_failure_rate": 0.6}
    assert [r.score.value for r in play(Script("7</s>"), settings)] == [1, 0, 0, 1]
    assert len(counter.made) == len(counter.closed) == 4


def test_agents_and_tools_clean_up_when_another_episode_ends_the_run(play, counter):
    waiting, cleaned = [], []

    class Broken(Script):
        async def generate(self, request):
            if len(waiting) == 7:
                raise TrainingError("The engine is lost.")
            return await super().generate(request)

    async def agent(chat):
        await chat.generate()
        if len(waiting) == 7:
            await chat.generate()
        try:
            waiting.append(chat)
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(chat)

    settings = {"rollout.agent": agent, "tools.use": counter, "data.train": ROWS}
    with pytest.raises(TrainingError, match="The engine is lost"):
        play(Broken("7</s>"), settings, group_size=2)
    assert (len(cleaned), len(counter.made), len(counter.closed)) == (7, 8, 8)


def test_turn_that_an_agent_leaves_behind_never_outlasts_its_episode(play):
    tasks, events = [], []

    class Endless(Script):
        async def generate(self, request):
            if self.requests:
                events.append("asked")
                try:
                    await asyncio.Future()
                finally:
                    events.append("dropped")
            return await super().generate(request)

    async def stubborn(chat):
        for _ in range(2):
            with contextlib.suppress(asyncio.CancelledError):
                await chat.generate()

    async def agent(chat):
        await chat.generate()
        tasks.extend(asyncio.create_task(stubborn(chat)) for _ in range(2))
        while not events:
            await asyncio.sleep(0)

    def reward(response):
        return events == ["asked", "dropped"]

    (rollout,) = play(Endless("7</s>"), {"rollout.agent": agent, "reward.function": reward})
    assert (rollout.turns, rollout.score.value, events) == (1, 1, ["asked", "dropped"])


@pytest.mark.parametrize("messages", [None, ["Hi", "7"], [{"role": "user"}] * 2])
def test_list_of_messages_that_an_agent_has_spoilt_fails_its_episode_alone(play, messages):
    async def agent(chat):
        await chat.generate()
        chat.messages = messages
        await chat.generate()

    with pytest.raises(RewardError, match=r"is not a message|chat.messages is empty"):
        play(Script("7</s>"), {"rollout.agent": agent})


def test_reward_function_sees_only_messages(play):
    async def agent(chat):
        chat.messages.append(await chat.generate())

    (rollout,) = play(Script("7</s>"), {"rollout.agent": agent})
    assert rollout.messages == ({"role": "assistant", "content": "7"},)
