"""A mixture's routing, read from and forced on plain transformers."""

import contextlib

import torch


def _routers(model):
    return [module for name, module in model.named_modules() if name.endswith(".mlp.gate")]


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
