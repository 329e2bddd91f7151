import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from baton.controller import DataProto, pad_dataproto_to_divisor, unpad_dataproto


def make(rows, **meta_info):
    """Every column tells which row it is in."""
    numbers = torch.arange(rows)
    tensors = {"x": numbers, "wide": numbers[:, None].repeat(1, 3)}
    if rows:
        runs = [torch.full((n % 3 + 1,), n) for n in range(rows)]
        tensors["ragged"] = torch.nested.as_nested_tensor(runs, layout=torch.jagged)
    return DataProto.from_dict(tensors, {"pair": [[n, n] for n in range(rows)]}, meta_info)


def rows_of(data):
    rows = data.batch["x"].tolist()
    assert len(data) == len(rows)
    assert data.batch["wide"].tolist() == [[n] * 3 for n in rows]
    assert data.non_tensor_batch["pair"].tolist() == [[n, n] for n in rows]
    if rows:
        runs = [run.tolist() for run in data.batch["ragged"].unbind()]
        assert runs == [[n] * (n % 3 + 1) for n in rows]
    return rows


@given(st.slices(7))
def test_slices_are_those_of_a_list(rows):
    assert rows_of(make(7)[rows]) == list(range(7))[rows]


@given(st.lists(st.integers(-5, 4)), st.sampled_from([list, np.array, torch.tensor]))
def test_indices_select_rows(indices, kind):
    assert rows_of(make(5)[kind(indices)]) == [index % 5 for index in indices]


@given(st.lists(st.booleans(), min_size=4, max_size=4), st.sampled_from([list, torch.tensor]))
def test_masks_select_rows(mask, kind):
    assert rows_of(make(4)[kind(mask)]) == [row for row in range(4) if mask[row]]


def test_an_int_gives_one_item_and_iteration_ends():
    item = make(3, step=1)[-1]
    assert (item.batch["x"], item.non_tensor_batch) == (2, {"pair": [2, 2]})
    assert item.meta_info == {"step": 1}
    assert len(list(make(3))) == 3


@given(st.integers(1, 9), st.integers(1, 11))
def test_cutting_and_joining_gives_the_batch_back(rows, size):
    data, expected = make(rows, step=1), list(range(rows))
    assert rows_of(DataProto.concat(data.split(size))) == expected
    padded, pad_size = pad_dataproto_to_divisor(data, size)
    assert pad_size < size
    assert rows_of(padded) == [n % rows for n in range(rows + pad_size)]
    chunks = [pickle.loads(pickle.dumps(chunk)) for chunk in padded.chunk(size)]
    assert [len(chunk) for chunk in chunks] == [len(padded) // size] * size
    joined = unpad_dataproto(DataProto.concat(chunks), pad_size)
    assert (rows_of(joined), joined.meta_info) == (expected, {"step": 1})


def test_a_pickled_chunk_carries_its_own_rows_only():
    wide = torch.zeros(16, 4096)
    ragged = torch.nested.as_nested_tensor(list(wide), layout=torch.jagged)
    tensors = {"wide": wide, "ragged": ragged, "deep": TensorDict({"wide": wide + 1}, [16])}
    data = DataProto.from_dict(tensors, {"array": wide.numpy()})
    for chunk in [*data.chunk(16)[::5], data[[3]]]:
        assert len(pickle.dumps(chunk)) < 1.2 * 4 * wide[0].nbytes


def test_repeat_and_reorder():
    data = make(3)
    assert rows_of(data.repeat()) == [0, 0, 1, 1, 2, 2]
    assert rows_of(data.repeat(2, interleave=False)) == [0, 1, 2, 0, 1, 2]
    assert rows_of(data.sample_level_repeat(torch.tensor([2, 0, 1]))) == [0, 0, 2]
    data.reorder(torch.tensor([2, 0, 1]))
    assert rows_of(data) == [2, 0, 1]


def test_the_iterator_covers_each_epoch_and_shuffles_by_seed():
    def order(**options):
        return [rows_of(part) for part in make(5).make_iterator(2, epochs=2, **options)]

    assert order(seed=1) == [[0, 1], [2, 3], [4]] * 2
    shuffle = {"dataloader_kwargs": {"shuffle": True}}
    assert order(seed=1, **shuffle) == order(seed=1, **shuffle) != order(seed=2, **shuffle)


def test_select_keeps_all_for_none_and_pop_takes_none():
    data = make(2, step=1)
    chosen = data.select(["x"], meta_info_keys=[])
    assert (set(chosen.batch.keys()), set(chosen.non_tensor_batch)) == ({"x"}, {"pair"})
    assert chosen.meta_info == {}
    data.select().batch["new"] = torch.zeros(2)
    popped = data.pop(["x"])
    assert (set(popped.batch.keys()), popped.non_tensor_batch, popped.meta_info) == ({"x"}, {}, {})
    assert set(data.batch.keys()) == {"wide", "ragged"}
    assert rows_of(data.union(popped)) == [0, 1]


def test_a_refused_change_leaves_the_batch_as_it_was():
    data = make(2, step=1)
    with pytest.raises(KeyError, match="Did you mean step"):
        data.pop(["x"], meta_info_keys=["stp"])
    with pytest.raises(ValueError, match=r"meta_info\['step'\]"):
        data.union(DataProto.from_dict({"y": torch.zeros(2)}, meta_info={"step": 2}))
    with pytest.raises(ValueError, match="unused name"):
        data.rename("x", "wide")
    assert rows_of(data) == [0, 1] and "y" not in data.batch


def test_rename_can_swap():
    data = make(2).rename(["x", "wide"], ["wide", "x"])
    assert data.batch["x"].shape == (2, 3)


def test_union_compares_shared_keys_deeply_and_nan_equals_nan():
    data = make(2, table={"a": np.array([np.nan])})
    data.batch["nan"] = torch.full((2,), torch.nan)
    other = copy.deepcopy(data.union(copy.deepcopy(data)))
    other.non_tensor_batch["pair"][1].append(0)
    with pytest.raises(ValueError, match=r"non_tensor_batch\['pair'\]"):
        data.union(other)


def test_concat_gathers_metrics_and_needs_the_rest_to_agree():
    parts = [make(1, step=1, metrics={"loss": 1}), make(1, metrics=[{"loss": 2}, {"kl": 3}])]
    assert DataProto.concat(parts).meta_info == {"step": 1, "metrics": {"loss": [1, 2], "kl": [3]}}
    with pytest.raises(ValueError, match="step"):
        DataProto.concat([make(1, step=1), make(1, step=2)])


def test_conversions_give_the_batch_back(tmp_path):
    data = make(3, step=1, names=["a", "b", "c"])
    data.save_to_disk(tmp_path / "batch")
    for back in (
        DataProto.load_from_disk(tmp_path / "batch"),
        DataProto.from_tensordict(data.to_tensordict()),
        DataProto.from_single_dict({**data.batch, **data.non_tensor_batch}, data.meta_info),
    ):
        assert (rows_of(back), back.meta_info) == ([0, 1, 2], data.meta_info)


def test_a_batch_needs_no_tensors():
    data = DataProto.from_dict(non_tensors={"text": ["a", "b"]}).to("cpu").repeat()
    back = DataProto.from_tensordict(DataProto.concat(data.chunk(2)).to_tensordict())
    assert (back.batch, back.non_tensor_batch["text"].tolist()) == (None, list("aabb"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DataProto.from_dict({"a": torch.zeros(2), "b": torch.zeros(3)}), "'b': 3"),
        (lambda: DataProto.from_dict({"a": torch.zeros(2)}, {"b": [1]}), "'b': 1"),
        (lambda: DataProto.from_dict(non_tensors={"a": "text"}), "meta_info"),
        (lambda: DataProto(TensorDict({}, [2, 2])), "one batch dimension"),
        (lambda: make(3).chunk(2), "3 rows do not make 2 equal"),
        (lambda: make(3).split(0), "1 or more"),
        (lambda: make(3)["x"], "columns are in"),
        (lambda: make(3).select(["wid"]), "Did you mean wide"),
        (lambda: make(3).union(make(2)), "rows differ"),
        (lambda: make(3).sample_level_repeat([1]), "rows differ"),
        (lambda: make(3, x=1).to_tensordict(), "Rename"),
        (lambda: DataProto.concat([make(1), make(1).select(["x"])]), "same keys"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        mistake()
