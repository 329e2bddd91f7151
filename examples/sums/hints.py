"""GRPO with a second try for hard prompts, which no config can ask for.

Where a whole group does badly, the model is asked again with a hint. Its best hinted reply is then
taught as a reply to the prompt without the hint, in the same update as the other groups' GRPO.

python examples/sums/hints.py
"""

import torch
from demo import HELD_OUT, sums
from grpo import SETTINGS, evaluate, score

import baton

GOOD = 0.5


def hinted(row):
    return f"{row['prompt']} It is {row['answer']}. Reply with that number alone."


def step(session, batch, reward=score):
    """One update. Returns how many replies were taught."""
    groups = session.sample([row["prompt"] for row in batch], n=8)
    hard = []
    for row, group in zip(batch, groups, strict=True):
        rewards = torch.tensor([reward(r.response, row) for r in group], dtype=torch.float64)
        session.forward_backward(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6))
        if rewards.max() < GOOD:
            hard.append((row, group[0].prompt_ids))

    taught = []
    retries = session.sample([hinted(row) for row, _ in hard], n=8)
    for (row, prompt_ids), group in zip(hard, retries, strict=True):
        best = max(group, key=lambda r: reward(r.response, row))
        if reward(best.response, row) >= GOOD:
            taught.append(baton.Rollout.from_tokens(prompt_ids, best.response_ids))
    session.forward_backward(taught, loss="cross_entropy")
    session.optim_step()
    return len(taught)


if __name__ == "__main__":
    rows = sums()
    with baton.Session(SETTINGS) as session:
        before = evaluate(session, rows[:HELD_OUT])
        for start in range(HELD_OUT, HELD_OUT + 40, 4):
            taught = step(session, rows[start : start + 4])
            print(f"step {session.step}: {taught} hinted replies taught")
        print(f"held-out reward {before:.2f} -> {evaluate(session, rows[:HELD_OUT]):.2f}")
