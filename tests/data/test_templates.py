import logging
from pathlib import Path

import pytest
import tiny
from tokenizers import processors

from baton.errors import ConfigError, DataError

ROWS = [{"prompt": "q"}]
USER = {"role": "user", "content": "q"}
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.TEMPLATE


@pytest.fixture
def shown(load):
    """Return the text that the model sees for each row."""

    def shown(rows, tokenizer=None, **settings):
        tokenizer = tokenizer or tiny.tokenizer()
        prompts = load(rows, tokenizer=tokenizer, **settings).prompts
        return [tokenizer.decode(prompt.token_ids) for prompt in prompts]

    return shown


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_has_the_template_s_bos_and_no_other(shown, adds_bos):
    rows = [{"prompt": "q"}, {"prompt": [USER]}]
    assert shown(rows, tiny.tokenizer(adds_bos=adds_bos)) == ["<s>u:q</s>a:"] * 2


@pytest.mark.parametrize(("adds_bos", "expected"), [(True, "<s>q"), (False, "q")])
def test_raw_text_has_the_tokenizer_s_bos_once(shown, adds_bos, expected):
    rows = [{"prompt": "q"}, {"prompt": "<s>q"}]
    assert shown(rows, tiny.tokenizer(None, adds_bos)) == [expected, "<s>q"]


def test_raw_text_is_not_closed_with_eos(shown):
    tokenizer = tiny.tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    assert shown(ROWS, tokenizer) == ["<s>q"]


def test_without_a_template_strings_are_raw_and_messages_are_refused(shown, caplog):
    caplog.set_level(logging.INFO, "baton")
    assert shown(ROWS * 2, tiny.tokenizer(None)) == ["<s>q"] * 2
    assert [record.levelname for record in caplog.records] == ["INFO"]
    with pytest.raises(DataError, match=r"row 1: .*data\.chat_template"):
        shown([{"prompt": [USER]}], tiny.tokenizer(None))


def test_raw_text_can_be_forced(shown):
    assert shown(ROWS, raw_text=True, system_prompt="S") == ["<s>S\n\nq"]
    with pytest.raises(DataError, match=r"data\.raw_text=false"):
        shown([{"prompt": [USER]}], raw_text=True)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "S\n\nq"),
        ("{{ raise_exception('No system.') if messages[0].role == 'system' }}", "S\n\nq"),
        ("{{ messages[0].content + mark }}", "S!q"),  # it fails without the row's variable
    ],
)
def test_a_template_without_a_system_role_still_shows_the_prompt(shown, before, expected):
    rows = [{"prompt": "q", "chat_template_kwargs": {"mark": "!"} if "mark" in before else {}}]
    template = before + "{{ messages[-1].content }}"
    assert shown(rows, system_prompt="S", chat_template=template) == [expected]


def test_the_system_prompt_comes_first_unless_the_row_has_its_own(load, shown, caplog):
    rows = [*ROWS, {"prompt": [{"role": "system", "content": "own"}, USER]}]
    assert shown(rows, system_prompt="S") == ["<s>s:S</s>u:q</s>a:", "<s>s:own</s>u:q</s>a:"]
    assert "in 1 of 2 rows (first: data.train, row 2), the row's own system" in caplog.text
    assert load([{"prompt": [USER]}], system_prompt="S").prompts[0].content == [USER]


@pytest.mark.parametrize("in_file", [True, False])
def test_a_given_template_is_used_and_exported(shown, in_file):
    template, tokenizer = "Q: {{ messages[0].content }}\nA:", tiny.tokenizer()
    Path("t.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    setting = "t.jinja" if in_file else template
    assert shown(ROWS, tokenizer, chat_template=setting) == ["Q: q\nA:"]
    tokenizer.save_pretrained("out")
    assert type(tokenizer).from_pretrained("out").chat_template == template


def test_filter_training_and_validation_use_the_same_template_settings(load, caplog):
    tokenizer = tiny.tokenizer(tiny.TEMPLATE + "{% if think %}hmm{% endif %}")
    expected = tuple(tokenizer.encode("u:q</s>a:hmm"))
    settings = {"tokenizer": tokenizer, "template_kwargs": {"think": True}}
    for key in ("data.train", "data.val"):
        [prompt] = load(ROWS, key=key, max_tokens=len(expected), **settings).prompts
        assert prompt.token_ids == expected
    assert not caplog.records
    with pytest.raises(DataError, match="longer than"):
        load(ROWS, max_tokens=len(expected) - 1, **settings)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({}, {"template_kwargs": {"bos_tokn": ""}}, "Did you mean bos_token?"),
        ({}, {"raw_text": True, "template_kwargs": {"x": 1}}, "data.template_kwargs"),
        ({}, {"raw_text": True, "chat_template": tiny.TEMPLATE}, "data.chat_template"),
        ({"tools": [{"name": "t"}]}, {}, "does not read them"),
        ({"tools": [{"name": "t"}]}, {"raw_text": True}, "raw text"),
    ],
)
def test_a_setting_without_effect_is_reported(shown, caplog, row, settings, message):
    shown([{"prompt": "q", **row}], **settings)
    [warning] = caplog.messages
    assert "no effect" in warning
    assert message in warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "missing.jinja"}, "cannot be read as a file"),
        ({"chat_template": "{% for m in messages %}"}, "not valid Jinja at line 1"),
        ({"chat_template": "{{ messages[0].text }}:"}, "leaves out the user's message"),
        ({"template_kwargs": {"truncation": True}}, "baton sets itself"),
    ],
)
def test_a_bad_template_setting_stops_the_load(shown, settings, message):
    with pytest.raises(ConfigError, match=message):
        shown(ROWS, **settings)


def test_a_template_that_raises_names_the_row(shown):
    template = "{% if messages[1] %}{{ raise_exception('one turn only') }}{% endif %}"
    with pytest.raises(DataError, match=r"data\.train, row 3: .*one turn only"):
        shown([*ROWS, *ROWS, {"prompt": [USER, USER]}], chat_template=template + tiny.TEMPLATE)


def test_each_row_is_shown_its_own_tools(shown):
    rows = [{"prompt": "q", "tools": tools} for tools in ([{"n": 1}], '[{"n": 2}]', "", None)]
    plain = "<s>u:q</s>a:"
    expected = ['[{"n": 1}]' + plain, '[{"n": 2}]' + plain, plain, plain]
    assert shown(rows, chat_template=WITH_TOOLS) == expected


def test_long_prompts_are_dropped_and_counted_never_cut(load, caplog):
    rows = [*ROWS, {"prompt": "q", "tools": [{"n": 1}]}, {"prompt": "qq"}, *ROWS]
    tokenizer = tiny.tokenizer(WITH_TOOLS)
    tokenizer.backend_tokenizer.enable_truncation(3)  # some tokenizer files are saved so
    loaded = load(rows, tokenizer=tokenizer, max_tokens=7)
    assert loaded.dropped == 2
    kept = [(prompt.index, tokenizer.decode(prompt.token_ids)) for prompt in loaded.prompts]
    assert kept == [(0, "<s>u:q</s>a:"), (3, "<s>u:q</s>a:")]
    [warning] = caplog.messages
    for part in ("2 of 4", "7 tokens", "data.train, row 2", "data.max_prompt_tokens"):
        assert part in warning


def test_no_prompts_is_an_error_with_the_counts(load):
    with pytest.raises(DataError, match=r"data\.val has 0 rows"):
        load([], key="data.val")
    with pytest.raises(DataError, match=r"all 3 prompts are longer than 6 .* shortest has 7"):
        load(ROWS * 3, max_tokens=6)


def test_rows_keep_their_own_ids_across_batches(shown):
    rows = [{"prompt": str(number)} for number in range(1100)]
    assert shown(rows) == [f"<s>u:{number}</s>a:" for number in range(1100)]
