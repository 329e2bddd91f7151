"""Every back end gives plain attention's numbers, on any tree and for any rows."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from injection import set_cpu_tile_sizes

from baton.attention import DecodeRows, LayerShape, Run, Scoring, flash
from baton.attention.paged import CompiledDecode
from baton.attention.tiles import GatheredDecode, TiledTree
from baton.device.hardware import get_device
from baton.model.prefix_tree import prefix_tree

triton_plans = pytest.importorskip("baton.attention.triton_plans")
CPU = torch.device("cpu")
SCORINGS = [Scoring(0.3), Scoring(0.5, 7), Scoring(0.3, 40, 1.5)]
HEADS = [(2, 2, 8), (6, 2, 20), (3, 1, 64)]


def plain(runs, query, key, value, scoring, sinks=None):
    """One query at a time, in float64."""
    group, outputs = query.shape[1] // key.shape[1], []
    seen = [p[max(n - (scoring.window or n), 0) : n] for p, c in runs for n in ends(p, c)]
    for own, slots in zip(query.double(), seen, strict=True):
        keys, values = (s[slots.copy()].double().repeat_interleave(group, 1) for s in (key, value))
        scores = (keys * own).sum(-1) * scoring.scale
        if scoring.softcap:
            scores = (scores / scoring.softcap).tanh() * scoring.softcap
        scores = scores if sinks is None else torch.cat([scores, sinks[None]])
        outputs.append((scores.softmax(0)[: len(values), :, None] * values).sum(0))
    return torch.stack(outputs)


def ends(path, count):
    return range(len(path) - count + 1, len(path) + 1)


def states(queries, keys, heads, dtype=torch.float32, device=CPU):
    torch.manual_seed(0)
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1]), (queries, heads[0])]
    return [torch.randn(*shape, heads[2]).to(device, dtype) for shape in shapes]


def sinks_of(heads, device):
    """Layers with a window get these, from one that takes nothing to one that takes all."""
    return torch.linspace(-3, 6, heads[0], device=device)


def tree_errors(kind, runs, heads, scoring, dtype=torch.float32, device=CPU):
    """Of the output and the gradients, each beside its size."""
    keys = 1 + max(path.max() for path, _ in runs)
    *inputs, grad = states(sum(count for _, count in runs), keys, heads, dtype, device)
    own, exact = ([t.to(d, copy=True).requires_grad_() for t in inputs] for d in (dtype, float))
    if scoring.window:
        own.append(sinks_of(heads, device).requires_grad_())
        exact.append(sinks_of(heads, device).double().requires_grad_())
    found = kind(runs, device)(*own[:3], scoring, *own[3:])
    expected = plain(runs, *exact[:3], scoring, *exact[3:])
    found.backward(grad), expected.backward(grad.double())
    pairs = [(found, expected), *((a.grad, b.grad) for a, b in zip(own, exact, strict=True))]
    return [((a - b).norm() / (b.norm() + 1)).item() for a, b in pairs]


def runs_of(sequences, held):
    """The first `held` tokens of each are in an earlier tree, whose keys have no queries."""
    earlier = prefix_tree([tuple(s[: min(held, len(s) - 1)]) for s in sequences], CPU)
    rest = [tuple(s[len(path) :]) for s, path in zip(sequences, earlier.nodes, strict=True)]
    tree = prefix_tree(rest, CPU, earlier.nodes, len(earlier.tokens))
    return [run for run in tree.runs if run.queries]


STRETCHES = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 30)), min_size=1, max_size=3)
SEQUENCES = STRETCHES.map(lambda stretches: [t for t, count in stretches for _ in range(count)])
TREES = st.builds(runs_of, st.lists(SEQUENCES, min_size=1, max_size=5), st.sampled_from([0, 25]))
LONG = runs_of([[0] * 40 + [1] * 170, [0] * 150, [0] * 40 + [2] * 3, [3]], 25)


@settings(max_examples=60)
@given(TREES, st.sampled_from(HEADS), st.sampled_from(SCORINGS), st.sampled_from([1, 4, 16, 128]))
def test_tiles_equal_plain_attention(runs, heads, scoring, tile):
    with pytest.MonkeyPatch.context() as patch:
        set_cpu_tile_sizes(patch, tile_queries=tile, tile_keys=11)
        assert max(tree_errors(TiledTree, runs, heads, scoring)) < 1e-5


@settings(max_examples=6)
@given(TREES, st.sampled_from(HEADS), st.sampled_from(SCORINGS))
@example(LONG, HEADS[0], SCORINGS[0])
@example(LONG, HEADS[2], SCORINGS[2])
def test_triton_tree_equals_plain_attention(runs, heads, scoring):
    assert max(tree_errors(triton_plans.TritonTree, runs, heads, scoring)) < 1e-5


@pytest.fixture
def flash_on_cpu():
    """torch has these operators for CUDA alone. This is what it documents of them."""

    def attend(query, key, value, query_ends, key_ends, causal, scale, left, right):
        assert causal and right == 0 and query_ends.dtype == key_ends.dtype == torch.int32
        spans = zip(key_ends[:-1], key_ends[1:], query_ends.diff(), strict=True)
        runs = [Run(np.arange(int(a), int(b)), int(count)) for a, b, count in spans]
        return TiledTree(runs, CPU), Scoring(scale, left + 1 or None)

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        assert (max_q, max_k, dropout) == (cu_q.diff().max(), cu_k.diff().max(), 0)
        plan, scoring = attend(q, k, v, cu_q, cu_k, causal, *options.values())
        output, lse = plan.forward(q, k, v, scoring)
        return output, lse.flatten(1).T.contiguous(), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, out, lse, cu_q, cu_k, _, __, ___, causal, *state, **options):
        plan, scoring = attend(q, k, v, cu_q, cu_k, causal, *options.values())
        lse = lse.T[..., None].contiguous()
        return plan.backward(grad, (q, k, v, out, lse), scoring)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.usefixtures("flash_on_cpu")
@pytest.mark.parametrize("scoring", SCORINGS[:2])
def test_flash_attention_is_given_each_run_with_its_path(scoring):
    assert max(tree_errors(flash.FlashTree, LONG, HEADS[1], scoring)) < 1e-5


def test_flash_attention_leaves_short_responses_to_a_long_prompt_to_others():
    def group(prompt, response):
        return runs_of([[0] * prompt + [n] * response for n in range(1, 9)], prompt)

    assert flash.FlashTree.suits(group(250, 4000))
    assert not flash.FlashTree.suits(group(4000, 24))


def test_gradients_of_many_tiles_are_rounded_once(tune):
    runs, errors = [Run(np.arange(256), 256)], []
    for tile in (256, 2):
        tune(tile_queries=tile)
        errors.append(tree_errors(TiledTree, runs, HEADS[2], SCORINGS[0], torch.bfloat16)[3])
    assert errors[1] < 1.3 * errors[0]


def decode_error(kind, groups, heads, scoring, dtype=torch.float32, device=CPU):
    """Each group has the length of a prefix, and those of its members' own tokens."""
    slots = iter(np.random.default_rng(0).permutation(20_000))
    paths, rows = [], []
    for number, (shared, lengths) in enumerate(groups):
        prefix = [next(slots) for _ in range(shared)]
        for length in lengths:
            paths.append(np.array(prefix + [next(slots) for _ in range(length)]))
            rows.append((63 - len(rows), shared + length - 1, number, shared))
    table = torch.full((64, 2048), 2**30, dtype=torch.int32)
    for (row, *_), path in zip(rows, paths, strict=True):
        table[row, : len(path)] = torch.from_numpy(path)
    size = len(rows) + 3 * kind.is_static
    query, keys, values, _ = states(size, 20_000, heads, dtype, device)
    unused = np.setdiff1d(np.arange(20_000), np.concatenate(paths))
    keys[unused] = values[unused] = torch.nan
    sinks = sinks_of(heads, device) if scoring.window else None
    layer = LayerShape(*heads, dtype, scoring, has_sinks=sinks is not None)
    plan = kind(DecodeRows(*np.array(rows).T), size, [layer])
    arrays = [torch.from_numpy(array).to(device) for array in plan.arrays]
    found = plan(table.to(device), arrays, query, keys, values, scoring, sinks)
    assert not found[len(rows) :].any()
    runs = [Run(path, 1) for path in paths]
    expected = plain(runs, query[: len(rows)], keys, values, scoring, sinks)
    return (found[: len(rows)] - expected).abs().max().item()


GROUP = st.tuples(st.integers(1, 150), st.lists(st.integers(0, 150), min_size=1, max_size=4))
GROUPS = st.lists(GROUP, min_size=1, max_size=3)
CROWD = [(140, [1] * 23), (1, [1300]), (300, [0, 129])]


@pytest.mark.parametrize("kind", [GatheredDecode, CompiledDecode])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@settings(max_examples=15)
@given(GROUPS, st.sampled_from([*HEADS, (4, 2, 128)]), st.sampled_from(SCORINGS))
@example(CROWD, HEADS[2], SCORINGS[0])
def test_decoding_equals_plain_attention(kind, dtype, tolerance, groups, heads, scoring):
    assert decode_error(kind, groups, heads, scoring, dtype) < tolerance


@settings(max_examples=5)
@given(GROUPS, st.sampled_from(HEADS), st.sampled_from(SCORINGS))
@example(CROWD, HEADS[2], SCORINGS[0])
@example(CROWD[1:], HEADS[1], SCORINGS[2])
@example([(9, [1, 40]), (3, [2])], (40, 1, 20), SCORINGS[1])  # as a latent has
def test_triton_decoding_equals_plain_attention(groups, heads, scoring):
    assert decode_error(triton_plans.TritonDecode, groups, heads, scoring) < 1e-5


@given(
    st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 40)), min_size=1, max_size=40),
    st.integers(0, 30_000),
)
def test_triton_decoding_reads_each_key_once_within_fixed_shapes(groups, own):
    rows = [
        (0, shared + own - 1, n, shared) for n, (shared, k) in enumerate(groups) for _ in range(k)
    ]
    layer = LayerShape(32, 8, 128, torch.bfloat16, Scoring(1))
    plan = triton_plans.TritonDecode(DecodeRows(*np.array(rows).T), len(rows), [layer])
    described, *items = plan.arrays
    read = sum((each[:, 3] - each[:, 2]).sum() for each in items)
    assert read == sum(shared * -(-count // 16) + own * count for shared, count in groups)
    assert described[:, 3].max() <= triton_plans._SPLITS + 2 * len(rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("heads", [(6, 2, 64), (8, 2, 128), (2, 1, 256), (2, 2, 80), (4, 1, 512)])
@pytest.mark.parametrize("scoring", [Scoring(0.1), Scoring(0.1, 40), Scoring(0.1, 40, 1.5)])
def test_accelerator_kernels_equal_plain_attention(dtype, tolerance, heads, scoring):
    case = heads, scoring, dtype, get_device()
    fits = flash.supports(LayerShape(*heads, dtype, scoring))
    for kind in [triton_plans.TritonTree, TiledTree] + [flash.FlashTree] * fits:
        assert max(tree_errors(kind, LONG, *case)) < tolerance, kind
    for kind in (triton_plans.TritonDecode, GatheredDecode):
        assert decode_error(kind, CROWD, *case) < tolerance, kind


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_accelerator_kernels_read_a_latent_cache(dtype, tolerance):
    """Only the sampler has heads this wide. Their float32 gradient would not fit shared memory."""
    heads, scoring, device = (32, 1, 576), Scoring(0.1), get_device()
    keys = 1 + max(path.max() for path, _ in LONG)
    *inputs, _ = states(sum(count for _, count in LONG), keys, heads, dtype, device)
    expected = plain(LONG, *inputs, scoring)
    for kind in (triton_plans.TritonTree, TiledTree):
        found = kind(LONG, device)(*inputs, scoring)
        assert (found - expected).norm() < tolerance * expected.norm(), kind
    for kind in (triton_plans.TritonDecode, GatheredDecode):
        assert decode_error(kind, CROWD, heads, scoring, dtype, device) < tolerance, kind
