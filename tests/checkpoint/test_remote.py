"""Remote storage: a real S3 server, and the Arrow wrapper that serves HDFS over a local disk."""

import errno
import gc
import itertools
import random
import sys
import time
from pathlib import Path
from threading import Thread
from unittest.mock import Mock

import fsspec
import pytest
import s3fs
import torch
from checkpoint.proxy import Proxy
from checkpoint.training import Script, assert_same, file_of, flip, steps_in
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import LocalFileSystem

from baton.checkpoint import CheckpointError, CheckpointManager, find_latest_ckpt_path, remote
from baton.checkpoint.storage import storage_path
from baton.errors import DamagedCheckpointError

MIB = 2**20


class ArrowDisk(ArrowFSWrapper):
    def __init__(self, **options):
        super().__init__(LocalFileSystem(), **options)


fsspec.register_implementation("arrowdisk", ArrowDisk, clobber=True)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Each failure reaches baton, which tries four times."""
    monkeypatch.setattr(remote, "PAUSES_S", (0.01,) * 3)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(remote, "PART_BYTES", 5 * MIB)


@pytest.fixture(params=["disk", "s3", "arrow"])
def root(request, tmp_path):
    if request.param == "s3":
        return storage_path(request.getfixturevalue("s3")())
    return storage_path(f"{'arrowdisk://' * (request.param == 'arrow')}{tmp_path}/root")


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3.port) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        remote._connect.cache_clear()
        yield server
        remote._connect.cache_clear()
        server.ended.set()
        server.shutdown()


def test_every_kind_of_place_behaves_alike(root):
    file = root / "a/b/file"
    assert root.names() == []
    for call in (file.read, file.size):
        with pytest.raises(FileNotFoundError):
            call()
    file.write(lambda: [b"12", memoryview(b"345")])
    (root / "a/empty").write(list)
    for data in (b"old", b"newer"):
        (root / "ab").put(data)
        assert (root / "ab").read() == data
    assert (root.names(), (root / "a").names(), file.names()) == (["a", "ab"], ["b", "empty"], [])
    assert (file.size(), (root / "a/empty").read()) == (5, b"")
    with file.reading() as read_into:
        for start in (2, 0, 3):
            read_into(start, memoryview(buffer := bytearray(2)))
            assert buffer == b"12345"[start : start + 2]
        with pytest.raises(OSError, match="ends too early"):
            read_into(4, memoryview(buffer))
    (root / "a").remove_if_empty()
    (root / "ab").remove_if_empty()
    assert file.read() == b"12345"
    for name in ("a", "a", "absent"):
        (root / name).remove()
    assert root.names() == ["ab"]
    (root / "ab").remove()
    assert root.names() == []


@pytest.mark.parametrize("name", ["lr[12]", "lr*", "lr?", "lr::1", "lr #1 %41+é"])
def test_a_name_means_only_itself(root, name):
    for each in ("lr1", name):
        (root / each / "file").put(each.encode())
    assert (root / name).names() == ["file"] and (root / name / "file").read() == name.encode()
    (root / name).remove()
    assert root.names() == ["lr1"]


def test_a_series_resumes_and_is_pruned(root):
    for step in (1, 2, 3):
        script = Script(seed=step).train()
        script.save(root, step, keep=2)
    resumed = Script()
    assert resumed.resume(f"{root}/") == 3
    assert_same(resumed.state(), script.state())
    assert root.names() == ["global_step_2", "global_step_3", "latest_checkpointed_iteration.txt"]


@pytest.mark.parametrize("size", [10, 6 * MIB])
@pytest.mark.parametrize("root", ["s3", "arrow"], indirect=True)
def test_an_upload_that_stops_leaves_no_short_file(root, size):
    def pieces():
        yield bytes(size)
        raise CheckpointError("abandoned")

    with pytest.raises(CheckpointError, match="abandoned"):
        (root / "file").write(pieces)
    gc.collect()
    assert root.names() == []


def test_another_process_s_changes_are_seen_at_once(s3):
    root = s3()
    paths = [Script().save(root, step) for step in (1, 2)]
    assert find_latest_ckpt_path(root) == paths[1]
    flip(file_of(s3.path_of(paths[1]), "shard_0.safetensors"), -1)
    assert find_latest_ckpt_path(root) == paths[0]
    s3.path_of(paths[0]).rename(s3.path_of(root) / "global_step_7")
    s3.restart()
    assert find_latest_ckpt_path(root) == f"{root}/global_step_7"


def test_a_missing_bucket_is_named_and_not_created(s3):
    root = "s3://absent/run"
    for call in (
        lambda: Script().save(root, 1),
        lambda: Script().manager.load_checkpoint(root),
        lambda: find_latest_ckpt_path(root),
    ):
        with pytest.raises(CheckpointError, match="There is no bucket absent"):
            call()
    file = storage_path(root)
    for call in (file.size, file.names, lambda: file.put(b"1"), lambda: file.write(lambda: [b"1"])):
        with pytest.raises(OSError, match="There is no bucket absent"):
            call()
    assert not (s3.root / "absent").exists()


def test_a_bucket_outlives_the_checkpoint_at_its_root(s3):
    (s3.root / "ckpt-1").mkdir()
    s3.restart()
    manager = Script().manager
    manager.save_checkpoint("s3://ckpt-1", None, 1, 1)
    assert manager.load_checkpoint("s3://ckpt-1/") == 1
    manager.remove_previous_save_local_path("s3://ckpt-1")
    assert list((s3.root / "ckpt-1").iterdir()) == []


@pytest.mark.parametrize("fault", [503, "cut", "lose"])
def test_a_flaky_connection_costs_only_retries(s3, proxy, caplog, fault):
    root, script, resumed = s3(), Script().train(), Script(seed=1)
    script.save(root, 1)
    turns, state = itertools.count(), random.getstate()
    proxy.fault = lambda *_: fault if next(turns) % 11 < 2 else None  # aiohttp hides a single one
    script.save(root, 2, keep=1)
    assert random.getstate() == state
    assert resumed.resume(root) == 2
    assert_same(resumed.state(), script.state())
    assert steps_in(s3.path_of(root)) == [2]
    assert "Trying again" in caplog.text and "passed over" not in caplog.text


@pytest.mark.parametrize("fault", [403, 502, "drop", pytest.param("hang", marks=pytest.mark.slow)])
def test_an_outage_or_a_refusal_is_neither_damage_nor_absence(
    s3, proxy, monkeypatch, caplog, fault
):
    root, script = s3(), Script()
    path = script.save(root, 1)
    if fault == "hang":
        monkeypatch.setattr(remote, "DEADLINE_S", 0.2)
    for victim, call in [
        ("", lambda: find_latest_ckpt_path(root)),
        ("shard_0", lambda: script.manager.load_checkpoint(path)),
        ("shard_0", lambda: script.save(root, 1, keep=1)),
    ]:
        proxy.fault = lambda _, path, victim=victim: fault if victim in path else None
        caplog.clear()
        with pytest.raises(CheckpointError, match="failed to") as caught:
            call()
        assert not isinstance(caught.value, DamagedCheckpointError)
        retried = caplog.text.count("Trying again")
        assert retried == 0 if fault == 403 else retried >= 3
    monkeypatch.setattr(remote, "DEADLINE_S", 30)
    proxy.ended.set()
    proxy.fault = lambda *_: None
    assert script.resume(root) == 1


def test_a_request_that_gets_no_answer_is_made_again(s3, proxy, monkeypatch, caplog):
    file, faults = storage_path(s3()) / "file", ["hang"]
    file.put(b"data")
    monkeypatch.setattr(remote, "DEADLINE_S", 1)
    proxy.fault = lambda *_: faults.pop() if faults else None
    assert file.read() == b"data" and "no answer within 1 s" in caplog.text


def test_a_commit_that_seems_to_fail_and_arrives_late_finds_its_files(s3, proxy):
    root, manifest = s3(), "global_step_1/manifest.json"
    Script().save(root, 1)
    proxy.fault = lambda method, path: 503 if method == "PUT" and manifest in path else None
    before, script = set(s3.path_of(root).glob("*/state-*")), Script(seed=1)
    with pytest.raises(CheckpointError):
        script.save(root, 1)
    (folder,) = set(s3.path_of(root).glob("*/state-*")) - before
    proxy.fault = lambda *_: None
    (storage_path(root) / manifest).put((folder / "manifest.json").read_bytes())
    resumed = Script(seed=2)
    resumed.resume(root)
    assert_same(resumed.state(), script.state())


@pytest.mark.parametrize("stage", ["uploads", "partNumber=2", "POST"])
def test_a_large_file_goes_in_parts_and_survives_a_failure_at_each_stage(s3, proxy, stage):
    file, data, faults = storage_path(s3()) / "file", random.Random(0).randbytes(11 * MIB), ["drop"]

    def fault(method, path):
        return (
            faults.pop()
            if faults and stage in (method if "uploadId" in path else "") + path
            else None
        )

    proxy.fault = fault
    file.write(lambda: (data[start : start + MIB] for start in range(0, len(data), MIB)))
    assert not faults and file.read() == data


def test_an_upload_survives_a_restart_of_the_server(s3, monkeypatch, caplog):
    file, restarts = storage_path(s3()) / "file", [s3.start, s3.stop]
    clock = Mock(wraps=time, sleep=lambda _: restarts and restarts.pop()())
    monkeypatch.setattr("baton.support.retry.time", clock)

    def pieces():
        yield bytes(6 * MIB)
        if len(restarts) == 2:
            restarts.pop()()
        yield bytes(6 * MIB)

    file.write(pieces)
    assert file.size() == 12 * MIB and "Trying again" in caplog.text


def test_an_upload_that_the_server_has_forgotten_starts_again(s3):
    file, restarts = storage_path(s3()) / "file", [s3.restart]

    def pieces():
        yield bytes(6 * MIB)
        while restarts:
            restarts.pop()()
        yield bytes(6 * MIB)

    file.write(pieces)
    assert file.size() == 12 * MIB


def test_a_thousand_tensors_take_a_few_requests(s3, proxy):
    root = s3()
    manager = CheckpointManager(torch.nn.ParameterList(torch.ones(1000, 8).unbind()))
    manager.save_checkpoint(root)
    manager.load_checkpoint(root)
    assert len([path for _, path in proxy.requests if "shard_0" in path]) <= 6


def test_access_to_a_prefix_alone_is_enough(s3, proxy):
    root = s3()
    proxy.fault = lambda _, path: None if "prefix-" in path else 403
    assert find_latest_ckpt_path(root) is None
    Script().save(root, 1, keep=1)
    assert Script().resume(root) == 1


@pytest.mark.parametrize(
    ("error", "kind", "attempts"),
    [
        (OSError("Forbidden: b/run"), PermissionError, 1),
        (type("HttpError", (Exception,), {"code": 429})(), OSError, 4),
        (type("HttpError", (Exception,), {"code": 401})(), OSError, 1),
        (ValueError("Bad Request: b/run"), OSError, 1),
        (OSError(255, "HDFS list directory failed"), OSError, 4),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), OSError, 1),
        (FileNotFoundError("even the root"), OSError, 4),
    ],
)
def test_errors_in_the_style_of_gcs_and_hdfs_are_told_apart(monkeypatch, error, kind, attempts):
    listing = Mock(side_effect=error)
    monkeypatch.setattr(ArrowDisk, "ls", listing)
    monkeypatch.setattr(ArrowDisk, "info", Mock(side_effect=error))
    with pytest.raises(OSError, match="failed to list") as caught:
        storage_path("arrowdisk:///run").names()
    assert (caught.type, listing.call_count) == (kind, attempts)


def test_a_missing_driver_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(CheckpointError, match=r"pip install 'gcsfs>="):
        storage_path("gs://bucket/run")


def test_missing_hadoop_says_what_to_install(monkeypatch):
    def unloadable(**_):
        raise OSError("Unable to load libhdfs: ./libhdfs.so: cannot open shared object file")

    monkeypatch.setattr("pyarrow.fs.HadoopFileSystem", unloadable)
    with pytest.raises(CheckpointError, match="Install Java and Hadoop"):
        find_latest_ckpt_path("hdfs:///run")


@pytest.mark.parametrize(
    ("path", "message"),
    [("s4://b/run", "No driver knows"), (Path("s3://b/run"), "one slash"), ("s3://", "no bucket")],
)
def test_a_mistaken_url_is_explained(path, message):
    with pytest.raises(CheckpointError, match=message):
        storage_path(path)
