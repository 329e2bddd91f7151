"""Whatever is encoded comes back through strict JSON, with its types."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from baton.checkpoint import CheckpointError
from baton.checkpoint.format import TensorTable, decode, encode

TEXT = st.text(max_size=4) | st.sampled_from(["$tensor", "$dict", "$float", "$", "1", "a/b"])
SIMPLE = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=4)
KEYS = SIMPLE | st.floats(allow_nan=False) | st.tuples(SIMPLE, SIMPLE)
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = arrays.arrays(st.sampled_from(["?", "u1", ">i4", "f2", "f8", "c8"]), SHAPES)
TENSORS = arrays.arrays("f4", SHAPES).map(torch.from_numpy)
VALUES = st.recursive(
    SIMPLE | st.floats() | ARRAYS | ARRAYS.map(np.transpose) | TENSORS | st.sets(KEYS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(Counter)
    ),
    max_leaves=8,
)


def round_trip(value, table):
    tree = json.loads(json.dumps(encode(value, "part", table), allow_nan=False))
    return decode(tree, lambda name: table[name])


def exact(value):
    """Tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself."""
    match value:
        case torch.Tensor():
            return "tensor", exact(value.numpy())
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case dict():
            return type(value), exact(list(value.items()))
        case list() | tuple():
            return type(value), [exact(item) for item in value]
        case set():
            return sorted(map(repr, value))
    return repr(value)


@given(VALUES, st.booleans())
def test_a_value_comes_back_exactly(value, has_table):
    assert exact(round_trip(value, TensorTable() if has_table else None)) == exact(value)


def test_tensors_whose_paths_read_alike_stay_apart():
    tensors = [torch.tensor(number) for number in range(4)]
    value = {1: tensors[0], "1": tensors[1], "a/b": tensors[2], "a": {"b": tensors[3]}}
    assert round_trip(value, TensorTable()) == value


def test_numpy_s_scalars_become_python_s():
    assert exact(round_trip([np.float32(0.5), np.int8(3), np.True_], None)) == exact([0.5, 3, True])


@pytest.mark.parametrize("value", [np.array([None]), np.longdouble(1), np.datetime64(1, "ns"), 1j])
def test_other_types_are_refused_by_path(value):
    with pytest.raises(CheckpointError, match="Cannot save part/a/0"):
        encode({"a": [value]}, "part")
