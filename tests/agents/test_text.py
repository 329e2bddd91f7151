"""A reward gets the text that the model wrote, and its reply apart from its reasoning."""

import pytest
import scripted
import tiny
from scripted import Script
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

OPENS_THOUGHT = tiny.TEMPLATE.replace("%}a:", "%}a:<think>\n")
ROW = {"prompt": "Hi", "answer": "7"}


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's: it puts a space before a text, drops it when decoding, and has byte tokens."""
    words = ["<pad>", "<s>", "</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer, folder = (
        PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"),
        tmp_path_factory.mktemp("model"),
    )
    tiny.model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), lambda text: [*tokenizer.encode(text)[1:], tiny.EOS]


@pytest.mark.parametrize("prompt", ["def f():\n", "é"])
@pytest.mark.parametrize("written", ["    return 1", "\n日本 a"])
@pytest.mark.parametrize("piece", [None, 1, 2])
def test_text_in_pieces_is_the_whole(sentencepiece, prompt, written, piece):
    (path, encode), said = sentencepiece, []

    async def agent(chat):
        while (reply := await chat.generate(piece)).stop_reason == "length":
            said.append(reply.text)
        said.append(reply.text)

    settings = {"data.train": [ROW | {"prompt": prompt}], "data.chat_template": None}
    settings |= {"rollout.agent": agent, "rollout.max_turns": 20} if piece else {}
    [rollout] = scripted.play(path, Script(encode(written)), settings)
    assert rollout.response == written
    assert "".join(said) == (written if piece else "")


@pytest.mark.parametrize(
    ("written", "reply", "score"),
    [("So \\boxed{7}.</s>", "", 0), ("\\boxed{7}. And", "", 0), ("5?</think>7</s>", "7", 1)],
)
@pytest.mark.parametrize("opener", ["template", "prefill"])
def test_thought_that_the_prompt_opens_is_no_answer(play, opener, written, reply, score):
    prefilled = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>Well, "},
    ]
    settings = {
        "template": {"data.chat_template": OPENS_THOUGHT},
        "prefill": {"data.train": [ROW | {"prompt": prefilled}]},
    }[opener] | {"reward.function": "gsm8k"}
    limit = {"rollout.max_response_tokens": len(scripted.ids(written))}
    [rollout] = play(Script(written), settings | limit)
    assert (rollout.response, rollout.reply) == (written.removesuffix("</s>"), reply)
    assert rollout.score.value == score


def test_instruction_that_names_the_mark_opens_no_thought(play):
    [rollout] = play(Script("7</s>"), {"data.train": [ROW | {"prompt": "Begin with <think>"}]})
    assert rollout.reply == "7"


@pytest.mark.parametrize(
    ("added", "reply"),
    [
        ({"role": "assistant", "content": " Wait,"}, ""),
        ({"role": "assistant", "content": "</think>"}, "7"),
    ],
)
def test_agent_that_writes_into_a_thought(play, added, reply):
    async def agent(chat):
        await chat.generate(1)
        chat.add(added)
        await chat.generate()

    settings = {"rollout.agent": agent, "data.chat_template": OPENS_THOUGHT}
    assert play(Script("57</s>"), settings)[0].reply == reply


def test_finished_turn_counts_when_the_turns_run_out(play):
    async def agent(chat):
        while (await chat.generate()).token_ids:
            chat.add({"role": "user", "content": "Again."})

    settings = {"rollout.agent": agent, "rollout.max_turns": 2, "reward.function": "gsm8k"}
    [rollout] = play(Script("#### 7</s>"), settings)
    assert (rollout.stop_reason, rollout.score.value) == ("turns", 1)


def test_episode_is_scored_on_its_last_turn_and_keeps_its_rows_settings(play):
    async def agent(chat):
        await chat.generate()
        chat.add({"role": "user", "content": "Sure?"})
        await chat.generate()

    row = ROW | {"system": "Be brief.", "chat_template_kwargs": {"cue": "!"}}
    template = tiny.TEMPLATE.replace("%}a:", "%}a{{ cue }}")
    settings = {"rollout.agent": agent, "reward.function": "gsm8k", "data.train": [row]}
    [rollout] = play(
        Script("\\boxed{5}</s>", "No, 7.</s>"), settings | {"data.chat_template": template}
    )
    assert (rollout.reply, rollout.score.value) == ("No, 7.", 1)
    text = scripted.text(rollout.prompt.token_ids + rollout.response_ids)
    assert text == "<s>s:Be brief.</s>u:Hi</s>a!\\boxed{5}</s>u:Sure?</s>a!No, 7.</s>"
