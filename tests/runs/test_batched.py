"""Whole runs on the batched path, against transformers alone."""

from types import SimpleNamespace

import pytest
import reference
import shrinking
import tiny
import torch
from plain_update import RANKS, SGD, UNEVEN, assert_update_is_plain, three_turns
from transformers import AutoModelForCausalLM

OTHERS = ["cohere2", "llama4_text", "bloom", "bart", "olmoe", "jamba", "kimi_linear"]
KINDS = ["falcon_h1", *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)]


def saved(folder, kind):
    return tiny.save(folder, shrinking.build(kind, shrinking.WIDE_WINDOWS))


@pytest.mark.parametrize("kind", KINDS)
def test_update_with_several_turns_is_plain(run, tmp_path, kind):
    path = saved(tmp_path, kind)
    result = run(SGD | UNEVEN | {"model.path": path, "rollout.agent": three_turns})
    # The files name experts one by one, and BART's decoder has weights that no pass uses.
    trained = AutoModelForCausalLM.from_pretrained(result.path / "model").named_parameters()
    weights = {name: weight for name, weight in trained if "encoder_attn" not in name}
    assert_update_is_plain(SimpleNamespace(rollouts=result.rollouts, weights=weights), path)


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["falcon_h1", "cohere2"])
def test_update_on_two_ranks_is_plain(run, tmp_path, kind):
    path = saved(tmp_path, kind)
    result = run(SGD | UNEVEN | RANKS | {"model.path": path, "rollout.agent": three_turns})
    assert_update_is_plain(result, path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["falcon_h1", "falcon", "mamba2", *OTHERS])
def test_lora_and_a_critic_train_what_is_exported(run, tmp_path, kind):
    path = saved(tmp_path, kind)
    settings = {"model.path": path, "model.lora_rank": 4, "optim.lr": 0.2, "algorithm.kl_coef": 0.1}
    settings |= {"data.val": [{"prompt": "Check."}] * 2, "rollout.max_response_tokens": 8}
    result = run(UNEVEN | settings | ({} if kind == "bart" else {"algorithm.advantage": "gae"}))
    assert max(line.get("logprob_gap/max", 0) for line in result.metrics) < 1e-4

    @torch.no_grad()
    def gap(folder):
        model, line = AutoModelForCausalLM.from_pretrained(folder), lines[0]
        found = reference.logprobs(model, line["prompt_ids"], line["response_ids"])
        return (found - torch.tensor(line["logprobs"])).abs().max()

    lines = result.lines("validation/step_2.jsonl")
    assert gap(result.path / "model") < 1e-4 < 0.01 < gap(path)
