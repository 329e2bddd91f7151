"""With no key but the data, the model sees the whole task, and each part of it once."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny

from baton.config import load_config
from baton.errors import ConfigError, DataError

TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{%- for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{%- for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ eos_token }}{% endfor %}{%- if add_generation_prompt %}[assistant]{% endif %}"
    "{% if enable_thinking is false %}(no thinking){% endif %}"
)
FAULTS = (Path(__file__).parents[1] / "faults/rows.jsonl").read_text().splitlines()
USER = {"role": "user", "content": "q"}


@pytest.fixture
def shown(load):
    def shown(source, template=TEMPLATE, **settings):
        tokenizer = tiny.tokenizer(template)
        source = [source] if isinstance(source, dict) else source
        shown.prompt = load(source, tokenizer=tokenizer, **settings).prompts[0]
        return tokenizer.decode(shown.prompt.token_ids).removesuffix("</s>[assistant]")

    return shown


@pytest.mark.parametrize("case", [*map(json.loads, FAULTS)], ids=lambda case: case["why"])
def test_known_faults(shown, case):
    text = shown(case["row"])
    assert [text.count(part) for part in case["must_see_once"]] == [1] * len(case["must_see_once"])


LISTED = "q\n\nA. x\nB. y"
LAYOUTS = {
    "MMLU": ({"question": "q", "subject": "s", "choices": ["x", "y"], "answer": 1}, LISTED, 1),
    "ARC": (
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        "q\n\n1. x\n2. y",
        "2",
    ),
    "OpenBookQA": (
        {
            "question_stem": "q",
            "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}],
        },
        LISTED,
        None,
    ),
    "AQuA": ({"question": "q", "options": ["A)x", "B)y"], "correct": "B"}, LISTED, "B"),
    "MedQA": ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"}, LISTED, "y"),
    "MedMCQA": ({"question": "q", "opa": "x", "opb": "y", "cop": 1}, LISTED, 1),
    "C-Eval": ({"question": "q", "A": "x", "B": "y", "answer": "B"}, LISTED, "B"),
    "HellaSwag": ({"ctx": "q", "endings": ["x", "y"], "label": "1"}, LISTED, "1"),
    "PIQA": ({"goal": "q", "sol1": "x", "sol2": "y", "label": 1}, LISTED, 1),
    "WinoGrande": ({"sentence": "q", "option1": "x", "option2": "y", "answer": "2"}, LISTED, "2"),
    "RACE": ({"article": "p", "question": "q", "options": ["x", "y"]}, f"p\n\n{LISTED}", None),
    "MathQA": ({"Problem": "q", "options": "a ) x , b ) y"}, "q\n\na ) x , b ) y", None),
    "BoolQ": ({"question": "q", "passage": "p", "answer": False}, "p\n\nq", False),
    "SVAMP": ({"Body": "p", "Question": "q", "Answer": 7}, "p\n\nq", 7),
    "Dolly": ({"instruction": "q", "context": "p", "category": "c"}, "p\n\nq", None),
    "Alpaca": ({"instruction": "Add 1.", "input": "1", "output": "2"}, "Add 1.\n\n1", "2"),
    "Alpaca without input": ({"instruction": "q", "input": "", "output": "r"}, "q", "r"),
    "BBH": ({"input": "q", "target": "(A)"}, "q", "(A)"),
    "HotpotQA": (
        {"question": "q", "context": {"title": ["T", "U"], "sentences": [["a", "b"], ["c"]]}},
        "T\na\nb\n\nU\nc\n\nq",
        None,
    ),
    "PubMedQA": (
        {"question": "q", "context": {"contexts": ["a", "b"], "reasoning_free_pred": ["y"]}},
        "a\nb\n\nq",
        None,
    ),
    "messages": ({"messages": [USER], "choices": ["x", "y"]}, LISTED, None),
    "options that are only mentioned": (
        {"question": "x or y?", "choices": ["x", "y"]},
        "x or y?\n\nA. x\nB. y",
        None,
    ),
}
WHOLE = [
    {"prompt": "Write a story.", "story": "Once upon a time."},
    {"question": "What is it?", "text": "Q: What is it? A: This."},
    {"prompt": "[1] a b\n[2] c d\nq", "contexts": ["a b", "c d"]},
    {"prompt": "word " * 60 + "q", "context": "word " * 90},
    {"prompt": "q\n0) x\n1) y", "choices": ["x", "y"]},
    {"prompt": [USER], "context": "what a tool may find"},
    {"problem": "q", "sol1": "x", "sol2": "y", "Body": None, "body": None},
    {"question": "q (a) x (b) y", "choices": ["x", "y"]},
    {"question": "q\n1. y\n2. x\nAnswer:", "choices": ["x", "y"]},
    {"question": "q\n- x\n- y", "choices": ["x", "y"]},
    {"prompt": "Text: one  two.\nq", "context": "one two."},
    {"prompt": "3 + 4?", "a": 3, "b": 4, "answer": 7},
    {"prompt": "q", "input": "a test's input", "label": 1, "options": {"timeout": 5}},
    {"prompt": "q", "context": {"database": "d"}, "functions": ["f"], "choices": None},
    {"prompt": [USER], "context": "p", "system": "s", "reward_model": {"ground_truth": "1"}},
]


@pytest.mark.parametrize(("row", "text", "answer"), LAYOUTS.values(), ids=LAYOUTS)
def test_public_layout_is_whole_by_every_route(shown, row, text, answer):
    assert (shown(row), shown.prompt.answer) == (f"[user]{text}", answer)
    table = pd.DataFrame([row])
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    config = load_config(
        {"model.path": "a/b", "data.train": pd.read_parquet("t.parquet")}, command="sft"
    )
    for source in ("t.csv", "t.parquet", config.data.train):
        assert shown(source) == f"[user]{text}"


@pytest.mark.parametrize("row", WHOLE)
def test_nothing_is_added_to_a_whole_prompt(shown, row):
    shown(row)
    assert shown.prompt.content == next(iter(row.values()))
    assert shown.prompt.system is None


def test_passage_keeps_its_layout_and_all_of_its_json(shown):
    for passage in ("    x = 1\n    y = 2", '{"title": "Order", "total": 30}'):
        assert shown({"question": "q", "context": passage}) == f"[user]{passage}\n\nq"


def test_template_can_hand_messages_on_as_they_are(shown):
    row = {"messages": [USER], "choices": ["x", "y"]}
    assert shown(row, prompt_template="{{ messages }}") == "[user]q"


def test_call_that_the_template_drops_is_refused(shown):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {}}}]}
    with pytest.raises(DataError, match="row 1: an assistant turn calls find"):
        shown({"prompt": [USER, call, USER]}, tiny.TEMPLATE)


def test_right_answer_in_its_own_column_is_not_always_first(load):
    rows = [
        {"Question": "q", "Correct Answer": f"r{n}", "Incorrect Answer 1": f"w{n * 7}"}
        for n in range(40)
    ]
    prompts = load(rows).prompts
    assert 10 <= sum(f"A. {each.answer}" in each.content for each in prompts) <= 30
    assert all(f". {each.answer}" in each.content for each in prompts)


def test_options_as_numpy_prints_them(shown):
    assert shown({"question": "q", "choices": str(np.array(["x", "y"]))}) == f"[user]{LISTED}"


def test_prompt_key_names_the_question_and_the_rest_still_joins_it(shown):
    row = {"task": "q", "passage": "p", "choices": ["x", "y"]}
    assert shown(row, prompt_key="task") == f"[user]p\n\n{LISTED}"


def test_system_column(shown):
    row, own = {"System": "s", "prompt": "q"}, [{"role": "system", "content": "Be brief."}, USER]
    assert shown(row) == shown(row, system_prompt="other") == "[system]s</s>[user]q"
    assert shown.prompt.content == "q"
    assert shown(row, raw_text=True) == "<s>s\n\nq"
    assert shown(row, "{{ messages[-1].content }}") == "s\n\nq"
    assert shown({"system": "Be brief.", "messages": own}) == "[system]Be brief.</s>[user]q"
    assert shown({"system": "s", "messages": own}) == "[system]s\n\nBe brief.</s>[user]q"


def test_earlier_turns_of_alpaca_and_tools_of_sharegpt(shown):
    assert (
        shown({"instruction": "q", "history": [["a", "b"]]}) == "[user]a</s>[assistant]b</s>[user]q"
    )
    turns = [
        ("human", "q"),
        ("function_call", '{"name": "f", "arguments": {}}'),
        ("observation", "7"),
    ]
    older = [USER, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]
    expected = "[user]q</s>[assistant]f{}</s>[tool]7"
    assert shown({"conversations": [{"from": a, "value": b} for a, b in turns]}) == expected
    assert shown({"messages": [*older, {"role": "function", "content": "7"}]}) == expected


@pytest.mark.parametrize("arguments", [{"n": "é"}, '{"n": "é"}'])
@pytest.mark.parametrize("printing", ["| tojson", "+ ''", ""])
def test_arguments_are_json_once_under_any_template(shown, arguments, printing):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    template = TEMPLATE.replace("arguments | tojson", f"arguments {printing}")
    assert 'f{"n": "é"}</s>' in shown({"prompt": [USER, call, USER]}, template)


@pytest.mark.parametrize("word", [False, "no", "No", "off", "false", "False", 0])
def test_thinking_is_off_however_no_is_spelt(shown, word):
    assert "(no thinking)" in shown({"prompt": "q"}, template_kwargs={"enable_thinking": word})
    for row in (
        {"chat_template_kwargs": json.dumps({"enable_thinking": word})},
        {"enable_thinking": word},
    ):
        assert "(no thinking)" in shown(
            {"prompt": "q", **row}, template_kwargs={"enable_thinking": True}
        )


def test_word_that_the_template_reads_as_one_stays(shown):
    template = "{{ messages[0].content }} {{ language }} {{ mode == 'off' }} {{ budget }}"
    words = {"language": "no", "mode": "off", "budget": 0}
    assert shown({"prompt": "q"}, template, template_kwargs=words) == "q no True 0"


def test_row_cannot_set_what_belongs_to_the_tokenizer(shown):
    with pytest.raises(DataError, match=r"row 1: .*chat_template, which baton sets"):
        shown({"prompt": "q", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


CLOSES_THOUGHTS = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{{ '<think>\n\n</think>\n\n' if m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)


@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n"])
@pytest.mark.parametrize("prefill", ["<think>\n", "<think>\nFirst, ", "<think>a</think>So"])
def test_prefill_with_a_thought_stands_as_written(shown, opening, prefill):
    row = {"prompt": [USER, {"role": "assistant", "content": prefill}]}
    assert (
        shown(row, CLOSES_THOUGHTS, template_kwargs={"opening": opening}) == f"u:q</s>a:{prefill}"
    )


def test_prompt_template_gives_the_prompt_and_values_stay_text(shown):
    row = {"Topic": "{{ 7 * 7 }}", "My Hint": None, "choices": '["x", "y"]', "system": "s"}
    template = "{{ topic }}{{ row['My Hint'] }}{% for c in choices %} {{ c }}{% endfor %}\n"
    expected = "[system]s</s>[user]{{ 7 * 7 }} x y"
    assert shown(row, prompt_template=template) == expected + "\n"
    Path("p.jinja").write_text(template)
    pd.DataFrame([row]).to_csv("t.csv", index=False, sep=";")
    assert shown("t.csv", prompt_template="p.jinja") == expected


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ topik }}", DataError, "row 1: .*topik.*Did you mean topic"),
        ("{{ topic.__class__.__mro__ }}", DataError, "unsafe"),
        ("{{ tags.append(1) }}", DataError, "unsafe"),
        ("About {topic}", ConfigError, r"write \{\{ topic \}\}"),
        ("{{ topic", ConfigError, "not valid Jinja"),
        ("{{ 'same' }}", ConfigError, "names no column"),
        ("missing.jinja", ConfigError, "cannot be read"),
    ],
)
def test_bad_prompt_template_is_explained(shown, template, error, message):
    with pytest.raises(error, match=message):
        shown({"topic": "t", "tags": []}, prompt_template=template)


def test_tables_are_rows():
    import datasets
    import pyarrow

    rows = [{"prompt": "a", "answer": "007", "n": 1}, {"prompt": "b", "answer": None, "n": 2}]
    frame = pd.DataFrame(rows)
    tables = frame, frame.set_index("prompt"), pyarrow.Table.from_pylist(rows)
    for table in (*tables, datasets.Dataset.from_list(rows)):
        config = load_config({"model.path": "a/b", "data": {"train": table}}, command="sft")
        assert repr(config.data.train) == repr(rows)
    with pytest.raises(ConfigError, match="column 'n' twice"):
        load_config({"data.train": frame[["prompt", "n", "n"]]})
