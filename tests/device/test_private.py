"""What baton and its libraries make for their own use is closed to other users, at any umask."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from baton.device.kernels import compiled
from baton.engines.hosted import HostProcess

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
NOBODY = 65534


@pytest.fixture(autouse=True)
def open_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # so that it is put back afterwards
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def answer(tmp_path):
    (source := tmp_path / "answer.c").write_text("int answer(void) { return 42; }")

    def call():
        compiled.cache_clear()
        return compiled(source).answer()

    yield call
    compiled.cache_clear()


def is_private(path):
    status = Path(path).stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def test_kernels_are_private_and_one_that_others_could_write_is_built_again(answer, tmp_path):
    assert answer() == 42
    [kept] = (folder := tmp_path / "cache/baton").iterdir()
    assert is_private(folder) and is_private(kept)
    folder.chmod(0o777)
    kept.unlink()
    kept.write_text("another user's")
    assert answer() == 42
    assert is_private(folder) and is_private(kept)


@as_root
def test_another_users_cache_is_not_used(answer, tmp_path):
    (folder := tmp_path / "cache/baton").mkdir(parents=True)
    os.chown(folder, NOBODY, NOBODY)
    assert answer() == 42
    assert not list(folder.iterdir())


@pytest.mark.parametrize("owner", [-1, pytest.param(NOBODY, marks=as_root)])
def test_an_engine_makes_only_private_files_and_has_a_private_cache(owner):
    os.chown(cache_dir(), owner, -1)
    host = HostProcess("vllm", [""])
    try:
        status = Path(f"/proc/{host.pid}/status").read_text()
    finally:
        os.kill(host.pid, signal.SIGKILL)
        host.close()
    assert re.search(r"Umask:\s+0077", status)
    assert is_private(cache_dir())


@pytest.mark.slow
def test_nixl_opens_no_shared_memory_to_the_users_group(monkeypatch):
    pytest.importorskip("nixl")
    monkeypatch.delenv("UCX_TLS", raising=False)
    program = """
import torch
from baton.sync.transports import NixlEngine
engine = NixlEngine()
engine.address = "127.0.0.1"
engine.prepare([torch.zeros(8)])
print(open("/proc/self/maps").read())
"""
    maps = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "ucx_shm_posix" in maps and "/SYSV" not in maps
