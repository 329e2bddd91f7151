"""SmolLM2-135M-Instruct, whose size and trained weights make rounding realistic."""

import parts
import pytest
import reference
import torch
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.skipif(
    is_offline_mode() and not try_to_load_from_cache(NAME, "model.safetensors"),
    reason="the Hub is switched off, and the model is not cached",
)


def test_real_model_samples_and_learns_as_the_reference_does():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": "Name a colour."}]
    encoded = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        chat, add_generation_prompt=True
    )
    rig = parts.Rig(model, temperature=0.8, optim={"name": "sgd"}, micro_batch_tokens=56)
    requests = [parts.request(encoded["input_ids"], seed, temperature=0.8) for seed in range(4)]
    completions = parts.sample(rig.policy, requests)
    parts.assert_sampled_from(model, requests, completions)
    examples = [
        parts.example(model, encoded["input_ids"], done.token_ids, n - 1.5, temperature=0.8)
        for n, done in enumerate(completions)
    ]
    expected = reference.gradients(model, examples, temperature=0.8)
    reference.assert_same(rig.gradient(examples), expected)


@pytest.mark.gpu
def test_real_model_trains_in_bfloat16_with_a_gap_at_rounding_level(run):
    settings = {"model.path": NAME, "model.dtype": "auto", "rollout.max_response_tokens": 64}
    metrics = run(settings | {"optim.lr": 1e-5}).metrics
    assert all(line["logprob_gap/mean"] < 0.05 and line["optim/updates"] for line in metrics)
