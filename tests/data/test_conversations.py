import json
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from baton.config import DataConfig
from baton.data import load_conversations
from baton.errors import DataError

OPEN = "{% if add_generation_prompt %}a:{% endif %}"
GLUED = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n\n{% endfor %}" + OPEN
STRIPS_EARLIER = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}" + OPEN
)
STRIPS_ALL = STRIPS_EARLIER.replace("loop.last", "false")
OPENS_THOUGHT = STRIPS_ALL.replace("%}a:", "%}a:<think> ")
MOVES_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[{% if loop.last %}Hi. {% endif %}"
    "{{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
CALLS = (
    "{% for t in tools %}{{ t.name }};{% endfor %}{% for m in messages %}{{ m.role[0] }}:"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% else %}{{ m.content }}{% endfor %}</s>{% endfor %}" + OPEN
)


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture
def read(tokenizer):
    """Each row's sequences as text, with the loss tokens between « and »."""

    def read(source, template=tiny.TEMPLATE, limit=None, tokenizer=tokenizer, **settings):
        tokenizer.chat_template, stop_ids = template, frozenset({tokenizer.eos_token_id})
        try:
            config = DataConfig(**settings)
            rows, _ = load_conversations(source, config, tokenizer, stop_ids, limit, "data.train")
        finally:
            tokenizer.chat_template = tiny.TEMPLATE
        read.examples, texts = [e for row in rows for e in row.rollouts()[0].examples(None)], []
        for e in read.examples:
            marks = (0,) * len(e.prompt_ids) + e.response_mask
            tokens = tokenizer.convert_ids_to_tokens(e.prompt_ids + e.response_ids)
            runs = groupby(zip(tokens, marks, strict=True), lambda pair: pair[1])
            text = "".join(
                ("«{}»" if mark else "{}").format("".join(token for token, _ in run))
                for mark, run in runs
            )
            texts.append(text.replace("Ġ", " ").replace("Ċ", "\n"))
        return texts

    return read


EMPTY_THOUGHT = "u:1</s>a:<think></think>«2</s>»"
THOUGHTS = chat("1", "<think>x</think>2", "3", "<think>y</think>4")


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (tiny.TEMPLATE, chat("1", "2", "3", "4"), ["<s>u:1</s>a:«2</s>»u:3</s>a:«4</s>»"]),
        ("<s>" + tiny.TEMPLATE, chat("1", "2"), ["<s>u:1</s>a:«2</s>»"]),
        (GLUED, chat("1", "2", "3", "4"), ["u:1</s>\n\na:«2</s>»\n\nu:3</s>\n\na:«4</s>»"]),
        (GLUED, chat("1", "2</s>"), ["u:1</s>\n\na:«2</s>»"]),
        (GLUED, chat("1", "2</s>3"), ["u:1</s>\n\na:«2</s>3</s>»"]),
        *(
            (
                template,
                THOUGHTS,
                [
                    "u:1</s>a:«<think>x</think>2</s>»",
                    "u:1</s>a:2</s>u:3</s>a:«<think>y</think>4</s>»",
                ],
            )
            for template in (STRIPS_EARLIER, STRIPS_ALL)
        ),
        (OPENS_THOUGHT, THOUGHTS[:2], ["u:1</s>a:<think> «x</think>2</s>»"]),
        (OPENS_THOUGHT.replace("> {", "></think>{"), chat("1", "2"), [EMPTY_THOUGHT]),
        (MOVES_SYSTEM, chat("1", "2", "3", "4"), ["[Hi. 1]« 2</s>»", "[1] 2</s>[Hi. 3]« 4</s>»"]),
        (GLUED.replace("</s>", "<eot>"), chat("1", "2"), ["u:1<eot>\n\na:«2<eot></s>»"]),
        (GLUED, chat("1", "2", "3")[1:] + chat("", "4")[1:], ["a:2</s>\n\nu:3</s>\n\na:«4</s>»"]),
    ],
)
def test_each_turn_is_trained_in_the_context_that_it_is_sampled_in(
    read, load, template, messages, expected
):
    assert read([{"messages": messages}], template) == expected
    contexts = [
        e.prompt_ids + e.response_ids[:place]
        for e in read.examples
        for place, mark in enumerate(e.response_mask)
        if mark and not (place and e.response_mask[place - 1])
    ]
    ends = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    prompts = load([{"prompt": messages[:n]} for n in ends], tokenizer=tiny.tokenizer(template))
    assert contexts == [prompt.token_ids for prompt in prompts.prompts]


def test_reply_that_the_prompt_rules_out_is_refused(read):
    with pytest.raises(DataError, match=r"row 2: .*could not generate it.*<think>"):
        read([{"messages": THOUGHTS}, {"messages": chat("1", "2")}], OPENS_THOUGHT)


def test_open_thought_is_not_taken_for_an_empty_one(read):
    template = "{% for m in messages %}{{ '<a></think>' if loop.index is even }}{{ m.content }}"
    template += "{% endfor %}{{ '<a><think>' if add_generation_prompt else '</s>' }}"
    with pytest.raises(DataError, match="could not generate it"):
        read([{"messages": chat("1", "2")}], template)


def test_no_token_spans_the_end_of_the_prompt(read, tokenizer):
    assert read([{"prompt": "a", "response": "b"}], raw_text=True) == ["<s>a«b</s>»"]
    assert tokenizer.convert_tokens_to_ids("ab") not in read.examples[0].response_ids


@pytest.mark.parametrize(("prompt", "expected"), [("c", "▁c«b</s>»"), ("a", "▁a«b</s>»")])
def test_reply_gets_no_space_from_a_tokenizer_that_puts_one_first(read, prompt, expected):
    words = ["</s>", "▁", "a", "b", "c", "\n", "ab"]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    spacing = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    assert read([{"prompt": prompt, "response": "b"}], None, tokenizer=spacing) == [expected]


@pytest.mark.parametrize("arguments", [{"n": 1}, '{"n": 1}'])
@pytest.mark.parametrize(
    "template",
    [
        CALLS,
        CALLS.replace("{{ m.role[0] }}", "{{ (m.role + m.content)[0] }}"),
        CALLS.replace("m.tool_calls", "m.tool_calls if m.content is undefined").replace(
            "| tojson", "+ ''"
        ),
    ],
    ids=["plain", "needs content", "needs no content, and text"],
)
def test_tool_calls_are_trained_on_and_their_results_are_not(read, arguments, template):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    user, reply = chat("1", "2")
    messages = [user, call, {"role": "tool", "content": "7"}, reply]
    rows = [{"messages": messages, "tools": [{"name": "f"}]}]
    assert read(rows, template) == ['f;u:1</s>a:«f{"n": 1}</s>»t:7</s>a:«2</s>»']
    with pytest.raises(DataError, match="row 1: an assistant turn calls f"):
        read(rows)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "1", "completion": "23"}, {}),
        ({"Question": "1", "Answer": 23}, {}),
        ({"prompt": "1", "response": "23", "answer": "no"}, {}),
        ({"prompt": chat("1"), "completion": chat("", "23")[1:]}, {}),
        ({"prompt": chat("1", "2"), "completion": "3"}, {}),
        ({"prompt": chat("1", "23")}, {}),
        ({"prompt": "1", "messages": chat("1", "23"), "answer": "no"}, {}),
        ({"prompt": "1", "messages": None, "response": "23"}, {}),
        ({"messages": chat("1"), "answer": "23"}, {}),
        ({"messages": chat("1", "23", "4")}, {}),
        ({"in": "1", "out": {"text": "23"}}, {"prompt_key": "in", "answer_key": "out.text"}),
    ],
)
def test_forms_of_a_row(read, row, settings):
    assert read([row], **settings) == ["<s>u:1</s>a:«23</s>»"]


def test_every_format_gives_the_same(read, tmp_path):
    rows = [{"messages": chat("1", "2, 3")}]
    cell = json.dumps(rows[0]["messages"]).replace('"', '""')
    (tmp_path / "a.jsonl").write_text(json.dumps(rows[0]))
    (tmp_path / "b.csv").write_text(f'messages\n"{cell}"\n')
    (tmp_path / "c.csv").write_text("Problem\nprompt;response\n1;2, 3\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    assert read(f"{tmp_path}/*.*", system_prompt="0") == ["<s>s:0</s>u:1</s>a:«2, 3</s>»"] * 4


def test_turn_of_weight_0_is_context(read):
    messages = chat("1", "2", "3", "4")
    messages[1]["weight"] = 0
    assert read([{"messages": messages}]) == ["<s>u:1</s>a:2</s>u:3</s>a:«4</s>»"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("1")}, "has no assistant turn"),
        ({"prompt": "1", "response": " "}, "has no assistant turn"),
        ({"prompt": "1", "reward_model": {"ground_truth": "2"}}, "set data.answer_key"),
        ({"messages": chat("1", "")}, "assistant turn is empty"),
        ({"prompt": "1", "response": {"a": 1}}, "response holds a dict"),
    ],
)
def test_row_with_nothing_to_learn_is_named(read, row, message):
    with pytest.raises(DataError, match=f"data.train, row 2: .*{message}"):
        read([{"messages": chat("1", "2")}, row])


def test_long_rows_are_dropped_and_counted(read, caplog):
    rows = [{"messages": chat("1", "2")}, {"messages": chat("1", "23")}]
    assert len(read(rows, limit=9)) == 1
    assert "dropped 1 of 2 rows that are longer than 9 tokens" in caplog.text
    with pytest.raises(DataError, match=r"all 2 rows are longer than 8.*data.max_row_tokens"):
        read(rows, limit=8)


def test_what_is_not_trained_as_written_is_reported_once_a_row(read, caplog):
    messages = [message | {"reasoning_content": "hm"} for message in chat("1", "2", "3", "4")]
    read([{"messages": messages}], GLUED.replace("</s>", "<eot>"))
    assert "in 1 of 1 rows (first: data.train, row 1), an assistant turn's reason" in caplog.text
    assert "ends a turn with <eot>, at which sampling would not stop" in caplog.text


def shared(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": shared("1", "23")},
        {"conversations": json.dumps(shared("1", "23"))},
        {"conversations": shared("1"), "chosen": shared("", "23")[1]},
        {"instruction": "1", "input": "", "output": "23", "text": "no"},
        {"text": "1", "completion": "23"},
        {"prompt": "1", "completion": "23", "label": True},
        {"prompt": "1", "response": "23", "label": 0},
        {"prompt": "1", "chosen": "23", "rejected": "no"},
        {"prompt": "1", "chosen": "123", "rejected": "1no"},
        {"prompt": "1", "chosen": chat("1", "23")},
        {"prompt": "1", "chosen": json.dumps(chat("1", "23"))},
        {"prompt": chat("1"), "chosen": chat("1", "23")},
        {"prompt": chat("1"), "completion": chat("1", "23")},
        {"chosen": chat("1", "23"), "rejected": chat("1", "no")},
    ],
)
def test_layouts_of_public_sets(read, row):
    assert read([row]) == ["<s>u:1</s>a:«23</s>»"]


def test_chosen_may_repeat_more_or_less_than_the_prompt(read):
    system = {"role": "system", "content": "0"}
    rows = [
        {"prompt": [system, *chat("1")], "chosen": chat("1", "2")},
        {"prompt": "1", "chosen": [system, *chat("1", "2")]},
        {"prompt": "1", "system": "0", "chosen": chat("1", "2")},
    ]
    assert read(rows) == ["<s>s:0</s>u:1</s>a:«2</s>»"] * 3


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Hi", "chosen": "Hi! So?"}, {}, "u:Hi</s>a:«Hi! So?"),
        ({"prompt": "1 >", "chosen": "1 > 0"}, {}, "u:1 ></s>a:« 0"),
        ({"prompt": "2 > 3?", "completion": "false", "label": False}, {}, "u:2 > 3?</s>a:«false"),
        ({"prompt": "1", "completion": "negative", "label": 0}, {}, "u:1</s>a:«negative"),
        ({"question": "1", "article": "2"}, {"answer_key": "article"}, "u:1</s>a:«2"),
        ({"conversation": "c-17", "prompt": "1", "response": "2"}, {}, "u:1</s>a:«2"),
        ({"prompt": "1", "conversations": shared("1", "2")}, {}, "u:1</s>a:«2"),
        ({"prompt": "1", "input": "2", "output": "3"}, {}, "u:1\n\n2</s>a:«3"),
        (
            {"prompt": "1. x 2. y", "options": ["x", "y"], "response": "1"},
            {},
            "u:1. x 2. y</s>a:«1",
        ),
    ],
)
def test_reply_is_taught_as_the_row_means_it(read, row, settings, expected):
    assert read([row, row], **settings) == [f"<s>{expected}</s>»"] * 2


def test_text_beside_a_likely_reply_is_ambiguous(read):
    rows = [{"text": "1", "code": "2"}]
    with pytest.raises(DataError, match=r"data.answer_key=code .* data.prompt_key=text"):
        read(rows)
    assert read(rows, prompt_key="text") == ["<s>«1</s>»"]
    assert read(rows, answer_key="code") == ["<s>u:1</s>a:«2</s>»"]


def test_index_of_an_option_is_taught_as_its_label(read):
    rows = [{"question": "q", "choices": ["x", "y"], "answer": answer} for answer in (1, "y")]
    assert read(rows) == [f"<s>u:q\n\nA. x\nB. y</s>a:«{reply}</s>»" for reply in "By"]


@pytest.mark.parametrize("false", [False, "false", "FALSE", 0])
def test_row_marked_as_bad_is_not_learnt(read, caplog, false):
    bad = {"prompt": "1", "completion": "no", "label": false}
    assert read([bad, {"prompt": "1", "completion": "2"}]) == ["<s>u:1</s>a:«2</s>»"]
    assert "in 1 of 2 rows (first: data.train, row 1), the label is false" in caplog.text
    with pytest.raises(DataError, match="all 1 rows are marked label: false"):
        read([bad])


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"weight": 0.0}, {"loss": 0}])
@pytest.mark.parametrize("form", [chat, shared])
def test_turn_marked_without_loss_is_context(read, form, flag):
    messages = form("1", "2", "3", "4")
    messages[1] |= flag
    assert read([{"messages": messages}]) == ["<s>u:1</s>a:2</s>u:3</s>a:«4</s>»"]


def test_plain_text_is_learnt_whole_and_without_a_template(read):
    rows = [{"text": "1 2"}, {"text": " "}, {"text": "<s>1 2</s>\n"}]
    assert read(rows, system_prompt="no") == ["<s>«1 2</s>»"] * 2
    assert read(rows[:1], tokenizer=tiny.tokenizer(adds_bos=False)) == ["1« 2</s>»"]


def test_parquet_keeps_an_integer_argument_beside_another_rows_float(read, tmp_path):
    def row(kind, n):
        number = {"type": kind, "default": n}
        fields = {"n": number, "all": {"type": "array", "items": {"anyOf": [number]}}}
        call = {"function": {"name": "f", "arguments": {"n": n, "all": [n]}}}
        return {
            "messages": [*chat("1"), {"role": "assistant", "tool_calls": [call]}],
            "tools": [{"name": "f", "parameters": {"type": "object", "properties": fields}}],
        }

    rows, template = (
        [row("integer", 3), row("number", 2.5), row("number", 2.0)],
        "{{ tools }}" + CALLS,
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    texts = read(str(tmp_path / "t.parquet"), template)
    assert texts == read(rows, template)
    assert '«f{"n": 3, "all": [3]}</s>»' in texts[0]
