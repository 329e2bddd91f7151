"""A kernel proves itself on a small case, on the user's device and with the model's own shapes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.attention.interface import DecodePlan, DecodeRows, LayerShape, Run, TreePlan
from baton.attention.tiles import TiledTree
from baton.device.memory import upload

HOST = torch.device("cpu")  # where the reference runs, in full float32 whatever the device's mode
_KEYS = 200
_WINDOW = 21  # a model's own would reach over all of so small a case
# A prompt, two responses of which one is longer than any kernel's block, and a sequence apart.
_RUNS = [
    Run(np.r_[0:30], 30),
    Run(np.r_[0:30, 50:190], 140),
    Run(np.r_[0:30, 30:47], 17),
    Run(np.r_[190:193], 3),
]


class MismatchError(Exception):
    """A kernel's numbers are not the reference's."""


def check_tree(
    plan: type[TreePlan], layer: LayerShape, device: torch.device, has_gradient: bool = True
) -> None:
    """Compare the output and the inputs' gradients."""
    layer, results = _with_short_window(layer), []
    for kind, place, dtype in ((plan, device, layer.dtype), (TiledTree, HOST, torch.float32)):
        # The first call may come from within any pass.
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
            states = _states(layer, sum(run.queries for run in _RUNS))
            query, key, value, grad = (each.to(place, dtype) for each in states)
            inputs = [each.requires_grad_() for each in (query, key, value)]
            output = kind(_RUNS, place)(query, key, value, layer.scoring, _sinks(layer, place))
            grads = torch.autograd.grad(output, inputs, grad) if has_gradient else ()
        results.append([output.detach(), *grads])
    compare(*results, dtype=layer.dtype)


def check_filling(plan: type[TreePlan], layer: LayerShape, device: torch.device) -> None:
    check_tree(plan, layer, device, has_gradient=False)


def check_decode(plan: type[DecodePlan], layer: LayerShape, device: torch.device) -> None:
    layer, paths = _with_short_window(layer), [run.path for run in _RUNS[1:]]
    query, keys, values, _ = _states(layer, len(paths))
    table = np.zeros((len(paths), 256), np.int32)
    for row, path in zip(table[::-1], paths, strict=True):
        row[: len(path)] = path
    positions = [len(path) - 1 for path in paths]
    rows = DecodeRows(*np.array([[2, 1, 0], positions, [0, 0, 1], [30, 30, 2]]))
    planned = plan(rows, len(paths), [layer])
    arrays = [upload(array, device) for array in planned.arrays]
    states = query.to(device), keys.to(device), values.to(device)
    found = planned(upload(table, device), arrays, *states, layer.scoring, _sinks(layer, device))
    reference = TiledTree([Run(path, 1) for path in paths], HOST)
    expected = reference(
        query.float(), keys.float(), values.float(), layer.scoring, _sinks(layer, HOST)
    )
    compare([found], [expected], dtype=layer.dtype)


def _sinks(layer: LayerShape, device: torch.device) -> Tensor | None:
    return torch.linspace(0, 6, layer.heads, device=device) if layer.has_sinks else None


def _with_short_window(layer: LayerShape) -> LayerShape:
    window = layer.scoring.window and min(layer.scoring.window, _WINDOW)
    return layer._replace(scoring=layer.scoring._replace(window=window))


def _states(layer: LayerShape, queries: int) -> list[Tensor]:
    """Queries, keys, values and an output's gradient. Scores spread by about 2 at any scale."""
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, layer.heads), (_KEYS, layer.key_heads)
    states = [
        torch.randn(*shapes[n], layer.size, generator=generator, device=HOST) for n in (0, 1, 1, 0)
    ]
    states[0] *= 2 / (layer.scoring.scale * layer.size**0.5)
    return [each.to(layer.dtype) for each in states]


def compare(found: Sequence[Tensor], expected: Sequence[Tensor], *, dtype: torch.dtype) -> None:
    for own, right in zip(found, expected, strict=True):
        # By token, so that one wrong row cannot hide among the right ones.
        errors, sizes = (each.flatten(1).norm(dim=1) for each in (own.cpu() - right, right))
        error = float((errors / (sizes + sizes.mean())).max())
        if not error <= (1e-4 if dtype == torch.float32 else 0.03):
            raise MismatchError(f"it differs from the reference by {error:.1e} of the result")
