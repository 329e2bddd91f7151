"""Each layout of preference rows gives the same pair."""

import csv
import json

import injection
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from baton.data import load_preferences
from baton.errors import DataError

TOKENIZER = tiny.tokenizer()


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def said(text):
    return {"role": "assistant", "content": text}


def read(source, limit=None, **settings):
    """Each row as its prompt and its two answers."""
    keys = {"model.path": "owner/model", "data.train": "rows.jsonl", "data": settings}
    config = injection.loaded_config(keys, command="dpo").data
    rows, _ = load_preferences(
        source, config, TOKENIZER, frozenset({tiny.EOS}), limit, "data.train"
    )
    pairs = [row.rollouts() for row in rows]
    assert all(chosen.prompt_ids == rejected.prompt_ids for chosen, rejected in pairs)
    return [
        tuple(map(TOKENIZER.decode, (c.prompt_ids, c.response_ids, r.response_ids)))
        for c, r in pairs
    ]


ASKED, PAIR = "The sky is?", ("<s>u:The sky is?</s>a:", "Blue.</s>", "Green.</s>")
TEXTS = {"chosen": "Blue.", "rejected": "Green."}
WHOLE = {name: chat(ASKED, text) for name, text in TEXTS.items()}
LAYOUTS = {
    "text": {"prompt": ASKED, **TEXTS},
    "messages": {"prompt": chat(ASKED), **{n: [said(t)] for n, t in TEXTS.items()}},
    "implicit": WHOLE,
    "ultrafeedback": {"prompt": ASKED, **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.5},
    "chosen again as messages": {"messages": WHOLE["chosen"], **WHOLE},
    "prompt not to the letter": {"prompt": "User: The sky  is?", **WHOLE},
    "orca": {"system": "", "question": ASKED, **TEXTS},
    "argilla": {"instruction": ASKED, "chosen_response": "Blue.", "rejected_response": "Green."},
    "repeated": {"prompt": ASKED, **{n: ASKED + t for n, t in TEXTS.items()}},
    "capitals": {"Prompt ": ASKED, "Chosen": "Blue.", "REJECTED": "Green."},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}]}
    | {name: {"from": "gpt", "value": text} for name, text in TEXTS.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["rows", "jsonl", "parquet", "csv"])
def test_layouts_give_the_same_pair(layout, form, tmp_path):
    row, path = LAYOUTS[layout], tmp_path / f"pairs.{form}"
    if form == "jsonl":
        path.write_text(json.dumps(row))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    elif form == "csv":
        with path.open("w", newline="") as file:  # as pandas writes lists
            csv.writer(file).writerows([row, row.values()])
    assert read([row] if form == "rows" else str(path)) == [PAIR]


def test_layouts_can_share_a_table(tmp_path):
    rows = [LAYOUTS["text"] | {"question": None}, {"prompt": None, "question": ASKED, **TEXTS}]
    assert read([*rows, {"prompt": None, **WHOLE}]) == [PAIR] * 3


def test_earlier_turns_are_context():
    row = {name: chat("Hi", "Hello", ASKED, text) for name, text in TEXTS.items()}
    assert read([row]) == [("<s>u:Hi</s>a:Hello</s>u:The sky is?</s>a:", *PAIR[1:])]


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("The sky is blue.", "The sky is black.", ("The sky is", " blue.", " black.")),
        ("H: Hi\n\nA: Yes", "H: Hi\n\nA: Yes sir", ("H: Hi\n\nA:", " Yes", " Yes sir")),
        ("1+1=2", "1+1=3", ("1+1=", "2", "3")),
    ],
)
def test_whole_texts_are_split_between_words_and_get_no_template(chosen, rejected, expected):
    [found] = read([{"chosen": chosen, "rejected": rejected}])
    assert found == (f"<s>{expected[0]}", f"{expected[1]}</s>", f"{expected[2]}</s>")


def test_raw_text_numbers_and_a_prompt_template():
    row = {"x": "2 + 3 =", "chosen": 5, "rejected": 0}
    assert read([row], raw_text=True, prompt_key="x") == [("<s>2 + 3 =", "5</s>", "0</s>")]
    assert read([row], prompt_template="{{ x }}?")[0][0] == "<s>u:2 + 3 =?</s>a:"


def test_answers_that_only_begin_like_the_prompt_stay_whole():
    row = {"prompt": "Hi", "chosen": "Hi! Can I help?", "rejected": "Hi there"}
    assert read([row])[0][1:] == ("Hi! Can I help?</s>", "Hi there</s>")
    row = {"prompt": "Fix the cat", "chosen": "Fix the cats", "rejected": "Fix the category"}
    assert read([row])[0][1] == "Fix the cats</s>"


@pytest.mark.parametrize("prompt", [ASKED, chat(ASKED)])
def test_a_system_prompt_is_shown_once(prompt):
    system = {"role": "system", "content": "Be kind."}
    row = {"system": "Be kind.", "prompt": prompt} | {n: [system, *c] for n, c in WHOLE.items()}
    assert read([row])[0][0] == "<s>s:Be kind.</s>u:The sky is?</s>a:"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": ASKED, "chosen": "Blue.", "rejected": None}, "an answer is empty"),
        ({"prompt": ASKED, "chosen": " ", "rejected": "Green."}, "an answer is empty"),
        (WHOLE | {"rejected": chat(ASKED, "")}, "an answer is empty"),
        (WHOLE | {"rejected": chat(ASKED)}, "an answer is empty"),
        ({"prompt": ASKED, "chosen": "Blue.", "rejected": "Blue."}, "both answers are the same"),
        ({"chosen": "So blue", "rejected": "So blue"}, "both answers are the same"),
        ({"chosen": "A: Yes", "rejected": "A: "}, "an answer is empty"),
        ({"chosen": "\n\nHuman: a b", "rejected": "\n\nHuman: a c"}, "the same prompt"),
        (WHOLE | {"rejected": [*chat(ASKED), said("Blue.") | {"model": "b"}]}, "are the same"),
        (WHOLE | {"rejected": chat("Grass?", "Green.")}, "do not answer the same prompt"),
    ],
)
def test_rows_without_a_preference_are_skipped_and_named(row, reason, caplog):
    assert read([row, LAYOUTS["text"]]) == [PAIR]
    assert reason in caplog.text
    with pytest.raises(DataError, match=f"no row can be used.*{reason}"):
        read([row])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ASKED, "chosen": "Blue."}, "no column rejected among prompt, chosen"),
        ({"prompt": ASKED, "completion": "Blue."}, "no column chosen or rejected"),
        ({"topic": ASKED, **TEXTS}, "no prompt column"),
        ({n: [said(t)] for n, t in TEXTS.items()}, "no prompt column"),
        ({"task": ASKED, "chosen": "So: 1", "rejected": "So: 2"}, "data.prompt_key=task"),
        ({"prompt": "", **TEXTS}, "prompt .* is empty"),
        ({"prompt": ASKED, "chosen": b"x", "rejected": "y"}, "holds a bytes"),
        ({"prompt": ASKED, **TEXTS, "images": ["sky.png"]}, "sky.png' is not there"),
    ],
)
def test_rows_that_cannot_be_read_are_refused(row, message):
    with pytest.raises(DataError, match=message):
        read([row])


SELECTING = [
    ({"responses": ["Blue.", "Green."], "chosen": 0, "rejected": 1}, "responses"),
    ({"responses": ["Blue.", "Green."], "chosen": 2.0, "rejected": "1e+00"}, "responses"),
    ({"responses": [said("Blue."), said("Red.")], "chosen": 1, "rejected": 0}, "responses"),
    ({"choices": ["Blue.", "Green."], "chosen": 0, "rejected": 1}, "choices"),
    ({"text_0": "Blue.", "text_1": "Red.", "chosen": 0, "rejected": 1}, "text_0 and text_1"),
    ({"Text A": "Blue.", "Text B": "Red.", "chosen": "A", "rejected": "B"}, "text a and text b"),
    ({"old": "Red.", "new": "Blue.", "chosen": "new", "rejected": "old"}, "new and old"),
]


@pytest.mark.parametrize(("cells", "named"), SELECTING)
@pytest.mark.parametrize("form", ["rows", "csv"])
def test_answers_that_select_from_other_columns_are_refused(cells, named, form, tmp_path):
    flaws = [{"chosen": "n/a"}, {"chosen": None}, {}, {}]
    rows = [{"prompt": ASKED} | cells | flaw for flaw in flaws]
    with (path := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    with pytest.raises(DataError, match=f"seem to select from {named},"):
        read([LAYOUTS["text"], *rows] if form == "rows" else str(path))


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ({"prompt": chat("1 + 1?", "2", "1 - 1?"), "chosen": 0, "rejected": 1}, {}),
        ({"samples": ["0", "1", "1"], "chosen": 0, "rejected": 1}, {}),
        ({"choices": ["3", "1", "2"], "chosen": 1, "rejected": 2}, {}),
        ({"option_a": "Blue.", "option_b": "Red.", "chosen": "A", "rejected": "B"}, {}),
        (SELECTING[4][0], {"prompt_template": "0: {{ text_0 }} 1: {{ text_1 }} Which?"}),
    ],
)
def test_short_answers_are_answers_where_they_select_nothing_hidden(cells, settings):
    [(_, *answers)] = read([{"prompt": ASKED} | cells], **settings)
    assert answers == [f"{cells[name]}</s>" for name in TEXTS]


def test_one_row_whose_numbers_would_fit_a_list_does_not_decide():
    rows = [{"prompt": "?", "tags": ["sum", "easy"], "chosen": n, "rejected": 0} for n in (1, 7)]
    assert [pair[1] for pair in read(rows)] == ["1</s>", "7</s>"]


def test_a_pair_is_dropped_whole_if_either_answer_is_too_long():
    assert read([LAYOUTS["text"], LAYOUTS["text"] | {"rejected": "x" * 50}], limit=40) == [PAIR]
