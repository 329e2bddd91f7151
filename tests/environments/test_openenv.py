"""OpenEnv, against servers of the real package on loopback."""

import asyncio
import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import scripted
import torch
from safetensors.torch import load_file
from scripted import Script

import baton
from baton.agents import Collector
from baton.cli.launch import prepare
from baton.config import load_config
from baton.environments.openenv.client import connect
from baton.environments.openenv.texts import Actions, InvalidAction
from baton.environments.servers import SOCKET, Server
from baton.errors import ConfigError, RewardError

SERVERS = Path(__file__).with_name("openenv_servers.py")


@pytest.fixture(scope="module")
def url(openenv_python):
    words = ["-m", "uvicorn", "openenv_servers:app", "--app-dir", str(SERVERS.parent)]
    words += ["--fd", SOCKET, "--ws-ping-interval", "0.2", "--ws-ping-timeout", "1"]
    with ExitStack() as stack:
        yield Server(Path(openenv_python), [*words, "--timeout-graceful-shutdown=1"], stack, {}).url


@pytest.fixture
def play(model_path, url):
    def play(route, sampler, group_size=1, settings=None, how=Collector.run, **options):
        own = {
            "rollout.env": f"openenv:{url}{route}",
            "rollout.env_kwargs": options,
            "reward.function": None,
            "reward.workers": None,
            "data.train": [{"prompt": "Play.", "reset": {"seed": 1}}],
        }
        return scripted.play(model_path, sampler, own | (settings or {}), group_size, how)

    return play


@pytest.fixture
def loop_of(training, url):
    def loop_of(route, **options):
        settings = {"rollout.env": f"openenv:{url}{route}", "rollout.env_kwargs": options}
        with ExitStack() as stack:
            return prepare(load_config(training | settings), stack)

    return loop_of


class Each(Script):
    """Each episode says one of the turns, so that some can fail and others not."""

    is_one = True


def said(rollout):
    return [message["content"] for message in rollout.messages if message["role"] != "assistant"]


def test_rewards_are_summed_over_the_steps_and_only_replies_are_trained(play):
    turns = "give 0.25</s>", "<think>hm</think>give 2</s>", "end</s>"
    [rollout] = play("", Script(*turns))
    assert (rollout.score.value, rollout.score.extras["done"]) == (2.25, 1)
    assert scripted.text(scripted.sampled(rollout)) == "".join(turns)
    assert "Play.\n\nTask 0.134" in scripted.text(rollout.prompt_ids)
    assert said(rollout) == ["Gave 0.25.", "Gave 2.", "Bye."]


def test_an_episode_that_runs_out_of_turns_keeps_its_rewards(play):
    [rollout] = play("", Script("give 1</s>"), settings={"rollout.max_turns": 3})
    assert (rollout.score.value, rollout.score.extras["done"]) == (3, 0)


def test_invalid_actions_do_not_beat_poor_ones(play):
    script = Each(*(f'{{"way": "left", "steps": {steps}}}</s>' for steps in (2, 1, 0)))
    group = play("/walk", script, 3, {"rollout.max_turns": 1})
    found = sorted((r.score.extras["invalid_actions"], r.score.value) for r in group)
    assert found == [(0, -2), (0, -1), (1, -2)]


def test_a_wrong_action_is_shown_to_the_model_and_may_cost(play):
    turns = ["Go!", '{"way": "up", "steps": 1}', '{"way": "left"}', 'So {"way":"right","steps":3}']
    script = Script(*(f"{turn}</s>" for turn in turns))
    [rollout] = play("/walk", script, invalid_reward=-0.25, observation=["position"])
    assert (rollout.score.value, rollout.score.extras["invalid_actions"]) == (0.25, 3)
    assert said(rollout) == [
        "Invalid action. The reply has no JSON object.",
        "Invalid action. way: Input should be 'left' or 'right'.",
        "Invalid action. steps: Field required.",
        "position: 3",
    ]
    assert "treasure" not in scripted.text(rollout.prompt_ids)


def test_an_action_that_its_own_validator_refuses_is_the_models(play):
    [rollout] = play("/walk", Script('{"way": "left", "steps": 13}</s>'), invalid_reward=-1)
    assert (rollout.score.value, rollout.score.error) == (-1, None)
    assert "answer" not in scripted.text(rollout.prompt_ids)


def test_mcp_tools_are_the_models_tools(play):
    def call(name, count):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': {'count': count}})}</tool_call>"

    turns = [call("buy", 2) + call("sell", 1), call("buy", "many"), "<tool_call>{buy</tool_call>"]
    turns.append(call("buy", 3) + call("buy", 1))
    script = Script(*(f"{turn}</s>" for turn in turns))
    [rollout] = play("/shop", script, settings={"rollout.max_response_tokens": 2000})
    assert (rollout.score.value, rollout.score.extras["invalid_actions"]) == (1, 3)
    assert [text[:8] for text in said(rollout)] == [
        *("2 apples", "Error: U", "Error: 1", "Error: t", "5 apples", "The epis")
    ]
    prompt = scripted.text(rollout.prompt_ids)
    assert "tools:buy;" in prompt and "Buy 5 apples." in prompt and "hidden" not in prompt


def test_a_tool_that_raises_is_shown_and_costs_the_model_nothing(play, caplog):
    script = Script(
        '<tool_call>{"name": "buy", "arguments": {"count": 13}}</tool_call></s>', "</s>"
    )
    [rollout] = play(
        "/shop", script, settings={"rollout.max_response_tokens": 999}, invalid_reward=-1
    )
    assert (rollout.score.value, rollout.score.extras["tool_errors"]) == (0, 1)
    assert "The tool buy failed" in caplog.text


def test_a_hang_is_an_outage_and_a_move_that_breaks_the_step_a_failure(play):
    script = Each("hang</s>", "garble</s>", "raise</s>", "fine</s>")
    settings = {"rollout.agent_timeout_s": 1, "reward.max_failure_rate": 1}
    scores = {r.response: r.score for r in play("", script, 4, settings)}
    assert scores["hang"].value is None and scores["garble"].is_failure
    assert scores["raise"].is_failure and "illegal move" in scores["raise"].error
    assert scores["fine"].value > 0


@pytest.mark.slow
def test_a_server_that_dies_gives_outages(play, openenv_python):
    class Dying(Script):
        async def generate(self, request):
            self.first = self.first or asyncio.current_task()
            if self.first is not asyncio.current_task():
                await asyncio.wait([self.first])  # its episode ends before
            return await super().generate(request)

        is_one, first = True, None

    settings = {"rollout.env": f"openenv:{SERVERS}:app", "reward.max_failure_rate": 1}
    rollouts = play("", Dying("fine</s>", "die</s>"), 8, settings, python=openenv_python)
    assert sorted(r.score.value is None for r in rollouts) == [False] + [True] * 7


def test_a_server_with_one_place_plays_a_group_in_turn_from_one_task(play):
    rollouts = play("/single", Script("give 1</s>", "end</s>"), 6)
    assert [r.score.value for r in rollouts] == [1] * 6
    assert len({tuple(r.prompt_ids) for r in rollouts}) == 1


@pytest.mark.slow
def test_episodes_do_not_each_wait_for_a_server_whose_one_place_has_hung(play):
    with pytest.raises(RewardError, match="40 of 40"):
        play("/single", script := Script("hang long</s>"), 40, {"rollout.agent_timeout_s": 1})
    assert len(script.requests) == 1  # all had given up before the place was free again
    [rollout] = play("/single", Script("fine</s>"))
    assert rollout.score.value > 0


@pytest.mark.slow
def test_an_episode_outlasts_the_servers_pings_and_waits_for_another_client(play, url):
    class Slow(Script):
        async def generate(self, request):
            await asyncio.sleep(2)
            return await super().generate(request)

    async def beside_another(collector, draws, step):
        async with connect(f"{url}/single") as other:
            await other.ask("state")
            playing = asyncio.create_task(collector.run(draws, step))
            await asyncio.sleep(1)
        return await playing

    [rollout] = play("/single", Slow("fine</s>"), how=beside_another)
    assert rollout.score.value > 0


def test_rows_come_from_the_splits_or_else_from_seeds_and_none_is_in_both_sets(loop_of):
    def resets(prompts):
        return [tuple(prompt.columns["reset"].values()) for prompt in prompts]

    loop = loop_of("/splits")
    assert resets(loop.train) == [(n, "train", n) for n in range(6)]
    assert resets(loop.val) == [(2**30 + n, "test", n) for n in range(3)]
    for route, capacity in (("/unsplit", 1), ("", 5)):
        loop = loop_of(route)
        assert len(loop.val) == 3 and {*resets(loop.val)}.isdisjoint(resets(loop.train))
        assert loop.plan.generation.limit.most == capacity


def test_a_reset_that_ignores_its_seed_is_reported(loop_of, caplog):
    loop_of("/single", reset={"mood": "wild"})
    assert "gave different observations" in caplog.text


@pytest.mark.parametrize(
    ("route", "options", "message"),
    [
        ("/splits", {"val_split": "tset"}, "Did you mean test"),
        ("", {"reset": {"mood": "broken"}}, "no such mood"),
        ("", {"reset": {"seed": 1}}, "each row sets"),
        ("", {"observation": ["txt"]}, "Did you mean text"),
        ("/walk", {"field": "way"}, "may require no other"),
        ("", {"fields": "a"}, "Did you mean field"),
        ("", {"python": "python"}, "only for a server that baton starts"),
        ("/nothing", {}, "404"),
    ],
)
def test_a_mistake_is_refused_at_the_start(loop_of, route, options, message):
    with pytest.raises(ConfigError, match=message):
        loop_of(route, **options)


@pytest.mark.slow
def test_a_server_that_is_silent_or_cannot_start_is_refused(training, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = f"openenv:http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConfigError, match="full or silent"):
            baton.train(training | {"rollout.env": env, "rollout.agent_timeout_s": 0.2})
    (file := tmp_path / "server.py").write_text("import no_such_package")
    with pytest.raises(ConfigError, match=r"(?s)must have openenv.*no_such_package"):
        baton.train(training | {"rollout.env": f"openenv:{file}"})


def test_a_run_needs_nothing_but_the_address(training, url):
    folder = baton.train(training | {"rollout.env": f"openenv:{url}"}).output_dir
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert lines[0]["val/response/count"] == 3
    assert all(line["reward/std"] > 0 and line["reward/failed"] == 0 for line in lines[1:])


@pytest.mark.slow
def test_a_resumed_run_on_a_server_that_baton_starts_is_the_unbroken_one(
    training, openenv_python, tmp_path
):
    settings = training | {"rollout.env": f"openenv:{SERVERS}:app", "rollout.max_episodes": 1}
    settings["rollout.env_kwargs"] = {"python": openenv_python}
    baton.train(settings | {"train.steps": 1})
    folders = [
        baton.train(settings | {"output_dir": tmp_path / name}).output_dir
        for name in ("run", "unbroken")
    ]
    weights = [load_file(folder / "model/model.safetensors") for folder in folders]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.slow
def test_a_session_plays_rows_that_say_how_to_reset(model_path, url):
    settings = {"model.path": model_path, "rollout.env": f"openenv:{url}"}
    with baton.Session(settings) as session:
        [group] = session.sample([{"prompt": "Go.", "reset": {"seed": 1}}], n=2, max_tokens=4)
        assert all(rollout.score.value > 0 for rollout in group)
        with pytest.raises(baton.BatonError, match="requires the argument reset"):
            session.sample(["Go."])


@pytest.mark.parametrize(
    ("schema", "reply", "value"),
    [
        ({"type": "string"}, "[crane] {}", "[crane] {}"),
        ({"type": "string"}, '{"x": "a"}', "a"),
        ({"type": "integer"}, "I say -1,204.", -1204),
        ({"type": "integer"}, "Not 3. The answer is 7.", 7),
        ({"type": "integer"}, "3 is larger than 7.", InvalidAction),
        ({"type": "integer"}, "5-3", InvalidAction),
        ({"type": "number"}, "About 2.5", 2.5),
        ({"type": "number"}, "\N{MINUS SIGN}3.5e2", -350),
        ({"type": "number"}, "2.5kg", InvalidAction),
        ({"type": "string"}, "<think>a</think>So <answer>4</answer>", "So <answer>4</answer>"),
        ({"type": "boolean"}, "False.", False),
        ({"enum": ["up", "up left"], "type": "string"}, "I go Up Left!", "up left"),
        ({"enum": [1, 12], "type": "integer"}, "Take 12", 12),
        ({"enum": ["up", "down"], "type": "string"}, "up or down", InvalidAction),
        ({"type": "integer"}, "None", InvalidAction),
    ],
)
def test_a_reply_becomes_the_value_of_an_actions_one_field(schema, reply, value):
    actions = Actions.of({"properties": {"metadata": {}, "x": schema}}, None)
    if value is InvalidAction:
        with pytest.raises(InvalidAction):
            actions.read(reply)
    else:
        assert actions.read(reply) == {"x": value}
