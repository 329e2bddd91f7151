"""An agent's arguments, rewards and failures."""

import asyncio
import contextlib
import sys
import threading

import openai
import pytest
from scripted import Script, sampled, text

from baton.errors import AgentError, ConfigError, DataError, RewardError, TrainingError

ROWS = [{"prompt": "Hi", "answer": "7", "Level": n, "items": [1]} for n in range(4)]
LENIENT = {"data.train": ROWS, "reward.max_failure_rate": 0.5}


def test_agent_gets_its_own_copy_of_what_it_names(play):
    async def agent(chat, prompt, answer, level, items, other="default"):
        items.append(2)
        await chat.generate()
        assert (prompt, answer, items, other) == ("Hi", "7", [1, 2], "default")
        return {"score": level, "items": len(items)}

    settings = {"rollout.agent": agent, "data.train": ROWS, "reward.function": None}
    rollouts = play(Script("1</s>"), settings, group_size=2)
    assert [r.score.value for r in rollouts] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert rollouts[0].score.extras == {"items": 2}


@pytest.mark.parametrize("returned", [None, "its answer", {"answer": 7}])
def test_reward_function_scores_where_the_agent_gives_no_reward(play, returned):
    async def agent(chat, level):
        await chat.generate()
        return returned if level % 2 else -1

    settings = {"rollout.agent": agent, "data.train": ROWS}
    assert [r.score.value for r in play(Script("7</s>"), settings)] == [-1, 1, -1, 1]
    with pytest.raises(RewardError, match=r"Or else set reward.function"):
        play(Script("7</s>"), settings | {"reward.function": None, "reward.max_failure_rate": 0})


async def raises(chat):
    raise ConnectionError("The game's server is down.")


async def exits(chat):
    sys.exit(3)


async def hangs(chat):
    await asyncio.Future()


async def cancels(chat):
    raise asyncio.CancelledError


async def gives_nan(chat):
    return float("nan")


async def adds_text(chat):
    chat.add("Again")


FAILURES = {
    raises: "line .* in raises\n.*\nConnectionError: The game's server is down",
    exits: r"SystemExit\(3\)",
    hangs: "rollout.agent_timeout_s",
    cancels: "CancelledError",
    gives_nan: "returned nan",
    adds_text: "'Again' is not a message",
}


@pytest.mark.parametrize("fail", FAILURES)
def test_failed_episode_scores_0_unless_by_an_outage_and_the_others_go_on(play, fail):
    async def agent(chat, level):
        await chat.generate()
        return await fail(chat) if level == 1 else 1

    settings = LENIENT | {"rollout.agent": agent, "rollout.agent_timeout_s": 0.1}
    rollouts = play(Script("1</s>"), settings)
    assert [r.score.value for r in rollouts] == [1, None if fail is raises else 0, 1, 1]
    with pytest.raises(RewardError, match=f"(?s)row 2.*{FAILURES[fail].replace(' in', ',? in')}"):
        play(Script("1</s>"), settings | {"reward.max_failure_rate": 0.1})


def test_time_with_the_model_is_not_the_agents(play):
    class Slow(Script):
        async def generate(self, request):
            await asyncio.sleep(0.5)
            return await super().generate(request)

    async def agent(chat):
        await chat.generate()

    (rollout,) = play(Slow("7</s>"), {"rollout.agent": agent, "rollout.agent_timeout_s": 0.1})
    assert rollout.score.value == 1


def test_samplers_error_ends_the_run_though_the_agent_hides_it(play):
    class Broken:
        async def generate(self, request):
            raise TrainingError("The engine is lost.")

    async def agent(chat):
        with contextlib.suppress(Exception):
            await chat.generate()
        return 0

    with pytest.raises(TrainingError, match="The engine is lost"):
        play(Broken(), {"rollout.agent": agent})


def test_outage_of_a_tool_is_no_reward(play):
    class Service:
        def __init__(self, Level):
            self._is_down = Level == 2

        def ask(self) -> str:
            if self._is_down:
                raise ConnectionRefusedError
            return "ok"

    call = '<tool_call>{"name": "ask", "arguments": {}}</tool_call></s>'
    rollouts = play(Script(call, "7</s>"), LENIENT | {"tools.use": Service, "tools.retries": 0})
    assert [r.score.value for r in rollouts] == [1, 1, None, 1]
    assert rollouts[2].stop_reason == "error"


def test_episodes_wait_independently(play):
    others = threading.Semaphore(0)

    async def agent(chat, level):
        await chat.generate()
        for _ in range(0 if level else 3):  # until the others have had all their turns
            assert await asyncio.to_thread(others.acquire, timeout=30)
        await chat.generate()
        if level:
            others.release()

    rollouts = play(Script("7</s>"), {"rollout.agent": agent, "data.train": ROWS})
    assert [r.turns for r in rollouts] == [2] * 4


def talk(endpoint, prompt):
    """It knows nothing of baton but the endpoint's three strings."""
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages = [{"role": "system", "content": "Own"}, {"role": "user", "content": prompt}]
        tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
        create = client.chat.completions.create
        message = create(model=endpoint.model, messages=messages, tools=tools).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"}
        messages += [message, result]
        chunks = create(model=endpoint.model, messages=messages, tools=tools, stream=True)
        return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == "Seven"


async def talk_blocking(endpoint, prompt):
    return talk(endpoint, prompt)


@pytest.mark.parametrize("agent", [talk, talk_blocking])
def test_openai_client_extends_one_sequence(play, agent):
    call = '<think>x</think> <tool_call>{"name":"add","arguments":{"a":1.0}}</tool_call></s>'
    script = Script(call, "Seven</s>")
    for rollout in play(script, {"rollout.agent": agent}, group_size=3):
        assert text(rollout.prompt.token_ids).startswith("tools:add;<s>system\nOwn</s>")
        assert text(rollout.response_ids) == f"{call}\n<s>tool\n7</s>\n<s>assistant\nSeven</s>"
        assert (sampled(rollout), rollout.restarts) == (sum(script.turns, ()), ())
        assert rollout.score.value == 1


AGENTS = """
async def once(chat):
    await chat.generate()
    return 1

async def twice(chat):
    await chat.generate()
    await chat.generate()
    return 2
"""


def test_column_names_the_agent(play, tmp_path):
    (path := tmp_path / "agents.py").write_text(AGENTS)

    def rewards(column, names, **settings):
        rows = [{"prompt": "Hi", "answer": "7", column: name} for name in names]
        settings |= {"data.train": rows, "rollout.agent": f"{path}:once"}
        return [rollout.score.value for rollout in play(Script("1</s>"), settings)]

    assert rewards("agent_name", ["twice", "", "single_turn_agent"]) == [2, 1, 0]
    assert rewards("agent", ["Bond", "single_turn"]) == [1, 0]
    assert rewards("who", [f"{path}:twice", None], **{"data.agent_key": "who"}) == [2, 1]
    with pytest.raises(DataError, match=r"row 1.*data.agent_key=agent"):
        rewards("agent", [f"{path}:twice"])
    with pytest.raises(ConfigError, match=r"row 1.*Did you mean twice"):
        rewards("agent_name", ["twise"])
    with pytest.raises(DataError, match="Did you mean who"):
        rewards("who", ["twice"], **{"data.agent_key": "whom"})


async def misspelt(chat, anser): ...


async def idle(chat):
    return 1


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"rollout.agent": misspelt}, AgentError, "Did you mean answer"),
        ({"rollout.agent": lambda prompt: 1}, AgentError, "neither chat nor endpoint"),
        ({"rollout.agent": lambda chat: 1}, AgentError, "async def"),
        ({"rollout.agent": "tool"}, ConfigError, "Did you mean tools"),
        ({"rollout.agent": "tools"}, ConfigError, "tools.use"),
        ({"rollout.agent": "single_turn", "tools.use": idle}, ConfigError, "calls none"),
        ({"rollout.agent": "single_turn", "reward.function": None}, ConfigError, "reward.function"),
        ({"rollout.agent": idle}, RewardError, "without asking the model"),
    ],
)
def test_mistake_is_named(play, settings, error, words):
    with pytest.raises(error, match=words):
        play(Script("1</s>"), settings)
