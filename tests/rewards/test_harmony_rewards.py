"""Nothing that scores gpt-oss takes its analysis for the answer."""

import pytest
import tiny
from chat_models import HARMONY, ChatModel

from baton.config import ModelConfig
from baton.model import ModelSource
from baton.rewards.inputs import as_text, response_messages, without_analysis
from baton.rewards.model import RolloutEncoder

THINK = "<|channel|>analysis<|message|>9?<|end|><|start|>assistant"
TURN = f"{THINK}<|channel|>final<|message|>7<|return|>"
WITH_THOUGHTS = (
    "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.thinking }}{{ m.content }};{% endfor %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its files name the wrong token as the end of a turn, and neither of the right ones."""
    return ChatModel(tmp_path_factory.mktemp("model"), HARMONY, ["</s>", "<|end|>"])


async def own_agent(chat):
    await chat.generate()


def test_turn_ends_where_harmony_ends_it(model):
    source = ModelSource.open(ModelConfig(path=model.path))
    assert {model.text([token]) for token in source.stop_ids} == {"</s>", "<|return|>", "<|call|>"}


@pytest.mark.parametrize("agent", [None, own_agent])
@pytest.mark.parametrize(("limit", "answer"), [(99, "7"), (12, "")])
def test_judges_reward_models_and_verls_functions_read_the_answer(model, agent, limit, answer):
    seen = []
    settings = {"rollout.agent": agent, "rollout.max_response_tokens": limit}
    verls = {"reward.function": lambda solution_str: seen.append(solution_str) or 1}
    rollout = model.play([TURN], settings | verls | {"verl.reward_manager": "naive"})
    assert "9?" in rollout.response
    assert seen == [as_text(response_messages(rollout))] == [answer]
    tokenizer = tiny.tokenizer(WITH_THOUGHTS, adds_bos=False)
    for form, text in (("chat", f"2026Hi;{answer};"), ("joined", f"Hi\n\n{answer}")):
        row, _ = RolloutEncoder(form, tokenizer, tiny.model().config).encode(rollout, is_raw=False)
        assert tokenizer.decode(row.ids) == text


def test_earlier_analysis_stays_hidden_after_a_turn_without_a_header(model):
    def add(a: int) -> int:
        return a

    seen, call = [], ' to=functions.add<|channel|>commentary<|message|>{"a": 3}<|call|>'
    verls = {"reward.function": lambda solution_str: seen.append(solution_str) or 1}
    settings = verls | {"tools.use": add, "verl.reward_manager": "naive"}
    rollout = model.play([THINK, call, "7<|return|>"], settings)
    assert seen == ["3\n7"]
    assert without_analysis(rollout).response == "7"
