"""Text files as people save them give the same prompts, and broken ones are named."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baton.data import content, formats, limits
from baton.errors import DataError
from baton.support.text import decode_text

PAIRS = [('Café, or "tea"?', "007"), ("Two\nlines; one cell", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), body=PAIRS, end="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end).writerows([header, *body])
    return out.getvalue()


def pairs(prompts):
    return [(prompt.content, prompt.answer) for prompt in prompts]


SAVED = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.txt": table("\t").encode("utf-16"),
    "utf16-big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "utf32.csv": table().encode("utf-32"),
    "windows.csv": table().encode("cp1252"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "crcrlf.csv": table().replace("\n", "\r\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Sums, week 3\n\n" + table(";"),
    "title-like-a-column.csv": "Problem,\n" + table(),
    "title-with-open-quote.csv": '"Sums\n' + table(),
    "blank.csv": table(body=[(), PAIRS[0], ("", ""), (" ",), PAIRS[1], ()]),
    "case.csv": table(header=(" Question ", "ANSWER")),
    "spaced.csv": 'question, answer\n"Café, or ""tea""?", 007\n"Two\nlines; one cell", 1.50',
    "index.csv": table(
        header=("", "question", "answer"), body=[(i, *p) for i, p in enumerate(PAIRS)]
    ),
    "trailing-delimiter.csv": table(body=[(*pair, "") for pair in PAIRS]),
    "joined.csv": table(body=PAIRS[:1]) + "\ufeff" + table(body=PAIRS[1:]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "packed.csv.gz": gzip.compress(table().encode()),
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "commented.txt": "// exported today\n" + LINES.replace("}\n", "}\n  // checked, twice\n"),
    "last-commas.jsonl": LINES.replace("}", ",}"),
    "by-hand.json": '// sums\n{"data": [\n' + LINES.replace("}", ", },") + "// end\n],\n}",
    "totals.csv": table(body=[*PAIRS, ("Total", "8.5")]),
    "totals-by-id.csv": table(
        header=("id", "question", "answer"), body=[*((1, *p) for p in PAIRS), ("TOTAL:", "", "8,5")]
    ),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_prompts(load, load_file, name):
    prompts = load_file(name, SAVED[name])
    assert pairs(prompts) == PAIRS
    assert [each.token_ids for each in prompts] == [each.token_ids for each in load(ROWS).prompts]


cell = st.text(st.sampled_from("a7 ,;|\t\n\"'\\é\u2028\x85"), max_size=8)


@settings(
    derandomize=True,
    max_examples=100,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    body=st.lists(st.tuples(cell.filter(str.strip), cell), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_cells_come_back_as_typed(load_file, body, delimiter, encoding):
    saved = table(delimiter, body=body, end="\r\n").encode(encoding)
    assert pairs(load_file("t.csv", saved)) == body


ODD = [
    "∑∫√≤≥",
    "😀🎉",
    "一加一",
    "Ã©Ã¨ â€™ Â£",
    "ÃƒÂ©",
    "\x1b[0m\x01\x7f",
    "# coding: cp1252 é",
    "é",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("repeats", [1, 2000])
def test_unicode_is_read_as_written_however_odd_it_looks(caplog, encoding, repeats):
    for odd in ODD:
        assert decode_text(Path("t"), (odd * repeats).encode(encoding)) == odd * repeats
    assert not caplog.text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff`")))
def test_any_utf8_is_read_as_utf8(written):
    assert decode_text(Path("any.txt"), written.encode()) == written


@pytest.mark.parametrize("prompt", ["Café?", "Größe in m²?", "½ + ¼ = ?", "£5 or “€3”", "6÷2?"])
@pytest.mark.parametrize("above", [0, 500])
def test_windows_1252_is_read_with_a_warning_that_shows_the_text(load_file, caplog, prompt, above):
    saved = table(body=[("1+1?", "2")] * above + [(prompt, "3")]).encode("cp1252")
    assert pairs(load_file("t.csv", saved))[-1] == (prompt, "3")
    assert f"read as Windows-1252. Line {above + 2} then has" in caplog.text
    assert prompt in caplog.text


def test_a_single_column_keeps_its_commas(load_file):
    prompts = load_file("t.csv", 'Question\nAdd 1, 2; then 3\n"Add 4, 5"\nNext, problem, please\n')
    assert pairs(prompts) == [
        ("Add 1, 2; then 3", None),
        ("Add 4, 5", None),
        ("Next, problem, please", None),
    ]


def test_a_unicode_line_separator_does_not_end_a_json_line(load_file):
    prompts = load_file("t.jsonl", '{"prompt": "a\u2028b"}\n{"prompt": "c"}')
    assert [(each.content, each.origin) for each in prompts] == [
        ("a\u2028b", "t.jsonl, line 1"),
        ("c", "t.jsonl, line 2"),
    ]


def test_commas_and_slashes_inside_json_strings_stay(load_file):
    prompt = 'a = [1,] // "b",}\n// c\\'
    row = f'{{"prompt": {json.dumps(prompt)}, "answer": [1, 2,],}}'
    [read] = load_file("t.jsonl", f"// note\n{row}")
    assert (read.content, read.answer) == (prompt, [1, 2])


@pytest.mark.parametrize(
    "body", [[("Total", "3"), ("a", "1")], [("a", "1"), ("Total", "Gesamt")], [("Sum", "3")]]
)
def test_only_a_last_row_of_figures_is_taken_for_totals(load_file, body):
    assert pairs(load_file("t.csv", table(body=body))) == body


@pytest.mark.parametrize("answer", ["7,5", "1.234,50", "1.250.000", "1\xa0250", "(3)", "3-"])
def test_an_answer_in_a_regional_format_stays_and_is_reported(load_file, caplog, answer):
    body = [("a", "1,200"), ("b", "(1, 2)"), ("c", "-1.250"), ("d", answer)]
    assert pairs(load_file("t.csv", table(";", body=body))) == body
    assert f"line 5: the answer {answer!r} may be a number in a regional" in caplog.text
    assert "(1 in this file)" in caplog.text


def test_a_first_column_called_data_is_not_taken_for_a_wrapper(load_file):
    [prompt] = load_file("t.json", '{"data": [{"prompt": "inner"}], "prompt": "outer"}')
    assert prompt.content == "outer"


def test_origins_count_the_lines_that_an_editor_shows(load_file):
    prompts = load_file("t.csv", 'sep=,\nTitle\nprompt,answer\n"a\nb",1\n\nc,2\n')
    assert [each.origin for each in prompts] == ["t.csv, line 4", "t.csv, line 7"]


def test_guesses_are_reported(load_file, caplog):
    load_file("t.csv", ("Title\n" + table() + "Total,8.5").encode("cp1252"))
    assert "line 6 is a row of totals" in caplog.text
    assert "read as Windows-1252" in caplog.text
    assert "header is on line 2" in caplog.text


GOOD = '{"prompt": "a"}\n'
BROKEN = [
    ("t.csv", "prompt,answer\na,1\nb, c,2\n", "line 3: the row has 3 cell.*quotes"),
    ("t.csv", "prompt,answer\nb, c,\na,1\n", "line 2: the row has 3 cell"),
    ("t.csv", "prompt,answer,\nb, c,2\n", "line 2: the row has 3 cell"),
    ("t.csv", "prompt,answer\nsplit\nline,2\n", "line 2: the row has 1 cell"),
    ("t.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a cell opens a quote"),
    ("t.csv", 'prompt,answer\n"b,2\n"c",3\n', "line 2: a cell opens a quote"),
    ("t.csv", "prompt,answer\na,1\n ,2\n", "line 3: the prompt .* is empty"),
    ("t.csv", "prompt,answer,answer \na,1,2\n", "line 1: the column 'answer' appears 2 times"),
    ("t.csv", "prompt,answer,Answer\na,1,2\n", "line 2: .* differ only in case"),
    ("t.csv", "Title\nqestion,answer\na,1\n", "line 2: .* no prompt column.*mean qestion"),
    ("t.csv", "text,kind\na,question\nb,c\n", "line 1: there is no prompt column"),
    ("t.csv", 'messages\n"[{""role"": ""user"""\n', "line 2: .* not valid JSON"),
    ("t.csv", "prompt\né\n".encode() + b"\xe9\n", "line 3: the text is not valid UTF-8"),
    ("t.csv", "prompt,answer\nWhat is привет?,hello".encode("cp1251"), "line 2: the text is not"),
    ("t.csv", "prompt\n“a”\n".encode() + b"\xe9\n", "line 3: the text is not valid UTF-8"),
    ("t.csv", b"prompt\n" + "一加一等于几".encode("gbk"), "line 2: the text is not valid UTF-8"),
    ("t.csv", b"prompt\n" + "はい、二".encode("cp932"), "line 2: the text is not valid UTF-8"),
    ("t.csv", table().encode("utf-16-be"), "line 2: .* UTF-16 or UTF-32 with a byte-order mark"),
    ("t.csv", "prompt\na\n".encode("utf-16-le"), "line 1: .* UTF-16 without a byte-order mark"),
    ("t.csv", b"prompt\n" + "сколько".encode("cp1251"), "line 2: the text is not valid UTF-8"),
    ("t.csv", "prompt\na\0\n", "line 2: found a NUL"),
    ("t.jsonl", GOOD + '\n{"prompt": "b"\n' + GOOD, "line 3: the row is not valid JSON"),
    ("t.jsonl", "// a\n" + GOOD + '{"prompt": "b",,}', "line 3: the row is not valid JSON"),
    ("t.jsonl", GOOD + '{"answer": 1}', "line 2: there is no prompt column"),
    ("t.jsonl", GOOD + '{"prompt": null, "question": "q"}', "line 2: the prompt .* is empty"),
    ("t.jsonl", GOOD + '{"prompt": 7}', "line 2: prompt holds .*int"),
    ("t.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: .* appears 2 times"),
    ("t.jsonl", GOOD + '{"prompt": "a", "prompt ": "b"}', "line 2: .* appears 2 times"),
    ("t.jsonl", GOOD + '{"prompt": "a", "x": ["\\ud83d"]}', "line 2: .* lone surrogate"),
    ("t.jsonl", GOOD + '"text"', "line 2: a row must have named columns"),
    ("t.jsonl", GOOD + '{"x": ' + "9" * 5000 + "}", "line 2: .* too many digits"),
    ("t.jsonl", GOOD + '{"x": ' + "[" * 70 + "]" * 70 + "}", "line 2: .* more than 64 levels"),
    ("t.json", "[" * 100_000, "line 1, row 1: .* more than 64 levels"),
    ("t.json", '[{"prompt": "a"}, {"prompt": ""}]', "line 1, row 2: the prompt .* is empty"),
    ("t.json", '[\n{"prompt": "a"},\n', "line 2: the array has no closing"),
]


@pytest.mark.parametrize(("name", "data", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_row_is_named_by_file_and_line(load_file, name, data, message):
    with pytest.raises(DataError, match=f"^{name}, {message}"):
        load_file(name, data)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.xlsx", b"PK\x03\x04rest", "Save it as CSV"),
        ("t.csv.gz", gzip.compress(table().encode())[:-9], "damaged gzip"),
        ("t.parquet", b"version https://git-lfs", "cannot be read as Parquet"),
        ("t.csv", b"prompt,answer\n", "has 0 rows"),
        ("t.jsonl", b"\n", "has 0 rows"),
    ],
    ids=["workbook", "gzip", "parquet", "header only", "empty"],
)
def test_a_file_that_gives_no_rows_says_why(load_file, name, data, message):
    with pytest.raises(DataError, match=f"{name} .*{message}"):
        load_file(name, data)


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("name", "form"), [("t.csv", "prompt,x\na,%s"), ("t.jsonl", '\n{"prompt": "a", "x": "%s"}')]
)
def test_a_huge_row_is_refused_and_a_large_one_is_not(load_file, name, form):
    assert len(load_file(name, form % ("x" * 200_000))[0].columns["x"]) == 200_000
    with pytest.raises(DataError, match=r"line 2: .* more than 16,000,000 characters"):
        load_file(name, form % ("x" * (limits.MAX_ROW_CHARS + 1)))


def test_a_huge_prompt_is_refused_before_it_is_tokenised(load):
    with pytest.raises(DataError, match=r"row 1: .* more than 2,000,000 characters"):
        load([{"prompt": "x" * (content.MAX_PROMPT_CHARS + 1)}])


def test_the_file_limit_counts_unpacked_bytes(load_file, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1000)
    with pytest.raises(DataError, match="limit for one file"):
        load_file("t.csv.gz", gzip.compress(b"prompt\n" * 1000))
