"""A real S3-compatible server on loopback: `rclone serve s3` over a temporary folder."""

import ctypes
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import fsspec.config
import pytest

BUCKET, KEY, SECRET = "bucket", "dummy-key", "dummy-secret"


class S3Server:
    """Calling it gives a fresh `s3://bucket/prefix`. Its objects are the files under `root`."""

    def __init__(self, program, folder):
        self.root, self._folder, self._program = folder / "data", folder, program
        self._numbers, self._process = itertools.count(), None
        (self.root / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __call__(self):
        return f"s3://{BUCKET}/prefix-{next(self._numbers)}"

    def path_of(self, url):
        return self.root / str(url).removeprefix("s3://")

    @property
    def environment(self):
        """With these, a client reads no real credentials and asks no other host for any."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # botocore's own pauses would slow the tests of outages
            # rclone answers a request for a range with the whole object's checksum.
            "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
            "FSSPEC_CONFIG_DIR": str(self._folder / "none"),
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    def start(self):
        command = [self._program, "serve", "s3", self.root, "--addr", f"127.0.0.1:{self.port}"]
        command += ["--auth-key", f"{KEY},{SECRET}", "--config", ""]
        log = self._folder / "log"
        with log.open("a") as file:
            self._process = subprocess.Popen(
                command,
                env={"HOME": str(self._folder)},
                stdout=file,
                stderr=file,
                preexec_fn=_ending_with_parent(),
            )
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        self.stop()
        raise RuntimeError(f"rclone did not start:\n{log.read_text()}")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        """It then sees what was added or removed under `root`, and has lost unfinished uploads."""
        self.stop()
        self.start()


def _ending_with_parent():
    if sys.platform == "linux":
        return partial(ctypes.CDLL(None).prctl, 1, int(signal.SIGKILL))  # PR_SET_PDEATHSIG


def _find_rclone():
    for program in (shutil.which(Path(sys.prefix, "rclone/bin/rclone")), shutil.which("rclone")):
        if program:
            listed = subprocess.run([program, "serve", "--help"], capture_output=True, text=True)
            if "\n  s3 " in listed.stdout:
                return program
    pytest.skip("needs rclone 1.65 or later, which `make test` installs with micromamba")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server. Processes that start after it inherit the way to it."""
    server = S3Server(_find_rclone(), tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        for scheme in ("s3", "s3a"):  # this process has read the user's settings already
            patch.delitem(fsspec.config.conf, scheme, raising=False)
        server.start()
        yield server
        server.stop()
