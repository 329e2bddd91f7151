"""The slow and obvious way to each number: transformers, one sequence at a time.

Nothing here uses baton.
"""

import torch


def logprobs(model, prompt, response, temperature=1.0):
    ids = torch.tensor([[*prompt, *response]], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    logits = logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1)[range(len(response)), list(response)]


def loss(model, examples, temperature=1.0, aggregation="token-mean", old=None, max_length=16):
    """Clipped PPO with the default ranges. Without `old`, the ratio is 1."""
    rows = []
    for index, (prompt, response, mask, _, advantage, *_) in enumerate(examples):
        if not any(mask):
            continue
        new = logprobs(model, prompt, response, temperature)
        ratio = (new - (new.detach() if old is None else old[index])).exp()
        gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        if advantage < 0:
            gain = gain.clamp(min=3 * advantage)
        rows.append(-gain[torch.tensor(mask, dtype=torch.bool)])
    total = torch.cat(rows).sum()
    return {
        "token-mean": total / sum(map(len, rows)),
        "token-sum": total,
        "seq-mean-token-mean": sum(row.mean() for row in rows) / len(rows),
        "seq-mean-token-sum": total / len(rows),
        "seq-mean-token-sum-norm": total / len(rows) / max_length,
    }[aggregation]


def gradients(model, examples, **settings):
    model.zero_grad()
    loss(model, examples, **settings).backward()
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def assert_same(found, expected, tolerance=1e-4):
    """Within `tolerance` of the largest entry, which is stricter than absolute for small ones."""
    assert found.keys() == expected.keys()
    scale = max(tensor.abs().max().item() for tensor in expected.values())
    assert scale > 0
    for name, tensor in expected.items():
        gap = (found[name] - tensor).abs().max().item()
        assert gap <= tolerance * scale, f"{name} is off by {gap:.3g} of {scale:.3g}"
