"""Each Triton kernel compiles for an A100 and an H100, with the block sizes that plans give it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

triton_kernels = pytest.importorskip("baton.attention.triton_kernels")
KERNELS = {name for name in vars(triton_kernels) if name.startswith(("tree_", "decode_"))}
SHARED_MEMORY = 99 * 1024  # for a program on an A10 or L40S. An A100 has 163 KiB, and an H100 227.


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_within_shared_memory(capability, dtype, tmp_path):
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run(
        [sys.executable, script, capability, dtype, "64", "128", "256"],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    built = list(map(json.loads, done.stdout.splitlines()))
    assert {(b["kernel"], b["size"]) for b in built} == {
        (kernel, size) for kernel in KERNELS for size in (64, 128, 256)
    }
    assert [each for each in built if each["shared"] > SHARED_MEMORY] == []
    if dtype == "bfloat16":
        assert {each["kernel"] for each in built if not each["matrix units"]} == {"decode_merge"}
