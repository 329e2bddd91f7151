"""Every recurrent back end gives the recurrence's numbers, on any tree and for any rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.attention import Kernels
from baton.attention.recurrent.chunked import ChunkedSegments, GatheredSteps
from baton.attention.recurrent.compiled import CompiledSegments, CompiledSteps
from baton.attention.recurrent.interface import (
    FIRST_SLOT,
    Convolution,
    RecurrentShape,
    ScanInputs,
    tree_segments,
)
from baton.device.hardware import get_device
from baton.model.prefix_tree import prefix_tree

TritonSteps = pytest.importorskip("baton.attention.recurrent.triton_steps").TritonSteps
CPU = torch.device("cpu")
SHAPES = [
    RecurrentShape(300, 4, 4, 2, 8, 12, is_delta=True),
    RecurrentShape(5, 2, 2, 2, 20, 70, is_delta=True),  # wider than a tile of any kernel
    RecurrentShape(17, 3, 6, 1, 3, 16),
]
STRETCHES = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), min_size=1, max_size=3)
SEQUENCES = STRETCHES.map(lambda stretches: tuple(t for t, n in stretches for _ in range(n)))
LONG = [(0,) * 40 + (1,) * 100, (0,) * 70, (0,) * 40 + (2,), (0,) * 40 + (2, 3), (3,)]


def convolved(state, inputs, weight, bias):
    """One token, as are the next. They return its output and the state after it."""
    window = torch.cat([state, inputs[None]])
    return F.silu((window * weight.T).sum(0) + bias), window[1:]


def scanned(state, query, key, value, decay, beta=None):
    query, key = (each.repeat_interleave(len(value) // len(key), 0) for each in (query, key))
    state = state * decay.exp()[:, None, None]
    if beta is not None:
        query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query = query / key.shape[1] ** 0.5
        value = beta[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
    state = state + key[:, :, None] * value[:, None]
    return torch.einsum("hk,hkv->hv", query, state), state


def operations(shape, tokens, dtype, device):
    """Each with its definition, its state's size, its inputs by token, and its weights."""
    torch.manual_seed(0)
    channels, taps, heads, key_heads, keys, values, is_delta = shape

    def draw(*size):
        return torch.randn(size).to(device, dtype)

    def convolve(plan, pool, inputs, *weights):
        return plan.convolve(pool, inputs, Convolution(*weights, has_silu=True))

    def scan(plan, pool, *inputs):
        return plan.scan(pool, ScanInputs(*inputs))

    weights = [draw(channels, taps), draw(channels)]
    yield convolve, convolved, (taps - 1, channels), [draw(tokens, channels)], weights
    inputs = [*draw(2, tokens, key_heads, keys) / keys**0.5, draw(tokens, heads, values)]
    inputs.append(-(draw(tokens, heads).float() ** 4) / 4)  # some forget all, and some nothing
    inputs += [draw(tokens, heads).sigmoid()] * is_delta
    yield scan, scanned, (heads, keys, values), inputs, []


def error(found, expected):
    return ((found - expected).norm() / (expected.norm() + 1)).item()


def tree_error(kind, sequences, shape, dtype=torch.float32, device=CPU):
    """The largest among outputs and gradients."""
    tree, errors = prefix_tree(sequences, device), []
    segments, slots = tree_segments(tree.runs, {}, 0)
    parents = {n: p for path in tree.nodes for p, n in zip([-1, *path], path, strict=False)}
    for run, define, size, inputs, weights in operations(shape, len(parents), dtype, device):
        own = [each.clone().requires_grad_() for each in inputs + weights]
        exact = [each.double().requires_grad_() for each in inputs + weights]
        pool = torch.zeros(FIRST_SLOT + len(slots), *size, device=device)
        found = run(kind(segments, device), pool, *own)
        states, outputs = {-1: pool[0].detach().double()}, []
        for node, row in enumerate(zip(*exact[: len(inputs)], strict=True)):
            output, states[node] = define(states[parents[node]], *row, *exact[len(inputs) :])
            outputs.append(output)
        expected, grad = torch.stack(outputs), torch.randn_like(found)
        found.backward(grad), expected.backward(grad.double())
        errors += [error(found, expected), *(error(pool[s], states[n]) for n, s in slots.items())]
        errors += [error(a.grad, b.grad) for a, b in zip(own, exact, strict=True)]
    return np.max(errors)


def step_error(kind, shape, dtype=torch.float32, device=CPU):
    slots, errors = [5, 2, 3], []
    for run, define, size, inputs, weights in operations(shape, len(slots), dtype, device):
        pool = torch.randn(7, *size, device=device)
        states = pool.double()
        found = run(kind(torch.tensor(slots, device=device)), pool, *inputs, *weights)
        for number, slot in enumerate(slots):
            given = [*(each[number] for each in inputs), *weights]
            expected, states[slot] = define(states[slot], *(each.double() for each in given))
            errors.append(error(found[number], expected))
        errors.append(error(pool, states))
    return np.max(errors)


@pytest.mark.parametrize("kind", [ChunkedSegments, CompiledSegments])
@settings(max_examples=20)
@given(st.lists(SEQUENCES, min_size=1, max_size=5), st.sampled_from(SHAPES))
@example(LONG, SHAPES[1])
@example(LONG, SHAPES[2])
def test_branch_goes_on_from_its_parents_state(kind, sequences, shape):
    assert tree_error(kind, sequences, shape) < 1e-5


@pytest.mark.parametrize("shape", SHAPES)
def test_heads_of_a_large_pass_go_in_groups(shape, monkeypatch):
    monkeypatch.setattr("baton.attention.recurrent.chunked._WORKED_ON", 1)
    assert tree_error(ChunkedSegments, LONG[2:], shape) < 1e-5


@pytest.mark.parametrize("kind", [ChunkedSegments, CompiledSegments])
def test_states_stay_in_float32(kind):
    assert tree_error(kind, LONG, SHAPES[0], torch.bfloat16) < 0.01


@pytest.mark.parametrize("kind", [GatheredSteps, CompiledSteps, TritonSteps])
@pytest.mark.parametrize("shape", SHAPES)
def test_step_changes_only_its_own_slot(kind, shape):
    assert step_error(kind, shape) < 1e-5


def test_wrong_kernel_is_not_used(monkeypatch, caplog):
    def forgetful(self, pool, inputs):
        return ChunkedSegments(self._segments, CPU).scan(pool.mul_(0), inputs)

    monkeypatch.setattr(CompiledSegments, "scan", forgetful)
    kernels = Kernels("auto", CPU, (), ((RecurrentShape(7, 3, 2, 1, 5, 5), torch.float32),))
    assert kernels.segments.__bases__ == (ChunkedSegments,)
    assert "The compiled recurrence is not used" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("is_delta", [False, True])
def test_accelerator_kernels_equal_the_recurrence(dtype, tolerance, is_delta):
    shape, device = RecurrentShape(512, 4, 4, 2, 128, 128, is_delta), get_device()
    kernels = Kernels("auto", device, (), ((shape, dtype),))
    for kind in (ChunkedSegments, kernels.segments):
        assert tree_error(kind, LONG, shape, dtype, device) < tolerance, kind
    for kind in (GatheredSteps, TritonSteps):
        assert step_error(kind, shape, dtype, device) < tolerance, kind
