"""GRPO as a loop of your own, on the task of demo.py: python examples/sums/grpo.py"""

import torch
from demo import HELD_OUT, brief_and_right, sums

import baton

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rollout.max_response_tokens": 24,
    "optim.lr": 1e-5,
}


def score(response, row):
    return brief_and_right(response, row["answer"])["score"]


def train(session, rows, reward=score, steps=14, prompts_per_step=4, group_size=8):
    for step in range(steps):
        batch = rows[step * prompts_per_step :][:prompts_per_step]
        groups = session.sample([row["prompt"] for row in batch], n=group_size)
        for row, group in zip(batch, groups, strict=True):
            rewards = torch.tensor([reward(r.response, row) for r in group], dtype=torch.float64)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            session.forward_backward(group, advantages)
        metrics = session.optim_step()
        print(f"step {session.step}: gradient norm {metrics['optim/grad_norm']:.2f}")


def evaluate(session, rows):
    groups = session.sample([row["prompt"] for row in rows], n=1, temperature=0)
    return sum(score(r.response, row) for [r], row in zip(groups, rows, strict=True)) / len(rows)


if __name__ == "__main__":
    rows = sums()
    with baton.Session(SETTINGS) as session:
        before = evaluate(session, rows[:HELD_OUT])
        train(session, rows[HELD_OUT:])
        print(f"held-out reward {before:.2f} -> {evaluate(session, rows[:HELD_OUT]):.2f}")
