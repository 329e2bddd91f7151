"""Under each family's template, an episode's tokens are those that the template would print."""

from itertools import compress

import pytest
from chat_models import ChatModel, from_trl

from baton.config import DataConfig
from baton.data import load_conversations
from baton.support.template_date import at_date


def deepseek(text):
    return text.translate(str.maketrans({"|": "\uff5c", "_": "\u2581"}))


JSON = '{"a": 3, "b": 4}'
HERMES = f'<tool_call>\n{{"name": "add", "arguments": {JSON}}}\n</tool_call>'
XML = "<function=add>\n<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n</parameter>\n</function>"
CODER = f"<tool_call>\n{XML}\n</tool_call>"
GLM = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in ("a3", "b4"))
LFM = "<|tool_call_start|>[add(a=3, b=4)]<|tool_call_end|>"
SECTION = "<|tool_calls_begin|><|tool_call_begin|>{}<|tool_call_end|><|tool_calls_end|>"
V3 = deepseek(SECTION.format(f"function<|tool_sep|>add\n```json\n{JSON}\n```"))
V31 = deepseek(SECTION.format(f"add<|tool_sep|>{JSON}"))
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>"
)
CHATML, SENTENCE = ["<|im_end|>"], [deepseek("<|end_of_sentence|>")]
THOUGHT, OPENED = "<think>9</think>", "9\n</think>\n\n"


def template(call, result, opening="", around=("", "")):
    """A short one, for a family whose own TRL does not ship."""
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}<s>{{ m.role }}\n"
        f"{{% if m.role == 'tool' %}}{result}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{around[0]}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% endfor %}}{around[1]}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>assistant\n{opening}{{% endif %}}"
    )


OWN = {
    "kimi": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
        "<|tool_call_end|>",
        "## Return of {{ m.tool_call_id }}\n",
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "nemotron": template("{{ f | tojson }}", "", "<think>\n", ("<TOOLCALL>[", "]</TOOLCALL>")),
    "mistral_3_2": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        "[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]",
    ),
    "seed": template(
        "<seed:tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></seed:tool_call>",
        "",
        "<seed:think><seed:cot_budget_reflect>",
    ),
}
# The stop tokens, of which the last follows a call; a thought; a call; the template's variables.
FAMILIES = {
    "kimi": (["</s>"], THOUGHT, KIMI, {}),
    "nemotron": (
        ["</s>"],
        OPENED,
        f'<TOOLCALL>[{{"name": "add", "arguments": {JSON}}}]</TOOLCALL>',
        {},
    ),
    "mistral_3_2": (
        ["</s>"],
        "[THINK]9[/THINK]",
        f"[TOOL_CALLS]add[CALL_ID]abcdefgh1[ARGS]{JSON}",
        {},
    ),
    "seed": (["</s>"], "9</seed:think>", f"<seed:tool_call>{XML}</seed:tool_call>", {}),
    "qwen3_5_think": (CHATML, OPENED, CODER, {}),
    "qwen3_5_nothink": (CHATML, OPENED, CODER, {"enable_thinking": True}),
    "qwen3_instruct_2507": (CHATML, "", HERMES, {}),  # Qwen3-Next's
    "qwen3_thinking_2507": (CHATML, OPENED, HERMES, {}),
    "nemotron_3_nano": (CHATML, OPENED, CODER + "\n", {}),
    "lfm2": (CHATML, "", LFM, {}),
    "lfm2_v2": (CHATML, "", LFM, {}),
    "lfm2_2_5_v2": (CHATML, THOUGHT, LFM, {}),
    "deepseekv3": (SENTENCE, OPENED, V3, {}),
    "deepseekv3_v2": (SENTENCE, THOUGHT, V3, {}),
    "deepseekv3_v3": (SENTENCE, "", V3, {}),
    "deepseekv3_v4": (SENTENCE, "", V3, {}),
    "deepseekv3_v5": (SENTENCE, "", V31, {}),
    "deepseekv3_v6": (SENTENCE, OPENED, V31, {"thinking": True}),
    "glm4moe": (
        ["<|user|>", "<|observation|>"],
        f"\n{THOUGHT}\n",
        f"<tool_call>add\n{GLM}</tool_call>",
        {},
    ),
    "gemma4": (
        ["<turn|>", "<|tool_response>"],
        "<|channel>thought\n9\n<channel|>",
        "<|tool_call>call:add{a:3,b:4}<tool_call|>",
        {"enable_thinking": True},
    ),
    "mistral_medium_3_5": (["</s>"], "[THINK]9[/THINK]", f"[TOOL_CALLS]add[ARGS]{JSON}", {}),
}


def add(a: int, b: int) -> int:
    return 70700 + a + b


async def agent(chat):
    await chat.generate()
    await chat.call_tools()
    await chat.generate()
    chat.add({"role": "user", "content": "Again"})
    await chat.generate()


@pytest.mark.parametrize(
    "name", [n if n in OWN else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES]
)
def test_episode_with_a_thought_a_call_and_a_second_question(tmp_path, name):
    stops, thought, call, variables = FAMILIES[name]
    marks = ["<|tool_call_start|>"] * name.startswith("lfm2")
    model = ChatModel(tmp_path, OWN.get(name) or from_trl(name), stops, marks)
    turns = [thought + call + stops[-1], "Sum." + stops[0], thought + "7" + stops[0]]
    settings = {"data.template_kwargs": variables}
    rollout = model.play(turns, settings | {"tools.use": add, "rollout.agent": agent})
    called, result, answer, again, _ = rollout.messages
    [made] = called["tool_calls"]
    assert made["function"] == {"name": "add", "arguments": {"a": 3, "b": 4}}
    assert (result["content"], rollout.reply, rollout.restarts) == ("70707", "7", ())

    def printed(*messages):
        chat = [{"role": "user", "content": "Hi"}, *messages]
        how = {
            "tokenize": False,
            "add_generation_prompt": True,
            **variables,
            "chat_template": at_date(model.tokenizer.chat_template),
        }
        return model.tokenizer.apply_chat_template(chat, tools=rollout.prompt.tools, **how)

    if name.startswith("deepseek"):  # these take only JSON text
        made = made | {"function": {"name": "add", "arguments": JSON}}
    content = call if name in ("lfm2", "deepseekv3_v3") else ""  # which print no calls
    called = {"role": "assistant", "content": content, "tool_calls": [made]}
    first, second, third = model.contexts
    assert first == printed()
    joined = second.removeprefix(first + thought + call[:-12])
    assert "70707" in joined
    assert printed(called, result).endswith(joined)
    assert printed(called, result, answer, again).endswith(third.removeprefix(second))
    if thought:
        cut = len(model.tokenizer.encode(thought.partition("9")[0] + "9", add_special_tokens=False))
        assert model.play(turns, settings | {"rollout.max_response_tokens": cut}).reply == ""


HEADERS = (
    "{% for m in messages %}{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, "
    "'<|assistant|>') }}{{ m.content }}{{ (m.tool_calls or []) | map('tojson') | join }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.mark.parametrize("name", ["own", pytest.param("glm4moe", marks=pytest.mark.slow)])
def test_sft_ends_a_turn_with_the_next_header_where_that_stops_sampling(tmp_path, name, caplog):
    stops = ["</s>", "<|user|>", "<|observation|>"]
    model = ChatModel(tmp_path, HEADERS if name == "own" else from_trl(name), stops)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 3}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "3"},
    ]
    given = DataConfig(), model.tokenizer, model.stop_ids, None, "data.train"
    [row], _ = load_conversations([{"messages": messages}], *given)
    [rollout] = row.rollouts()
    trained = compress(rollout.response_ids, rollout.response_mask)
    assert model.text(t for t in trained if t in model.stop_ids) == "<|observation|><|user|>"
    assert not (rollout.restarts or caplog.records)
