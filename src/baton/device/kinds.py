"""What each kind of device is called by Ray, by torch.distributed and in the environment."""

from typing import NamedTuple


class Kind(NamedTuple):
    resource: str
    backend: str
    visible_devices: str


KINDS = {
    "cuda": Kind("GPU", "nccl", "CUDA_VISIBLE_DEVICES"),
    "npu": Kind("NPU", "hccl", "ASCEND_RT_VISIBLE_DEVICES"),
    # Ray hands out logical GPUs through this variable, also where there are no real ones.
    "cpu": Kind("CPU", "gloo", "CUDA_VISIBLE_DEVICES"),
}
ACCELERATORS = [kind for name, kind in KINDS.items() if name != "cpu"]
