"""Calls are read as each model writes them, and nothing that it writes raises."""

import asyncio
import functools
import importlib.util
import json
from pathlib import Path

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.errors import AgentError, ConfigError
from baton.tools.formats import FORMATS
from baton.tools.parser import ToolParser

from .rig import box, row


def find(code: str, limit: int = 1, exact: bool = False, tags: list[str] | None = None):
    """Find a place.

    Args:
        code: Its postal code.
    """


with box(find) as toolbox:
    SCHEMAS = toolbox.schemas_for({})
CALL = {"name": "find", "arguments": {"code": "750", "limit": 2}}
JSON = '{"code": "750", "limit": 2}'
XML = "<function=find>\n<parameter=code>\n750\n</parameter>\n<parameter=limit>\n2\n</parameter>\n</function>"  # noqa: E501
DEEPSEEK = str.maketrans({"@": "\uff5ctool\u2581", "#": "\uff5c", "_": "\u2581"})
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n{XML}\n</tool_call>",
    "seed": f"<seed:tool_call>\n{XML}\n</seed:tool_call>",
    "glm": "<tool_call>find\n<arg_key>code</arg_key>\n<arg_value>750</arg_value>\n"
    "<arg_key>limit</arg_key><arg_value>2</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="find">\n<parameter name="code">750</parameter>\n'
    '<parameter name="limit">2</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek_v4": '<@tool_calls>\n<@invoke name="find">\n'
    '<@parameter name="code" string="true">750</@parameter>\n'
    '<@parameter name="limit" string="false">2</@parameter>\n'
    "</@invoke>\n</@tool_calls>".replace("@", "\uff5cDSML\uff5c"),
    "deepseek_v3": f"<@calls_begin#><@call_begin#>find<@sep#>{JSON}<@call_end#>".translate(
        DEEPSEEK
    ),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
    "lfm2": "<|tool_call_start|>[find(code='750', limit=2)]<|tool_call_end|>",
    "nemotron": f'<TOOLCALL>[{{"name": "find", "arguments": {JSON}}}]</TOOLCALL>',
    "gemma4": '<|tool_call>call:find{code:<|"|>750<|"|>,limit:2}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{JSON}",
    "mistral": f"[TOOL_CALLS]find[ARGS]{JSON}",
    "llama3_json": f'{{"name": "find", "parameters": {JSON}}}',
}
RESPONSE_TEMPLATE = {
    "start_anchor": "</s>a:",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\w+) ",
            "close": "<eot>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}
TOKENIZER = tiny.tokenizer()


@functools.cache
def parser_of(format):
    if format != "response_template":
        return ToolParser(TOKENIZER, format)
    tokenizer = tiny.tokenizer()
    tokenizer.response_template = RESPONSE_TEMPLATE
    return ToolParser(tokenizer, "auto")


def parse(parser, text, context="u:Hi</s>a:", schemas=SCHEMAS, end="<eot>"):
    parser = parser_of(parser) if isinstance(parser, str) else parser
    ids = functools.partial(TOKENIZER.encode, add_special_tokens=False)
    return parser.parse(
        text,
        token_ids=ids(text + end),
        context_ids=ids(context),
        schemas=schemas,
        call_prefix="t1_",
    )


def calls(*args, **kwargs):
    return [call["function"] for call in parse(*args, **kwargs).get("tool_calls", [])]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format):
    ids = ["functions.find:0"] * 2 if format == "kimi" else ["t1_0", "t1_1"]
    call = {"id": ids[0], "type": "function", "function": CALL}
    assert parse(format, WRITTEN[format]) == {
        "role": "assistant",
        "content": "",
        "tool_calls": [call],
    }
    assert parse(format, " It is 4.\n") == {"role": "assistant", "content": " It is 4.\n"}
    assert [call["name"] for call in calls(format, WRITTEN[format][:-3])] == ["malformed_call"]
    if format not in ("gpt-oss", "llama3_json"):
        message = parse(format, f"Let me see.\n{WRITTEN[format]}\n{WRITTEN[format]}")
        assert message["content"] == "Let me see."
        assert message["tool_calls"] == [call, call | {"id": ids[1]}]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "{'name': 'find'}",
            "it is not valid JSON (Expecting property name enclosed in double quotes)",
        ),
        ("[1]", 'it has no "name"'),
        ('{"name": "find", "args": {}}', 'it has no "arguments"'),
        ('{"name": "find", "arguments": [1]}', "its arguments are not a JSON object"),
        ('{"name": "find", "arguments": {"a": NaN}}', "it holds a value that is not valid JSON"),
        (
            '{"name": "find", "arguments": {"a": "\\ud83d"}}',
            "it holds a value that is not valid JSON",
        ),
        (
            '{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}",
            "its arguments are nested too deeply",
        ),
        ('{"a":' * 2000, "it is not valid JSON"),
    ],
    ids=range(8),
)
def test_malformed_call_becomes_an_observation_beside_a_good_one(body, reason):
    async def run():
        async with toolbox.runner(row()) as runner:
            return [reply["content"] for reply in await runner.call(message)]

    message = parse("hermes", f"<tool_call>{body}</tool_call>{WRITTEN['hermes']}")
    assert message["tool_calls"][0]["function"]["arguments"] == {"text": body, "error": reason}
    with box(find) as toolbox:
        assert asyncio.run(run()) == [f"Error: the call could not be read: {reason}.", ""]


def test_marks_in_a_string_belong_to_it():
    call = {"name": "find", "arguments": {"code": "</tool_call><tool_call>"}}
    assert calls("hermes", f"<tool_call>{json.dumps(call)}</tool_call>") == [call]


def test_call_in_finished_reasoning_is_not_made():
    call = WRITTEN["hermes"]
    thought = f"Maybe {call}?</think>"
    assert parse("hermes", f"<think>{thought}No.")["content"] == f"<think>{thought}No."
    assert calls("hermes", thought + call, context="a:<think>\n") == [CALL]
    assert calls("hermes", thought + call) == [CALL, CALL]


def test_tagged_values_follow_the_schema():
    def arguments(**values):
        tags = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in values.items())
        text = f"<tool_call><function=find>\n{tags}</function></tool_call>"
        return calls("qwen3_coder", text)[0]["arguments"]

    assert arguments(code="  if x:\n    y\n") == {"code": "  if x:\n    y\n"}
    assert arguments(code="null", tags="None") == {"code": "null", "tags": None}
    assert arguments(exact="False", tags="['a']") == {"exact": False, "tags": ["a"]}
    assert arguments(limit="two") == {"limit": "two"}
    lost = WRITTEN["qwen3_coder"].replace("<parameter=limit>", "<limit>")
    assert calls("qwen3_coder", lost)[0]["name"] == "malformed_call"


def test_llamas_answer_in_json_is_no_call():
    assert calls("llama3_json", '{"name": "Ada", "born": 1815}') == []
    assert calls("llama3_json", WRITTEN["llama3_json"], schemas=[]) == []
    assert calls("llama3_json", "<|python_tag|>" + WRITTEN["llama3_json"]) == [CALL]


def test_gpt_oss_channels_are_kept_apart():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer = parse("gpt-oss", f"{thought}<|channel|>final<|message|>4")
    assert answer == {"role": "assistant", "content": "4", "thinking": "Hm."}
    assert calls("gpt-oss", thought + WRITTEN["gpt-oss"]) == [CALL]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gpt-oss", f" to=functions.find<|channel|>commentary json<|message|>{JSON}"),
        ("gpt-oss", f" to=functions.find<|channel|>commentary<|constrain|>json<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>commentary to=functions.find<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>analysis to=functions.find code<|message|>{JSON}<|end|>"),
        ("mistral", f"[TOOL_CALLS]find[CALL_ID]abcdefgh1[ARGS]{JSON}"),
        ("mistral", f"[TOOL_CALLS] [{json.dumps(CALL)}]"),
        ("lfm2", f"<|tool_call_start|>[{json.dumps(CALL)}]<|tool_call_end|>"),
        (
            "deepseek_v3",
            f"<@call_begin#>function<@sep#>find\n```json\n{JSON}\n```<@call_end#>".translate(
                DEEPSEEK
            ),
        ),
    ],
)
def test_other_spellings_of_a_call(format, text):
    assert calls(format, text) == [CALL]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gpt-oss", f"{WRITTEN['gpt-oss']}<|end|><|start|>assistant{WRITTEN['gpt-oss']}"),
        ("gpt-oss", f"{WRITTEN['gpt-oss']}<|end|><|start|>assistant<|channel|>final<|message|>4"),
        ("gpt-oss", "<|channel|>commentary to=functions.find"),
        ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)"),
        ("kimi", WRITTEN["kimi"].replace("functions.find:0", "call_0")),
        ("kimi", WRITTEN["kimi"].replace("<|tool_call_begin|>", "")),
        ("lfm2", WRITTEN["lfm2"].replace("code=", "")),
        ("lfm2", WRITTEN["lfm2"].replace("2", "len('a')")),
        ("lfm2", WRITTEN["lfm2"].replace("2", "two")),
        ("nemotron", "<TOOLCALL>[]</TOOLCALL>"),
    ],
)
def test_broken_call_is_noticed(format, text):
    assert [call["name"] for call in calls(format, text)] == ["malformed_call"]


def test_pythonic_calls_take_json_and_any_name():
    text = '<|tool_call_start|>[a-b-c(x={"y": [true, null]}, z=False), d.e()]<|tool_call_end|>'
    assert calls("lfm2", text) == [
        {"name": "a-b-c", "arguments": {"x": {"y": [True, None]}, "z": False}},
        {"name": "d.e", "arguments": {}},
    ]


def test_models_own_id_is_kept_only_where_its_template_takes_it():
    def id_of(format, text):
        return parse(format, text)["tool_calls"][0]["id"]

    assert id_of("mistral", "[TOOL_CALLS]find[CALL_ID]abcdefgh1[ARGS]{}") == "abcdefgh1"
    assert id_of("mistral", "[TOOL_CALLS]find[CALL_ID]short[ARGS]{}") == "t1_0"
    assert id_of("hermes", '<tool_call>{"name": "find", "id": "abcdefgh1"}</tool_call>') == "t1_0"


@pytest.mark.parametrize(
    ("format", "mark"),
    [
        ("gpt-oss", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("kimi", "<|tool_call_end|>"),
        ("nemotron", "</TOOLCALL>"),
        ("deepseek_v3", "<@call_end#>".translate(DEEPSEEK)),
    ],
)
def test_marks_in_json_belong_to_it_in_other_formats(format, mark):
    [call] = calls(format, WRITTEN[format].replace("750", mark))
    assert call["arguments"] == {"code": mark, "limit": 2}


PIECES = sorted(
    {
        text[n : n + size]
        for text in WRITTEN.values()
        for size in (12, 40)
        for n in range(0, len(text), 6)
    }
)


@settings(max_examples=60)
@given(
    st.sampled_from([*WRITTEN.values(), f"CALL find {JSON}"]),
    st.integers(0, 200),
    st.integers(0, 12),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=4).map("".join),
)
def test_no_damage_raises(text, start, lost, added):
    for format in [*FORMATS, "response_template"]:
        start %= len(text)
        message = parse(format, text[:start] + added + text[start + lost :])
        json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
        assert isinstance(message["content"], str) and message.get("tool_calls") != []
        for call in message.get("tool_calls", []):
            assert isinstance(call["function"]["arguments"], dict)


def test_tokenizers_own_response_template_comes_first():
    context = "u:" + "long " * 50 + "</s>a:<think>"
    message = parse("response_template", f"Hm.</think>CALL find {JSON}", context)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "")
    assert message["tool_calls"] == [{"id": "t1_0", "type": "function", "function": CALL}]
    assert parse("response_template", "It is 4.") == {"role": "assistant", "content": "It is 4."}
    assert parse("response_template", "4", context="no chat")["content"] == "4"
    assert parse("response_template", "4", end="STOP")["content"] == "4"
    assert calls("response_template", "CALL find {oops")[0]["name"] == "malformed_call"


def template_writing(call):
    return (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        f"{{% set f = c.function %}}{call}{{% endfor %}}{{{{ eos_token }}}}{{% endfor %}}"
    )


def test_format_is_found_from_the_chat_template(caplog):
    glm = "<tool_call>{{ f.name }}<arg_key>city</arg_key><arg_value>{{ f.arguments.city }}</arg_value></tool_call>"  # noqa: E501
    mistral = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ '' + f.arguments }}"  # takes only JSON text
    # This one prints a dict too, but in Python's notation.
    hermes = '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments }} }</tool_call>'
    for template, format in [
        (template_writing(hermes), "hermes"),
        (template_writing(glm), "glm"),
        (template_writing(mistral), "mistral"),
        (tiny.TEMPLATE, "hermes"),
        (None, "hermes"),
    ]:
        assert calls(ToolParser(tiny.tokenizer(template), "auto"), WRITTEN[format]) == [CALL]
    assert not caplog.text
    unknown = ToolParser(
        tiny.tokenizer(template_writing("{{ f.name }}({{ f.arguments }})")), "auto"
    )
    assert calls(unknown, WRITTEN["hermes"]) == calls(unknown, WRITTEN["hermes"]) == [CALL]
    assert caplog.text.count("no format that baton reads") == 1


def test_users_format(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def react(text):\n"
        "    said, found, action = text.partition('Action: ')\n"
        "    if not found:\n"
        "        return {'content': text}\n"
        "    name, code = action.split()\n"
        "    call = {'name': name, 'arguments': {'code': code}}\n"
        "    return {'content': said, 'tool_calls': [call]}\n"
        "def wrong(text): return text\n"
        "def greedy(txt): ...\n"
    )
    react = f"{tmp_path}/mine.py:react"
    assert calls(react, "So. Action: find 750") == [{"name": "find", "arguments": {"code": "750"}}]
    assert parse(react, "4") == {"role": "assistant", "content": "4"}
    assert calls(react, "Action: find")[0]["name"] == "malformed_call"
    with pytest.raises(AgentError, match="must give a dict"):
        parse(f"{tmp_path}/mine.py:wrong", "4")
    with pytest.raises(ConfigError, match="takes txt"):
        ToolParser(TOKENIZER, f"{tmp_path}/mine.py:greedy")
    with pytest.raises(ConfigError, match="Did you mean hermes"):
        ToolParser(TOKENIZER, "hermez")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_coder", "qwen3_coder"),
        ("qwen3_coder_v2", "qwen3_coder"),
        ("qwen3_5_think", "qwen3_coder"),
        ("nemotron_3_nano", "qwen3_coder"),
        ("glm4moe", "glm"),
        ("glm5", "glm"),
        ("deepseekv4_1_flash", "deepseek_v4"),
        ("lfm2_v2", "lfm2"),
        ("gemma4", "gemma4"),
        ("gptoss", "gpt-oss"),
        ("mistral_medium_3_5", "mistral"),
        ("llama3_1", "llama3_json"),
        ("llama3_2", "llama3_json"),
    ],
)
def test_real_templates_calls_are_read_back(name, format):
    """TRL ships the models' templates. A malformed call must pass through them too."""
    spec = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    template = (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(template)
    parser = ToolParser(tokenizer, "auto")
    assert parser.format == format
    arguments = {"code": '007\n  "é", {a: 1}', "limit": 2, "exact": True, "tags": ["a", "b"]}
    for call in ({"name": "find", "arguments": arguments}, *calls("hermes", "<tool_call>{")):
        message = {"role": "assistant", "content": ""}
        message["tool_calls"] = [{"id": "c0", "type": "function", "function": call}]
        chat = [{"role": "user", "content": "QUESTION"}, message]
        whole = tokenizer.apply_chat_template(chat, tools=SCHEMAS, tokenize=False)
        text = whole.rpartition("QUESTION")[2].rpartition("<|end_header_id|>")[2]
        assert calls(parser, text.removesuffix("<|eot_id|>").removesuffix("</s>")) == [call]
