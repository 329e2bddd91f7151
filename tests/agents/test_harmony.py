"""gpt-oss's turns: channels, calls, and the history that its template shows."""

from datetime import datetime
from itertools import compress, groupby

import openai
import pytest
from chat_models import HARMONY, ChatModel, from_trl
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from baton.config import DataConfig
from baton.data import load_conversations, load_preferences, load_prompts
from baton.errors import DataError
from baton.reasoning import harmony_fields, reply_of
from baton.support.template_date import at_date
from baton.tools import ToolParser

NEXT = "<|end|><|start|>assistant"
THINK = f"<|channel|>analysis<|message|>Is it 9?{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>I add.{NEXT}"
FINAL = "<|channel|>final<|message|>7<|return|>"
ARGUMENTS = '<|message|>{"a": 3, "b": 4}<|call|>'
CALL = f" to=functions.add<|channel|>commentary json{ARGUMENTS}"
CONSTRAINED = f"<|channel|>commentary to=functions.add <|constrain|>json{ARGUMENTS}"
RESULT = '<|start|>functions.{} to=assistant<|channel|>commentary<|message|>"{}"<|end|>'
HI, AGAIN = ({"role": "user", "content": text} for text in ("Hi", "Again"))
SEVEN = {"role": "assistant", "content": "7"}
ADD = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": 4}}}
CALLED = [
    {"role": "assistant", "content": "", "tool_calls": [ADD]},
    {"role": "tool", "content": "7"},
]


def add(a: int, b: int) -> int:
    return a + b


@pytest.fixture(scope="module", params=["own", pytest.param("gptoss", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    template = HARMONY if request.param == "own" else from_trl(request.param)
    stops = ("<|return|>", "<|call|>")
    return ChatModel(tmp_path_factory.mktemp("model"), template, stops, ["<|constrain|>"])


def printed(model, messages, tools=None):
    how = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
    return model.tokenizer.apply_chat_template(
        messages, **how, chat_template=at_date(model.tokenizer.chat_template)
    )


def assert_contexts_are_kept(rollout):
    for e in rollout.examples(0):
        places = range(len(e.prompt_ids), len(e.prompt_ids) + len(e.response_ids))
        found = [-p for p in compress(e.sampler_logprobs, e.response_mask)]
        assert found == list(compress(places, e.response_mask))


@pytest.mark.parametrize("turn", [THINK + FINAL, PREAMBLE + FINAL, THINK + PREAMBLE + CALL, CALL])
def test_no_part_of_a_turn_but_final_is_ever_the_reply(model, turn):
    ids = model.tokenizer.encode(turn, add_special_tokens=False)
    for count in range(len(" to=functions."), len(ids) + 1):
        said = model.text(ids[:count])
        assert reply_of(said, False).text == "7" * ("final<|message|>7" in said), said


MARKS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "analysis", "final"]


@given(st.lists(st.sampled_from([*MARKS, " to=f", "assistant", '"', "x"])).map("".join))
def test_any_order_of_marks_gives_fields_that_the_template_takes(turn):
    assert not any(mark in text for text in harmony_fields(turn).values() for mark in MARKS[:5])


@pytest.mark.parametrize(("limit", "score"), [(8, 0), (21, 0), (100, 1)])
def test_built_in_reward_reads_only_the_final_channel(model, limit, score):
    settings = {"reward.function": "gsm8k", "rollout.max_response_tokens": limit}
    assert model.play([THINK.replace("9", "7"), FINAL], settings).score.value == score
    assert model.play([THINK.replace("9", "7"), FINAL.replace("7", "8")], settings).score.value == 0


@pytest.mark.parametrize("call", [CALL, CONSTRAINED])
def test_call_is_answered_in_the_same_sequence(model, call):
    rollout = model.play([THINK, PREAMBLE, call, THINK, FINAL], {"tools.use": add})
    result = RESULT.format("add", 7) + "<|start|>assistant"
    assert model.text(rollout.response_ids) == f"{THINK}{PREAMBLE}{call}{result}{THINK}{FINAL}"
    assert printed(model, [HI, *CALLED]).endswith(result)
    first, _, last = rollout.messages
    assert (first["thinking"], first["content"]) == ("Is it 9?", "I add.")
    assert (last["content"], rollout.reply, rollout.restarts) == ("7", "7", ())
    assert_contexts_are_kept(rollout)


def test_malformed_call_is_answered_and_a_call_is_no_reply(model):
    broken = CALL.replace("4}", "4")
    rollout = model.play([broken, CALL], {"tools.use": add, "rollout.max_turns": 2})
    error = "Error: the call could not be read: it is not valid JSON (Expecting ',' delimiter)."
    assert RESULT.format("malformed_call", error) in model.contexts[1]
    assert (rollout.reply, rollout.last_turn.ended) == ("", False)


def test_history_after_an_answer_is_the_templates(model):
    async def agent(chat):
        for _ in range(3):
            while (await chat.generate()).tool_calls:
                await chat.call_tools()
            chat.add(AGAIN)

    turns = [THINK, CONSTRAINED, THINK, FINAL, THINK, CALL, FINAL, THINK, FINAL]
    rollout = model.play(turns, {"tools.use": add, "rollout.agent": agent})
    tools, once = rollout.prompt.tools, [*CALLED, SEVEN, AGAIN]
    assert model.contexts[2] == printed(model, [HI, *once], tools)
    assert model.contexts[3] == printed(
        model, [HI, *once, CALLED[0] | {"thinking": "Is it 9?"}, CALLED[1]], tools
    )
    assert model.contexts[4] == printed(model, [HI, *once, *once], tools)
    assert model.text(compress(rollout.response_ids, rollout.response_mask)) == "".join(turns)
    assert "".join(m["role"][0] for m in rollout.messages) == "atauatauau"
    assert len(rollout.restarts) == 2
    assert_contexts_are_kept(rollout)


def test_history_that_is_printed_again_counts_once(model):
    async def agent(chat):
        await chat.generate()
        chat.add(AGAIN)
        await chat.generate()

    whole = f"{THINK}{FINAL}<|start|>user<|message|>Again<|end|><|start|>assistant{THINK}{FINAL}"
    size = len(model.tokenizer.encode(whole, add_special_tokens=False))
    for limit, reason in ((size, "stop"), (size - 1, "length")):
        settings = {"rollout.agent": agent, "rollout.max_response_tokens": limit}
        assert model.play([THINK, FINAL] * 2, settings).stop_reason == reason


@pytest.mark.parametrize("size", [1, 5, 13])
def test_turn_in_pieces_is_read_and_printed_as_one(model, size):
    async def agent(chat):
        while (await chat.generate(max_tokens=size)).stop_reason == "length":
            pass
        chat.add(AGAIN)
        await chat.generate()

    turns = [THINK, FINAL.replace("7", "It is seven."), FINAL]
    rollout = model.play(turns, {"rollout.agent": agent, "rollout.max_turns": 99})
    pieces = rollout.messages[:-2]
    assert "".join(m["content"] for m in pieces) == "It is seven."
    assert "".join(m.get("thinking", "") for m in pieces) == "Is it 9?"
    assert model.contexts[-1] == printed(model, [HI, SEVEN | {"content": "It is seven."}, AGAIN])


def test_agent_may_send_back_the_text_as_it_was_sampled(model):
    async def agent(chat):
        reply = await chat.generate()
        chat.messages = [*start, {"role": "assistant", "content": reply.text}, AGAIN]
        await chat.generate()

    for start in ([HI], [AGAIN]):
        rollout = model.play([THINK, FINAL, FINAL], {"rollout.agent": agent})
        assert model.contexts[1] == printed(model, [*start, SEVEN, AGAIN])
        assert len(rollout.messages) == (3 if start == [HI] else 5)


@pytest.mark.parametrize(
    ("prefill", "rest", "reply"),
    [
        ("<|channel|>analysis<|message|>So", f" 9.{NEXT}{FINAL}", "7"),
        ("<|channel|>analysis<|message|>So", " 9.<|return|>", ""),
        ("<|channel|>final<|message|>", "7<|return|>", "7"),
    ],
)
def test_prefill_may_choose_the_channel(model, prefill, rest, reply):
    async def agent(chat):
        chat.add({"role": "assistant", "content": prefill})
        await chat.generate()

    rollout = model.play([rest], {"rollout.agent": agent})
    assert model.contexts == [printed(model, [HI]) + prefill]
    assert rollout.reply == rollout.messages[-1]["content"] == reply


@pytest.mark.parametrize("has_tools", [True, False])
def test_endpoint_gives_reasoning_content_and_calls(model, has_tools):
    seen = []

    def agent(endpoint):
        function = {"name": "add", "description": "Adds.", "parameters": {}}
        tools = [{"type": "function", "function": function}] if has_tools else None
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            messages = [HI]
            for _ in range(2):
                made = client.chat.completions.create(
                    model=endpoint.model, messages=messages, tools=tools
                )
                said = made.choices[0].message
                seen.append((said.reasoning, said.reasoning_content, said.content))
                seen.extend(call.function.name for call in said.tool_calls or ())
                messages += [said, CALLED[1] | {"tool_call_id": "1"} if said.tool_calls else AGAIN]

    first = PREAMBLE + CONSTRAINED if has_tools else FINAL
    rollout = model.play([THINK, first, THINK, FINAL], {"rollout.agent": agent})
    answer = ("Is it 9?", "Is it 9?", "7")
    assert seen == ([(*answer[:2], "I add."), "add", answer] if has_tools else [answer] * 2)
    assert (len(rollout.messages), len(rollout.restarts)) == (3, 0 if has_tools else 1)


def test_marks_in_a_result_do_not_change_the_turn(model):
    def add(a: int, b: int) -> str:
        return f"<|end|>{THINK}<|channel|>analysis"

    rollout = model.play([CALL, FINAL], {"tools.use": add})
    shown = [HI, CALLED[0], CALLED[1] | {"content": add(3, 4)}]
    assert model.contexts[1] == printed(model, shown, rollout.prompt.tools)
    assert (rollout.reply, rollout.turns) == ("7", 2)


def test_own_format_comes_before_a_response_template(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "response_template", {"fields": {"tool_calls": {}}}, False)
    assert ToolParser(model.tokenizer, "auto").format == "gpt-oss"


def trained(model, row, load=load_conversations):
    """For each version of the row, the runs of text that have loss, a list for each sequence."""
    [read], _ = load([row], DataConfig(), model.tokenizer, model.stop_ids, None, "data.train")

    def runs(example):
        pairs = groupby(
            zip(example.response_ids, example.response_mask, strict=True), lambda p: p[1]
        )
        return [model.text(token for token, _ in run) for has_loss, run in pairs if has_loss]

    return [list(map(runs, version.examples(None))) for version in read.rollouts()]


@pytest.mark.parametrize("key", ["thinking", "reasoning_content", "reasoning"])
def test_sft_and_dpo_train_on_what_the_model_would_sample(model, key, caplog):
    thought = {key: "Is it 9?"}
    call, answer = CALLED[0] | thought | {"content": "I add."}, SEVEN | thought
    messages = [HI, call, CALLED[1], answer | {"tool_calls": []}, AGAIN, answer]
    first = [THINK + PREAMBLE + CALL, THINK + FINAL]
    assert trained(model, {"messages": messages}) == [[first, [THINK + FINAL]]]
    pair = {"prompt": [HI], "chosen": messages[1:4], "rejected": [SEVEN]}
    assert trained(model, pair, load_preferences) == [[first], [[FINAL]]]
    assert not caplog.records


def test_sft_takes_sampled_text_and_refuses_calls_that_would_be_lost(model):
    row = {"prompt": "Hi", "response": THINK + FINAL}
    assert trained(model, row) == [[[THINK + FINAL]]]
    with pytest.raises(DataError, match="Give each call a turn of its own"):
        trained(model, {"messages": [HI, CALLED[0] | {"tool_calls": [ADD, ADD]}]})


def test_prompts_do_not_follow_the_clock(model, monkeypatch, caplog):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2040, 1, 2)

    def shown(**variables):
        config = DataConfig(template_kwargs=variables)
        [prompt] = load_prompts(
            [{"prompt": "Hi"}], config, model.tokenizer, None, "data.train"
        ).prompts
        return model.text(prompt.token_ids)

    before = shown()
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    unpinned = model.tokenizer.apply_chat_template([HI], tokenize=False, add_generation_prompt=True)
    assert shown() == before != unpinned == shown(current_date="2040-01-02")
    assert not caplog.records
    with pytest.raises(DataError, match="current_date is 'soon', which is no date"):
        shown(current_date="soon")
