"""`DataProto`: the batch that verl's workers exchange. baton's own stages use typed records.

Nothing in baton imports this package, and `baton.controller.proto.DataProto` is in users' pickles.
"""

from baton.controller.proto.batch import DataProto, DataProtoItem
from baton.controller.proto.columns import union_numpy_dict, union_tensor_dict
from baton.controller.proto.reshaping import (
    all_gather_data_proto,
    collate_fn,
    fold_batch_dim,
    pad_dataproto_to_divisor,
    unfold_batch_dim,
    unpad_dataproto,
)

__all__ = [
    "DataProto",
    "DataProtoItem",
    "all_gather_data_proto",
    "collate_fn",
    "fold_batch_dim",
    "pad_dataproto_to_divisor",
    "unfold_batch_dim",
    "union_numpy_dict",
    "union_tensor_dict",
    "unpad_dataproto",
]
