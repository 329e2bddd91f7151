import json

import numpy as np
import pytest

from baton.errors import DataError

USER = {"role": "user", "content": "q"}
REPLY = {"role": "assistant", "content": "r"}


@pytest.mark.parametrize("prompt", ["prompt", "Question", " PROBLEM ", "messages"])
@pytest.mark.parametrize("answer", ["answer", "Ground_Truth", "solution "])
def test_usual_names_are_found_and_keep_their_spelling(load, prompt, answer):
    [found] = load([{prompt: "q", answer: "007"}]).prompts
    assert (found.content, found.answer) == ("q", "007")
    assert found.columns == {prompt.strip(): "q", answer.strip(): "007"}


def test_mixed_answers_keep_their_types(load_file):
    answers = ["007", 7, 0, 1.5, False, [], [1, "2"], {"a": {"b": None}}, None]
    lines = "\n".join(json.dumps({"prompt": "q", "answer": answer}) for answer in answers)
    assert repr([prompt.answer for prompt in load_file("t.jsonl", lines)]) == repr(answers)


def test_keys_override_the_usual_names_and_may_be_dotted(load):
    row = {"prompt": "no", "answer": "no", "Task": {"Text": "q"}, "gold.value": 7}
    [prompt] = load([row], prompt_key="task.text", answer_key="Gold.Value").prompts
    assert (prompt.content, prompt.answer) == ("q", 7)


def test_a_dotted_key_reaches_into_json_in_a_csv_cell(load_file):
    [prompt] = load_file("t.csv", 'prompt,reward_model\nq,"{""ground_truth"": ""007""}"')
    assert prompt.answer == "007"


@pytest.mark.parametrize("setting", ["prompt_key", "answer_key"])
def test_an_unknown_key_gets_the_nearest_column(load, load_file, setting):
    with pytest.raises(DataError, match=rf"data\.{setting} .*Did you mean task\.text\?"):
        load([{"prompt": "q", "task": {"text": "t"}}], **{setting: "task.txt"})
    with pytest.raises(DataError, match=rf"data\.{setting} .*Did you mean target\?"):
        load_file("t.csv", "prompt,target\nq,t\n", **{setting: "traget"})


def test_answers_are_optional_but_gaps_are_reported(load, caplog):
    assert load([{"prompt": "q"}]).prompts[0].answer is None
    assert not caplog.records
    rows = [{"prompt": "q", "answer": 0}, {"prompt": "q", "answer": None, "solution": "s"}]
    assert [prompt.answer for prompt in load(rows).prompts] == [0, None]
    assert "in 1 of 2 rows (first: data.train, row 2), the answer is missing" in caplog.text


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_may_be_text_in_a_csv_cell(load, load_file, write):
    cell = write([USER]).replace('"', '""')
    [prompt] = load_file("t.csv", f'prompt\n"{cell}"\n')
    assert prompt.content == [USER]
    assert prompt.token_ids == load([{"prompt": "q"}]).prompts[0].token_ids


def test_a_prompt_that_only_looks_like_a_list_stays_text(load):
    texts = ["[1, 2] sorted?", '[{"a": 1}]']
    assert [each.content for each in load([{"prompt": text} for text in texts]).prompts] == texts


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "User", "content": "q", "tool_calls": None}],
        [{"role": "user", "content": [{"type": "text", "text": "q"}]}],
        np.array([USER]),
    ],
)
def test_other_spellings_of_a_message_give_the_same_prompt(load, messages):
    assert load([{"prompt": messages}]).prompts[0].content == [USER]


def test_a_finished_conversation_does_not_show_the_model_its_answer(load, tokenizer, caplog):
    rows = [{"messages": [USER, REPLY]}, {"messages": [USER, REPLY], "answer": "own"}]
    first, second = load(rows).prompts
    assert tokenizer.decode(first.token_ids) == "<s>u:q</s>a:"
    assert (first.content, first.answer, second.answer) == ([USER], "r", "own")
    assert first.columns == {"messages": [USER, REPLY]}
    assert "in 2 of 2 rows (first: data.train, row 1), the final assistant turn" in caplog.text


def test_an_assistant_turn_in_prompt_is_continued(load, tokenizer, caplog):
    prompts = load([{"prompt": [USER]}, {"prompt": [USER, REPLY]}, {"prompt": "q"}]).prompts
    texts = [tokenizer.decode(prompt.token_ids) for prompt in prompts]
    assert texts == ["<s>u:q</s>a:", "<s>u:q</s>a:r", "<s>u:q</s>a:"]
    assert "the model will continue" in caplog.text


def test_an_unusual_role_is_reported(load, caplog):
    load([{"prompt": [{"role": "human", "content": "q"}]}])
    assert "role is not one of" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>q", "images": [{"bytes": b"x"}]}, "is not a JPEG"),
        ({"prompt": "q", "Image": "cat.PNG"}, "cat.PNG' is not there"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "1 part.*0 image"),
        ({"prompt": [{**USER, "images": ["x"]}]}, "is not there"),
        ({"prompt": [{"speaker": "human", "text": "q"}]}, "is not a message"),
        ({"prompt": [{"role": "user", "content": None}]}, "is not a message"),
        ({"prompt": []}, "is empty"),
        ({"messages": [REPLY]}, "is empty"),
        ({"prompt": "q", "tools": ["hammer"]}, "list of JSON schemas"),
    ],
)
def test_what_the_model_cannot_be_shown_is_refused(load, row, message):
    with pytest.raises(DataError, match=f"data.val, row 2: .*{message}"):
        load([{"prompt": "q", "image": "python:3.11"}, row], key="data.val")
