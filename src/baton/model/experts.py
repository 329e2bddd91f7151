"""A layer's fused experts: their weights, and a forward pass that takes an adapter's factors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

IMPLEMENTATION = "baton"
_ALIGNMENT = 8  # numbers in 16 bytes, of which a grouped product's strides must be multiples
_MOST_COPIED = 2**28  # bytes, for a copy of its expert's weight for each row

# From rows, [rows, inputs], and a matrix for each expert, [experts, inputs, outputs].
Product = Callable[[Tensor, Tensor], Tensor]


def is_experts(path: str, module: nn.Module) -> bool:
    return path.endswith(".experts") and hasattr(module, "num_experts")


def router_paths(model: nn.Module) -> list[str]:
    """The modules that choose among fused experts, and lie beside them."""
    modules = dict(model.named_modules())
    blocks = [path.rpartition(".")[0] for path, each in modules.items() if is_experts(path, each)]
    return [p for block in blocks for p in (f"{block}.gate", f"{block}.router") if p in modules]


def projections(experts: Any) -> tuple[str, ...]:
    """The names of their 3-D weights. There are none unless transformers lets us compute them."""
    if not hasattr(experts, "has_gate") or getattr(experts, "has_post_expert_norm", False):
        return ()
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def use_own_forward(experts: Any) -> None:
    """This holds for all layers, which share their config."""
    experts.config._experts_implementation = IMPLEMENTATION


def _forward(experts: Any, states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """From states, [tokens, hidden], and their choices and weights, [tokens, k], to new states."""
    wanted, order = choices.flatten().sort(stable=True)
    rows = states.index_select(0, order // choices.shape[1])
    product = _product_for(wanted, experts.num_experts)
    first, second = projections(experts)
    rows = _project(experts, first, rows, wanted, product)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, second, rows, wanted, product)
    rows = rows.index_select(0, order.argsort()).unflatten(0, choices.shape)
    return (rows * weights[..., None]).sum(1).to(states.dtype)


def _project(experts: Any, name: str, rows: Tensor, wanted: Tensor, product: Product) -> Tensor:
    weight = getattr(experts, name)
    outputs = product(rows, weight if experts.is_transposed else weight.mT)
    if experts.has_bias:
        outputs = outputs + getattr(experts, f"{name}_bias").index_select(0, wanted)
    if name in getattr(experts, "lora_A", ()) and experts.lora_scale:
        down, up = experts.lora_A[name], experts.lora_B[name]
        if missing := -up.shape[2] % _ALIGNMENT:
            down, up = F.pad(down, (0, 0, 0, missing)), F.pad(up, (0, missing))
        outputs = outputs + product(product(rows, down.mT) * experts.lora_scale, up.mT)
    return outputs


def _product_for(wanted: Tensor, count: int) -> Product:
    """For rows that are sorted by the expert that each has `wanted`."""
    numbers = torch.arange(count, device=wanted.device)
    ends = torch.searchsorted(wanted, numbers, right=True).int()
    may_copy = not wanted.is_cpu and not torch.is_grad_enabled()

    def product(rows: Tensor, weight: Tensor) -> Tensor:
        if may_copy and len(wanted) * weight[0].nbytes <= _MOST_COPIED:
            # On most GPUs a grouped product waits for the device, which no graph can record.
            return torch.bmm(rows[:, None], weight[wanted]).squeeze(1)
        return F.grouped_mm(rows, weight, offs=ends)

    return product


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
