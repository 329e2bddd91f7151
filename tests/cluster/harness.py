"""A real Ray cluster of two nodes, which contacts nobody and leaves nothing behind.

Each node has network and mount namespaces of its own, joined by one veth pair and with no other
route. Where those are not allowed, or with BATON_TEST_LOOPBACK=1, both nodes share loopback.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import injection
import psutil
from cluster.keeper import kill_descendants

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
CPUS_PER_NODE = 2
STORE_BYTES = 200 * 2**20
UNSHARE = ["unshare", "--net", "--mount"]


@cache
def can_isolate():
    if os.environ.get("BATON_TEST_LOOPBACK") == "1":
        return False
    trial = "ip link add eth0 type veth peer name eth1 && mount -t tmpfs none /tmp && nsenter -V"
    try:
        subprocess.run([*UNSHARE, "sh", "-c", trial], capture_output=True, text=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        warnings.warn(f"No namespaces, so both nodes share loopback: {cause}", stacklevel=1)
        return False
    return True


def wait_for(condition, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.2)
    return value


class Machine:
    def __init__(self, stack, folder, ip, token):
        self.folder, self.ip = folder, ip
        self.site = folder / "site"  # for packages that this machine alone has
        self.site.mkdir(parents=True)
        (folder / "home").mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
        self.environment = (
            inherited
            | injection.environment_of_a_silent_ray(folder / "home")
            | {
                "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
                "PYTHONPATH": os.pathsep.join(
                    filter(None, [str(self.site), os.environ.get("PYTHONPATH")])
                ),
                "HF_HUB_OFFLINE": "1",
                "CUDA_VISIBLE_DEVICES": "",  # two nodes must not both claim this machine's devices
                "RAY_TMPDIR": str(folder),
                "TMPDIR": str(folder),
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": token,
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # never guess an address
                "RAY_enable_worker_prestart": "0",
            }
        )
        self.keeper = subprocess.Popen(
            [*(UNSHARE if can_isolate() else []), sys.executable, HERE / "keeper.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context((folder / "log").open("w")),
            text=True,
            start_new_session=True,  # Ctrl-C must not end it before its children
        )
        stack.callback(self.keeper.communicate, timeout=60)
        assert self.keeper.stdout.readline() == "ready\n", self.log
        self.enter = ["nsenter", f"-t{self.keeper.pid}", "-n", "-m"] if can_isolate() else []

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def configure(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True, timeout=30)

    def replace_file(self, path, text):
        (own := self.folder / Path(path).name).write_text(text)
        self.configure("mount", "--bind", own, path)

    def spawn(self, *command):
        order = {"args": list(map(str, command)), "env": self.environment, "cwd": str(self.folder)}
        print(json.dumps(order), file=self.keeper.stdin, flush=True)

    def processes(self):
        return psutil.Process(self.keeper.pid).children(recursive=True)

    def kill(self):
        """End the node with all its workers at once, and let none of them say goodbye."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        kill_descendants(psutil.Process(self.keeper.pid))


class Cluster:
    """`private` is a folder that only the head sees, where `can_isolate()`; all see `shared`."""

    def __init__(self, stack):
        # Not pytest's folder, which is too deep for the names of Ray's sockets.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        self.private, self.shared = root / "private", root / "shared"
        self.private.mkdir()
        self.shared.mkdir()
        # The second node sorts first, so that rank 0 need not be beside the driver.
        ips = ["10.0.0.2", "10.0.0.1"] if can_isolate() else ["127.0.0.1"] * 2
        token = secrets.token_hex(32)
        self.head = Machine(stack, root / "a", ips[0], token)
        self.second = Machine(stack, root / "b", ips[1], token)
        if can_isolate():
            self._wire()
        self._start_head()
        self.start_second()

    def _wire(self):
        pair = f"ip link add eth0 type veth peer name eth0 netns {self.second.keeper.pid}"
        self.head.configure(*pair.split())
        for machine in (self.head, self.second):
            machine.configure("ip", "address", "add", f"{machine.ip}/24", "dev", "eth0")
            machine.configure("ip", "link", "set", "eth0", "up")
            machine.configure("ip", "link", "set", "lo", "up")
            # As on many real machines, the host name says nothing about how to reach the node.
            machine.replace_file("/etc/hosts", f"127.0.0.1 localhost {socket.gethostname()}\n")
            if Path("/etc/nsswitch.conf").exists():
                machine.replace_file("/etc/nsswitch.conf", "hosts: files\n")
        for folder in (self.private, self.head.folder):
            self.second.configure("mount", "-t", "tmpfs", "none", folder)

    def _start_head(self):
        port, dashboard, agent, client = _free_ports(4)
        self.address = f"{self.head.ip}:{port}"
        self.dashboard = f"http://127.0.0.1:{dashboard}"
        self.head.spawn(
            *(BIN / "ray", "start", "--head", "--block", "--disable-usage-stats"),
            *(f"--node-ip-address={self.head.ip}", f"--port={port}"),
            *("--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard}"),
            *(f"--dashboard-agent-listen-port={agent}", f"--ray-client-server-port={client}"),
            *("--min-worker-port=0", "--max-worker-port=0"),
            *(f"--num-cpus={CPUS_PER_NODE}", "--num-gpus=0"),
            f"--object-store-memory={STORE_BYTES}",
        )
        started = self.head.folder / "ray/ray_current_cluster"
        try:
            wait_for(started.exists, "the head node")
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.head.log}") from None

    def start_second(self):
        settings = {
            "gcs_address": self.address,
            "node_ip_address": self.second.ip,
            "temp_dir": str(self.second.folder / "ray"),
            "dashboard_agent_listen_port": _free_ports(1)[0],
            "num_cpus": CPUS_PER_NODE,
            "num_gpus": 0,
            "object_store_memory": STORE_BYTES,
        }
        self.second.spawn(sys.executable, HERE / "second_node.py", json.dumps(settings))
        assert self.ask("nodes", 2) == 2, self.second.log

    @contextmanager
    def start(self, *command, cwd=None, environment=None):
        """Run a command on the head node. Its output collects in the file `process.output`."""
        cwd = cwd or self.private
        with tempfile.NamedTemporaryFile(dir=self.head.folder) as output:
            process = psutil.Popen(
                [*self.head.enter, *([f"--wd={cwd}"] if can_isolate() else []), *map(str, command)],
                cwd=cwd,
                env=self.head.environment | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            process.output = Path(output.name)
            try:
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    kill_descendants(process)
                    process.kill()
                process.wait()
                print(process.output.read_text())  # pytest shows it when the test fails

    def run(self, *command, timeout_s=240, **options):
        """The exit status and the output."""
        with self.start(*command, **options) as process:
            return process.wait(timeout_s), process.output.read_text()

    def ask(self, name, *arguments):
        """What a function of driver.py returns when it runs on the head node."""
        status, output = self.run(*self.asking(name, *arguments))
        assert status == 0, output + self.second.log
        return answer_in(output)

    def asking(self, name, *arguments):
        """The command of `ask`."""
        return sys.executable, HERE / "driver.py", json.dumps([self.address, name, *arguments])


def answer_in(output):
    return json.loads(output.rpartition("answer: ")[2].splitlines()[0])


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        yield Cluster(stack)


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]
