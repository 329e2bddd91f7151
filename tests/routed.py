"""A mixture's routing, read from and forced on plain transformers."""

import contextlib
from unittest.mock import patch

import torch


def _routers(model):
    return [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]


@torch.no_grad()
def choices(model, tokens):
    """[tokens, routers, k]"""
    found = []
    with contextlib.ExitStack() as hooks:
        for router in _routers(model):
            hooks.enter_context(
                router.register_forward_hook(lambda *call: found.append(call[2][2]))
            )
        model(torch.tensor([tokens]))
    return torch.stack(found, dim=1)


def stored(choices):
    return choices.to(torch.int16).numpy().tobytes()


def by_token(tokens, routers, experts=4):
    """Choices of two experts that no router would make."""
    first = (torch.tensor(tokens)[:, None] + torch.arange(routers)) % experts
    return torch.stack([first, (first + 1) % experts], dim=2)


def force_by_token(model, normalises):
    tokens, routers = [], _routers(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0][0]))

    def replaced(router, _, output):
        forced = by_token(tokens[-1].tolist(), len(routers))[:, routers.index(router)]
        weights = output[0].softmax(-1).gather(1, forced)
        return output[0], weights / weights.sum(1, keepdim=True) ** normalises, forced

    for router in routers:
        router.register_forward_hook(replaced)
    return model


def _probabilities(router, output):
    if hasattr(router, "per_expert_scale"):
        return output
    if hasattr(router, "e_score_correction_bias") or hasattr(router, "router_scaling_factor"):
        return output.sigmoid() / output.sigmoid().sum(1, keepdim=True)
    return output.softmax(1)


def balance(model, examples):
    """The routers' loss as a mean over trained tokens, and their counts, [routers, experts]."""
    calls, total, load = [], 0, 0
    with contextlib.ExitStack() as hooks:
        for router in _routers(model):
            hooks.enter_context(router.register_forward_hook(lambda *call: calls.append(call)))
        for prompt, response, mask, *_ in examples:
            model(torch.tensor([[*prompt, *response[:-1]]]), use_cache=False)
            rows, counts = torch.tensor(mask).nonzero()[:, 0] + len(prompt) - 1, []
            for router, _, (output, _, chosen) in calls:
                experts = output.shape[1]
                counts.append(chosen[rows].flatten().bincount(minlength=experts))
                shares = counts[-1] * experts / chosen[rows].numel()
                total += len(rows) * (shares * _probabilities(router, output)[rows].mean(0)).sum()
            load += torch.stack(counts)
            calls.clear()
    return total / sum(sum(example.response_mask) for example in examples), load


def z_loss(model, examples):
    """Summed over the routers, as a mean over trained tokens."""
    logits, total = [], 0
    with contextlib.ExitStack() as hooks:
        for router in _routers(model):
            if hasattr(router, "per_expert_scale"):
                hook = router.proj.register_forward_hook(lambda *call: logits.append(call[2]))
            else:
                hook = router.register_forward_hook(lambda *call: logits.append(call[2][0]))
            hooks.enter_context(hook)
        for prompt, response, mask, *_ in examples:
            model(torch.tensor([[*prompt, *response[:-1]]]), use_cache=False)
            rows = torch.tensor(mask).nonzero()[:, 0] + len(prompt) - 1
            total += sum((each[rows].exp().sum(1).log() ** 2).sum() for each in logits)
            logits.clear()
    return total / sum(sum(example.response_mask) for example in examples)


def force_as_in(model, earlier):
    """Each sequence takes the experts that the model `earlier` chooses for it."""
    forced = []

    def choose(_, ids):
        forced.append(choices(earlier, ids[0][0].tolist()))

    def replaced(router, _, output):
        own = forced[-1][:, _routers(model).index(router)]
        weights = output[0].softmax(-1).gather(1, own)
        return output[0], weights / weights.sum(1, keepdim=True), own

    model.get_input_embeddings().register_forward_pre_hook(choose)
    for router in _routers(model):
        router.register_forward_hook(replaced)
    return model


def force_in_router(model):
    """The choices of `by_token` for any family, with weights from transformers' own code."""
    experts = len(_routers(model)[0].state_dict().get("weight", ())) or model.config.num_experts
    tokens = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0][0]))
    for number, router in enumerate(_routers(model)):

        def forward(*given, own=router.forward, number=number):
            forced = by_token(tokens[-1].tolist(), number + 1, experts)[:, number]
            with patch("torch.topk", lambda scores, *_, **__: _taken(scores, forced, experts)):
                return own(*given)

        router.forward = forward
    return model, len(_routers(model)), experts


def _taken(scores, forced, experts):
    if scores.shape[-1] != experts:  # a choice of groups, which no longer counts
        return scores[:, :1], forced[:, :1] * 0
    return torch.return_types.topk((scores.gather(1, forced), forced))
