"""What the tests of `baton export` compare."""

import json

import torch
from transformers import AutoModelForCausalLM

from baton.checkpoint.export.folder import export_model

IDS = torch.tensor([[1, 40, 41, 7, 200, 9]])
MOE = {"num_local_experts": 3, "num_experts_per_tok": 2}


def export(source, out, dtype=None, trust=False):
    return export_model(str(source), out, dtype=dtype, trust_remote_code=trust)


def load(folder, kind=AutoModelForCausalLM, **settings):
    net, report = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(report.values()), report
    return net


@torch.no_grad()
def logprobs(net):
    return net(IDS, use_cache=False).logits.float().log_softmax(-1)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weight_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("model*.safetensors*")}


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
