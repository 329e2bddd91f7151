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


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("bfloat16", (64, 128, 256)),
        pytest.param("float32", (64, 128, 256), marks=pytest.mark.slow),
        pytest.param("bfloat16", (512, 576), marks=pytest.mark.slow),  # Gemma 4's, and a latent
    ],
)
@pytest.mark.parametrize("capability", [pytest.param("80", marks=pytest.mark.slow), "90"])
def test_kernels_compile_within_shared_memory(capability, dtype, sizes, tmp_path):
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run(
        [sys.executable, script, capability, dtype, *map(str, sizes)],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    built = list(map(json.loads, done.stdout.splitlines()))
    expected = {(kernel, size) for kernel in KERNELS for size in sizes} | {("scan_step", 128)}
    assert {(b["kernel"], b["size"]) for b in built} == {
        (kernel, size)
        for kernel, size in expected
        if size in sizes and not (size == 576 and "gradient" in kernel)
    }
    assert [each for each in built if each["shared"] > SHARED_MEMORY] == []
    if dtype == "bfloat16":
        without = {each["kernel"] for each in built if not each["matrix units"]}
        assert without - {"scan_step"} == {"decode_merge"}
