"""Peak memory of an export of SmolLM2-135M with AdamW state. Linux only: `python THIS_FILE`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.checkpoint import CheckpointManager
from baton.checkpoint.export.folder import export_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_mb():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def save(step):
    net = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer, ids = torch.optim.AdamW(net.parameters()), torch.tensor([[1, 2, 3]])
    net(ids, labels=ids).loss.backward()
    optimizer.step()
    manager = CheckpointManager(net, optimizer, None, AutoTokenizer.from_pretrained(MODEL))
    manager.save_checkpoint(step)
    manager.wait()
    print(f"checkpoint: {sum(p.stat().st_size for p in step.rglob('*')) / 1e6:.0f} MB")


def measure(step, dtype):
    out, before, start = Path(step).with_name(dtype), peak_mb(), time.monotonic()
    export_model(step, out, dtype=dtype, trust_remote_code=False)
    print(
        f"{dtype}: {(out / 'model.safetensors').stat().st_size / 1e6:.0f} MB of weights in "
        f"{time.monotonic() - start:.1f} s; peak {peak_mb():.0f} MB, {before:.0f} MB after imports"
    )


if __name__ == "__main__" and sys.argv[1:]:
    measure(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "step"))
        for dtype in ("bfloat16", "float32"):
            subprocess.run([sys.executable, __file__, f"{folder}/step", dtype], check=True)
