"""Each trained token has the context that it was sampled in."""

from itertools import compress

import pytest
import tiny
from scripted import REWRITING, TOKENIZER, Script, ids, sampled, text

from baton.errors import RewardError
from baton.model import ModelSource
from baton.records import StopReason

START = "<s>user\nHi</s>\n<s>assistant\n"
AGAIN = {"role": "user", "content": "Again"}


async def three_turns(chat):
    for _ in range(3):
        await chat.generate()
        chat.add(AGAIN)


def assert_contexts_are_kept(rollout):
    """The script's log-probabilities are minus the lengths of their contexts."""
    for e in rollout.examples(0):
        places = range(len(e.prompt_ids), len(e.prompt_ids) + len(e.response_ids))
        found = [-p for p in compress(e.sampler_logprobs, e.response_mask)]
        assert found == list(compress(places, e.response_mask))


def test_history_is_appended_to_and_never_rendered_again(play):
    script = Script("<think>a</think>1</s>", "<think>b</think>2</s>", "7</s>")
    (rollout,) = play(script, {"rollout.agent": three_turns})
    glue = "\n<s>user\nAgain</s>\n<s>assistant\n"
    whole = rollout.prompt.token_ids + rollout.response_ids
    assert text(whole) == f"{START}<think>a</think>1</s>{glue}<think>b</think>2</s>{glue}7</s>"
    assert all(whole[: len(r.prompt_ids)] == r.prompt_ids for r in script.requests)
    assert sampled(rollout) == sum(script.turns, ())
    assert_contexts_are_kept(rollout)
    assert rollout.response == "<think>a</think>1\n<think>b</think>2\n7"
    assert [m["role"][0] for m in rollout.messages] == list("auauau")
    assert (rollout.turns, rollout.stop_reason, rollout.score.value) == (3, "stop", 1)


def test_ids_that_encoding_would_not_give_stay(play):
    split = [*ids("a"), *ids("b"), ids("é")[0], tiny.VOCAB + 3, tiny.EOS]
    script = Script(split)
    (rollout,) = play(script, {"rollout.agent": three_turns})
    assert sampled(rollout) == tuple(split * 3)
    assert script.requests[1].prompt_ids[len(ids(START)) :][:5] == tuple(split)


TEMPLATES = {
    "a space before the end": (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }} </s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}",
        "[user]Again </s>[assistant]",
    ),
    "another end for the last turn": (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{{ '</s>' if loop.last and not add_generation_prompt else '<eot>' }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}",
        "[user]Again<eot>[assistant]",
    ),
    "an end for users only": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ '</s>' if m.role == 'user' else '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        "\n\nuser: Again</s>assistant:",
    ),
    "the next header ends a turn": (
        "{% for m in messages %}{{ '</s>' if m.role == 'user' else '<eot>' }}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<eot>{% endif %}",
        "Again<eot>",
    ),
}


@pytest.mark.parametrize(("template", "glue"), TEMPLATES.values(), ids=TEMPLATES)
def test_separators_appear_once(play, template, glue):
    settings = {"rollout.agent": three_turns, "data.chat_template": template}
    (rollout,) = play(Script("1</s>"), settings)
    assert text(rollout.response_ids) == f"1</s>{glue}1</s>{glue}1</s>"


def test_turn_that_was_cut_off_is_closed_by_untrained_tokens(play):
    async def agent(chat):
        reply = await chat.generate(max_tokens=2)
        assert (reply.text, reply.stop_reason) == ("12", "length")
        chat.add(AGAIN)
        await chat.generate()

    (rollout,) = play(Script("123</s>"), {"rollout.agent": agent})
    assert text(rollout.response_ids) == "12</s>\n<s>user\nAgain</s>\n<s>assistant\n3</s>"
    assert text(sampled(rollout)) == "123</s>"


def test_open_turn_goes_on_with_the_agents_words(play):
    async def agent(chat):
        await chat.generate(max_tokens=2)
        await chat.generate(max_tokens=1)
        chat.add({"role": "assistant", "content": " Wait"})
        await chat.generate()

    (rollout,) = play(Script("1234</s>"), {"rollout.agent": agent})
    assert (text(rollout.response_ids), text(sampled(rollout))) == ("123 Wait4</s>", "1234</s>")


def test_closed_turn_is_followed_by_a_new_one_or_by_a_begun_one(play):
    async def agent(chat):
        await chat.generate()
        await chat.generate()
        chat.add(AGAIN, {"role": "assistant", "content": "It is"})
        await chat.generate()

    (rollout,) = play(Script("1</s>"), {"rollout.agent": agent})
    expected = "1</s>\n<s>assistant\n1</s>\n<s>user\nAgain</s>\n<s>assistant\nIt is1</s>"
    assert text(rollout.response_ids) == expected


def test_raw_text_gets_no_glue(play):
    settings = {"rollout.agent": three_turns, "data.raw_text": True, "data.chat_template": None}
    (rollout,) = play(Script("1</s>"), settings)
    assert text(rollout.response_ids) == "1</s>Again1</s>Again1</s>"


@pytest.mark.parametrize("lead", [0, 12, 15, 16, 40])
def test_stop_string_ends_a_turn_at_its_last_token(play, lead):
    async def agent(chat):
        reply = await chat.generate(stop=["</q>", "never"])
        assert (reply.text, reply.stop_reason) == ("x" * lead, "stop")

    script = Script("x" * lead + "</q>" + "y" * 100 + "</s>")
    (rollout,) = play(script, {"rollout.agent": agent})
    assert text(rollout.response_ids) == rollout.response == "x" * lead + "</q>"
    assert sum(request.max_tokens for request in script.requests) < lead + 20
    assert_contexts_are_kept(rollout)


@pytest.mark.parametrize("ending", ["</q>yyy</s>", "</s>", "é世</q></s>"])
def test_stop_strings_cost_time_in_proportion_to_the_turn(play, monkeypatch, ending):
    decoded, decode, texts = [], ModelSource.decode, []

    async def agent(chat):
        texts.append((await chat.generate(stop="世</q>" if "世" in ending else "</q>")).text)

    monkeypatch.setattr(
        ModelSource, "decode", lambda self, ids: decoded.append(len(ids)) or decode(self, ids)
    )
    for length in (252, 1900):
        script = Script("x" * length + ending)
        decoded.clear()
        play(script, {"rollout.agent": agent, "rollout.max_response_tokens": 2000})
        assert texts.pop() == "x" * length + "é" * ("é" in ending)
        assert sum(decoded) < 20 * length
        assert sum(len(request.prompt_ids) for request in script.requests) < 20 * length


def test_rewritten_history_starts_a_sequence_and_an_earlier_one_can_go_on(play):
    async def agent(chat):
        await chat.generate()
        first, chat.messages = chat.messages, [{"role": "user", "content": "Other"}]
        await chat.generate()
        chat.messages = [*first, AGAIN]
        await chat.generate()

    script = Script("1</s>")
    (rollout,) = play(script, {"rollout.agent": agent})
    first, second = rollout.examples(0)
    assert text(first.response_ids) == "1</s>\n<s>user\nAgain</s>\n<s>assistant\n1</s>"
    assert text(second.prompt_ids) == START.replace("Hi", "Other")
    assert [(e.tokens_before, e.tokens_after) for e in (first, second)] == [(0, 2), (4, 0)]
    assert len({request.seed for request in script.requests}) == 2
    assert_contexts_are_kept(rollout)


def test_each_message_has_the_tokens_that_it_came_in(play):
    async def agent(chat):
        await chat.generate()
        first, chat.messages = chat.messages, [{"role": "user", "content": "Other"}]
        await chat.generate(max_tokens=1)
        await chat.generate()
        chat.messages = [*first, AGAIN, {"role": "assistant", "content": "It is"}]
        await chat.generate()

    (rollout,) = play(Script("1</s>"), {"rollout.agent": agent})
    given, other = "\n<s>user\nAgain</s>\n<s>assistant\nIt is", START.replace("Hi", "Other")
    found = [text(rollout.response_ids[slice(*span)]) for span in rollout.message_spans]
    assert found == ["1</s>", given, given, "1</s>", other, "1", "</s>"]
    said = [message["content"] for message in rollout.messages]
    assert said == ["1", "Again", "It is", "1", "Other", "1", ""]
    assert play(Script("1</s>"), {})[0].message_spans == ()


def test_agents_own_first_request_is_the_prompt(play):
    async def agent(chat):
        chat.messages.insert(0, {"role": "system", "content": "x" * 500})
        await chat.generate()

    (rollout,) = play(Script("1</s>"), {"rollout.agent": agent})
    assert text(rollout.prompt.token_ids) == f"<s>system\n{'x' * 500}</s>\n{START}"
    assert (text(rollout.response_ids), rollout.restarts) == ("1</s>", ())
    with pytest.raises(RewardError, match=r"Raise data.max_prompt_tokens"):
        play(Script("1</s>"), {"rollout.agent": agent, "data.max_prompt_tokens": 100})


def test_tools_result_follows_a_call_as_the_template_prints_it(play):
    def add(a: int, b: int) -> int:
        return a + b

    template = REWRITING.replace(
        "{{ m.role }}\n",
        "{{ m.role }}{% if m.role == 'tool' %} of "
        "{{ messages[loop.index0 - 1].tool_calls[0].function.name }}{% endif %}{{ '\n' }}",
    )
    call = '<tool_call>{"name":"add",  "arguments":{"a":3,"b":4}}</tool_call></s>'
    settings = {"tools.use": add, "data.chat_template": template}
    (rollout,) = play(Script(call, "Done</s>"), settings)
    assert text(rollout.prompt.token_ids) == f"tools:add;{START}"
    assert text(rollout.response_ids) == f"{call}\n<s>tool of add\n7</s>\n<s>assistant\nDone</s>"
    assert rollout.score.value == 0  # the answer is in the observation alone
    assert rollout.counts["calls"] == 1


def test_role_that_the_template_skips_is_an_error(play):
    async def agent(chat):
        await chat.generate()
        chat.add({"role": "environment", "content": "Cold"})
        await chat.generate()

    template = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'environment'")
    with pytest.raises(RewardError, match="leaves out a message with the role 'environment'"):
        play(Script("1</s>"), {"rollout.agent": agent, "data.chat_template": template})


@pytest.mark.parametrize("budget", range(1, 66, 2))
def test_no_episode_exceeds_its_tokens(play, budget):
    settings = {"rollout.agent": three_turns, "rollout.max_response_tokens": budget}
    (rollout,) = play(Script("12</s>"), settings)
    assert len(rollout.response_ids) <= budget
    assert rollout.response_mask[-1] == 1
    is_whole = text(sampled(rollout)) == "12</s>" * 3
    assert is_whole == (budget >= 9 + 2 * len(ids("\n<s>user\nAgain</s>\n<s>assistant\n")))
    assert rollout.stop_reason == ("stop" if is_whole else "length")


def test_huge_observation_ends_the_episode_and_the_agent_still_gives_its_reward(play):
    async def agent(chat):
        await chat.generate()
        chat.add({"role": "user", "content": "x" * 2**20})
        reply = await chat.generate()
        assert (reply.text, reply.token_ids, reply.stop_reason) == ("", (), "length")
        return 0.5

    (rollout,) = play(Script("1</s>"), {"rollout.agent": agent})
    assert (text(rollout.response_ids), rollout.score.value) == ("1</s>", 0.5)


def test_endless_agent_is_ended_and_scored(play):
    ended = []

    async def agent(chat):
        try:
            while True:
                await chat.generate()
                chat.add(AGAIN)
        finally:
            ended.append(True)

    (rollout,) = play(Script("7</s>"), {"rollout.agent": agent, "rollout.max_turns": 4})
    assert (rollout.turns, rollout.stop_reason) == (4, StopReason.TURNS)
    assert (rollout.score.value, ended) == (1, [True])
    assert TOKENIZER.eos_token_id == rollout.response_ids[-1]


# Like Gemma 4's: a turn's results stand inside it, before its text, and only after a call.
RESULTS_INSIDE = (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call></s>"
    "{% endfor %}{% if m.tool_calls %}{% for r in messages if r.role == 'tool' %}({{ r.content }})"
    "{% endfor %}{% endif %}{{ m.content }}{% if not m.tool_calls %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}[assistant]{% endif %}"
)


def test_result_inside_a_turn_is_shown_and_one_without_a_call_is_an_error(play):
    async def agent(chat):
        chat.tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
        for _ in range(results):
            await chat.generate()
            chat.add({"role": "tool", "content": "7"})
        await chat.generate()

    call = '<tool_call>{"name":"add","arguments":{}}</tool_call></s>'
    settings = {"rollout.agent": agent, "data.chat_template": RESULTS_INSIDE}
    results = 1
    (rollout,) = play(Script(call, "1</s>"), settings)
    assert text(rollout.response_ids) == f"{call}(7)1</s>"
    results = 2
    with pytest.raises(RewardError, match="leaves out a message with the role 'tool'"):
        play(Script(call, "1</s>"), settings)


def test_turn_that_goes_on_keeps_the_space_that_a_text_would_lose(play, monkeypatch):
    async def agent(chat):
        await chat.generate(max_tokens=1)
        assert (await chat.generate()).text == " 2"

    decode = ModelSource.decode  # SentencePiece's drops a text's first space
    monkeypatch.setattr(ModelSource, "decode", lambda *a: decode(*a).removeprefix(" "))
    (rollout,) = play(Script("1 2</s>"), {"rollout.agent": agent})
    assert rollout.response == "1 2"
