"""What verl's recipes call on batches, workers and pools, beyond what baton's own workers use."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from baton.controller import (
    DataProto,
    Dispatch,
    LocalWorkerGroup,
    Worker,
    all_gather_data_proto,
    collate_fn,
    fold_batch_dim,
    make_nd_compute_dataproto_dispatch_fn,
    register,
    unfold_batch_dim,
    union_numpy_dict,
    union_tensor_dict,
)


def make(rows):
    wide = torch.arange(rows * 4).reshape(rows, 4)
    pairs = [[f"{n}a", f"{n}b"] for n in range(rows)]
    return DataProto.from_dict({"wide": wide, "n": torch.arange(rows)}, {"pair": pairs}, {"k": 1})


def plain(data):
    return {key: each.tolist() for key, each in {**data.batch, **data.non_tensor_batch}.items()}


def test_folding_groups_adjacent_rows_and_unfolding_undoes_it():
    data = make(6)
    folded = fold_batch_dim(data, 2)
    assert plain(folded) == {key: [rows[:3], rows[3:]] for key, rows in plain(make(6)).items()}
    assert plain(unfold_batch_dim(folded)) == plain(data) == plain(make(6))
    assert (len(folded), folded.meta_info) == (2, {"k": 1})


def test_column_chunks_become_rows():
    assert plain(make(2).unfold_column_chunks(2, ["wide", "pair"])) == {
        "wide": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "n": [0, 0, 1, 1],
        "pair": [["0a"], ["0b"], ["1a"], ["1b"]],
    }
    assert plain(make(2).unfold_column_chunks(3)) == plain(make(2).repeat(3))


@pytest.mark.parametrize(("candidate", "copied"), [("", 2), ("first", 0)])
def test_padding_appends_copies_of_a_row(candidate, copied):
    data = make(3)
    data.padding(2, candidate)
    assert plain(data) == plain(make(3)[[0, 1, 2, copied, copied]])


def test_a_data_loader_gives_the_batches_that_split_does():
    loader = torch.utils.data.DataLoader(make(5), batch_size=2, collate_fn=collate_fn)
    assert list(map(plain, loader)) == list(map(plain, make(5).split(2)))


def test_unions_add_to_the_first():
    tensors, arrays = make(2).batch, make(2).non_tensor_batch
    more = TensorDict({"n": torch.arange(2), "new": torch.ones(2)}, [2])
    assert union_tensor_dict(tensors, more) is tensors and tensors["new"].tolist() == [1, 1]
    assert union_numpy_dict(arrays, {**make(2).non_tensor_batch, "new": np.ones(2)}) is arrays
    assert list(arrays) == ["pair", "new"]


def inconsistent():
    data = make(2)
    data.non_tensor_batch["short"] = np.ones(1)
    data.check_consistency()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fold_batch_dim(make(5), 2), "5 rows do not fold into 2"),
        (lambda: unfold_batch_dim(make(2)), "'n' has the shape"),
        (lambda: make(2).unfold_column_chunks(3, ["wide"]), "that 3 divides"),
        (lambda: DataProto.from_dict({"x": torch.ones(2, 2)}, num_batch_dims=2), "one batch dim"),
        (lambda: union_tensor_dict(make(2).batch, make(3).batch), "sizes differ"),
        (lambda: union_tensor_dict(make(2).batch, make(2).batch + 1), "different values"),
        (lambda: union_numpy_dict({"x": np.ones(2)}, {"x": np.zeros(2)}), "different values"),
        (inconsistent, "numbers of rows differ"),
        (lambda: Worker().set_dispatch_collect("m", **Worker().get_dispatch_collect()), "got 0"),
    ],
)
def test_a_mismatch_is_caught_as_in_verl_too(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, AssertionError)


def test_a_batch_describes_itself(capsys):
    assert "  wide: (2, 4) torch.int64" in make(2).get_data_info().splitlines()
    DataProto.from_dict({"x": torch.empty(2**20, 128, device="meta")}).print_size("ours")
    assert capsys.readouterr().out == "ours, batch: 0.5 GiB, non_tensor_batch: 0 GiB\n"


def test_the_name_in_saved_files_is_still_the_class():
    assert pickle.loads(b"cbaton.controller.proto\nDataProto\n.") is DataProto


class Outer(Worker):
    def __init__(self):
        super().__init__()
        inner = Worker()
        inner._register_dispatch_collect_info("train", self.rank // 2, self.rank % 2 == 1)
        self.set_dispatch_collect("actor", **inner.get_dispatch_collect())

    @register(make_nd_compute_dataproto_dispatch_fn("actor"))
    def sign(self, data):
        data.batch["n"] = torch.full((len(data),), self.rank)
        return data


def test_a_worker_takes_the_mesh_of_one_that_it_holds():
    assert LocalWorkerGroup(Outer, world_size=4).sign(make(4)).batch["n"].tolist() == [1, 1, 3, 3]


def fused_class():
    from baton.controller.ray import RayClassWithInitArgs, create_colocated_worker_raw_cls

    class Scaler(Worker):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        @register(Dispatch.ONE_TO_ALL)
        def scale(self, number):
            return number * self.factor + self.rank

    roles = {"a": RayClassWithInitArgs(Scaler, 2), "b": RayClassWithInitArgs(Scaler, factor=10)}

    class Both(create_colocated_worker_raw_cls(roles)):
        @register(Dispatch.ONE_TO_ALL)
        def chain(self, number):
            return self.b.scale(self.a.scale(number))

        @register(Dispatch.DP_COMPUTE_METRIC)
        def gathered(self, data):
            all_gather_data_proto(data, None)
            return data

    return Both


@pytest.mark.cluster
def test_a_fused_subclass_on_a_named_pool_calls_its_roles_and_gathers(make_group):
    from baton.controller.ray import ResourcePoolManager

    pools = ResourcePoolManager({"all": [2]}, {"actor": "all"})
    pools.create_resource_pool()
    try:
        group = make_group(pools.get_resource_pool("actor"), fused_class())
        group.fuse(["a"])
        assert (group.chain(1), group.a.scale(1), pools.get_n_gpus()) == ([20, 31], [2, 3], 2)
        group.init_process_group()
        assert list(map(plain, group.gathered(make(5)))) == [plain(make(5))] * 2
    finally:
        pools.get_resource_pool("actor").release()
