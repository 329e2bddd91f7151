"""Given the same responses, GRPO in baton and in TRL ends at the same weights."""

import zlib

import pytest
import torch
from safetensors.torch import load_file

STEPS = 6


def score(response):
    """So large that it does not matter what each adds to a group's deviation."""
    return zlib.crc32(response.encode()) % 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"rollout.temperature": 0.7}, {"temperature": 0.7}),
        ({"algorithm.aggregation": "seq-mean-token-mean"}, {"loss_type": "grpo"}),
        ({"algorithm.kl_coef": 0.1}, {"beta": 0.1, "use_bias_correction_kl": False}),
    ],
    ids=["defaults", "temperature", "by response", "kl"],
)
def test_updates_are_trls(run, model_path, tmp_path, ours, theirs):
    import trl
    from datasets import Dataset

    sizes = {"train.steps": STEPS, "rollout.max_response_tokens": 96, "optim.lr": 1e-3}
    result = run(sizes | ours | {"reward.function": score})
    assert len({len(line["response_ids"]) for line in result.rollouts()}) > 1

    def replay(prompts, trainer):
        lines = result.rollouts(trainer.state.global_step + 1)
        names = {"prompt_ids": "prompt_ids", "completion_ids": "response_ids", "scored": "reward"}
        return {"logprobs": None} | {to: [line[of] for line in lines] for to, of in names.items()}

    def reward(scored, **_):
        return scored

    config = trl.GRPOConfig(
        output_dir=tmp_path,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_steps=STEPS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **theirs,
    )
    rows = Dataset.from_list([{"prompt": "unread"}] * 2 * STEPS)
    trainer = trl.GRPOTrainer(model_path, reward, config, rows, rollout_func=replay)
    trainer.train()

    norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    assert [line["optim/grad_norm"] for line in result.metrics] == pytest.approx(norms, rel=1e-4)
    start, end = load_file(f"{model_path}/model.safetensors"), trainer.model.state_dict()
    moved, apart = (
        torch.cat([(weights[name] - end[name]).flatten() for name in start]).norm()
        for weights in (start, result.weights)
    )
    print(f"The weights differ by {apart / moved:.0e} of how far they have moved.")
    assert apart < 1e-3 * moved
