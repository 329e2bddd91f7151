"""`DataProto`: the batch that verl's workers exchange. baton's own stages use typed records.

Nothing in baton imports this package, and `baton.controller.proto.DataProto` is in users' pickles.
"""

from baton.controller.proto.batch import DataProto as DataProto
from baton.controller.proto.batch import DataProtoItem as DataProtoItem
from baton.controller.proto.columns import union_numpy_dict as union_numpy_dict
from baton.controller.proto.columns import union_tensor_dict as union_tensor_dict
from baton.controller.proto.reshaping import all_gather_data_proto as all_gather_data_proto
from baton.controller.proto.reshaping import collate_fn as collate_fn
from baton.controller.proto.reshaping import fold_batch_dim as fold_batch_dim
from baton.controller.proto.reshaping import pad_dataproto_to_divisor as pad_dataproto_to_divisor
from baton.controller.proto.reshaping import unfold_batch_dim as unfold_batch_dim
from baton.controller.proto.reshaping import unpad_dataproto as unpad_dataproto
