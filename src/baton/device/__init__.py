"""The only package that knows which hardware there is."""

from baton.device.graphs import Replayer as Replayer
from baton.device.hardware import attention_kernels as attention_kernels
from baton.device.hardware import compute_dtype as compute_dtype
from baton.device.hardware import free_bytes as free_bytes
from baton.device.hardware import get_device as get_device
from baton.device.hardware import is_out_of_memory as is_out_of_memory
from baton.device.hardware import release_memory as release_memory
from baton.device.hardware import reusing_memory as reusing_memory
from baton.device.packed import PackedLinear as PackedLinear
from baton.device.packed import can_pack as can_pack
from baton.device.sizes import Tuning as Tuning
from baton.device.sizes import tuning as tuning
