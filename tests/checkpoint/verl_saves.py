"""Our imitation of how verl's FSDP ranks save. As a script: FOLDER RANK, for each of four ranks."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

RANKS = 4


def save(role, state, rank=0, ranks=1):
    role.mkdir(parents=True, exist_ok=True)
    torch.save(state, role / f"model_world_size_{ranks}_rank_{rank}.pt")
    if rank == 0:
        (role / "fsdp_config.json").write_text(json.dumps({"world_size": ranks}))


def fsdp2(net, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*net.model.layers, net):
        fully_shard(module, mesh=mesh)
    return net.state_dict()


def fsdp1(net, mesh):
    is_hybrid = mesh is not None and mesh.ndim == 2
    net = FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy([type(net.model.layers[0])]),
        device_id=torch.device("cpu"),
        device_mesh=mesh,
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if is_hybrid else "FULL_SHARD"],
    )
    with FullyShardedDataParallel.state_dict_type(net, StateDictType.SHARDED_STATE_DICT):
        return net.state_dict()


class LoraLayer(nn.Module):
    """With PEFT's names."""

    def __init__(self, base, rank, alpha):
        super().__init__()
        self.base_layer, self.scale = base, alpha / rank
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, base.out_features, bias=False)})

    def forward(self, x):
        return self.base_layer(x) + self.scale * self.lora_B["default"](self.lora_A["default"](x))


def add_lora(net, rank, alpha):
    """Returns the state dict that PEFT would give."""
    for layer in net.model.layers:
        layer.self_attn.q_proj = LoraLayer(layer.self_attn.q_proj, rank, alpha)
        layer.mlp.up_proj = LoraLayer(layer.mlp.up_proj, rank, alpha)
    return {f"base_model.model.{name}": values for name, values in net.state_dict().items()}


def as_if_on_cuda(path):
    """Name cuda wherever the pickle names cpu: in meshes, placements and storages."""
    reader = torch._C.PyTorchFileReader(str(path))
    records = {name: reader.get_record(name) for name in reader.get_all_records()}
    assert b"X\x03\0\0\0cpu" in records["data.pkl"]
    records["data.pkl"] = records["data.pkl"].replace(b"X\x03\0\0\0cpu", b"X\x04\0\0\0cuda")
    del reader
    writer = torch._C.PyTorchFileWriter(str(path))
    for name, data in records.items():
        if name not in ("version", ".data/version", ".data/serialization_id"):
            writer.write_record(name, data, len(data))
    writer.write_end_of_file()


def main(folder, rank):
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    flat = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    nets = {name: AutoModelForCausalLM.from_pretrained(folder / name) for name in ("tied", "moe")}
    for case, name, shard, mesh in [
        ("fsdp2", "tied", fsdp2, flat),
        ("fsdp2-hybrid", "tied", fsdp2, hybrid),
        ("fsdp2-moe", "moe", fsdp2, flat),
        ("fsdp1", "tied", fsdp1, flat),
        ("fsdp1-hybrid", "tied", fsdp1, hybrid),
        ("fsdp1-no-mesh", "tied", fsdp1, None),
    ]:
        save(folder / case, shard(copy.deepcopy(nets[name]), mesh), rank, RANKS)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
