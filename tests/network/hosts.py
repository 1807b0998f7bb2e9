"""A private network of hosts, with a Ray cluster and an S3 server on it, and faults to inflict.

    with private_network() as network:
        network.start_cluster(nodes=3)
        network.s3.put("corpus/a.txt", b"...")
        run = network.ray_bpe("train", "s3://test/corpus", "--vocab-size", 300, "-o", "s3://test/out")
        network.unplug(run.reach("GET /test/corpus/"))
        assert run.finish() == 0 and network.s3.get("out/")

Each host has one link, to a router that has no other. Every fault is silent: packets vanish, and no
reset or ICMP error tells of it.
"""

import contextlib
import functools
import itertools
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import ray_bpe
from ray_bpe.jit import cache

from helpers import CLI, ROOT
from network import s3_server
from network.namespaces import Host

HANG_SECONDS = 240  # a job that takes longer over one step of a test counts as hung
_HERE = Path(__file__).parent
_SUBNET, _ROUTER = "10.77.0.0/24", "10.77.0.1"
_NAMES = {f"10.77.0.{number}": f"host{number}" for number in range(2, 255)}
_IMPORTS = """
import pkgutil, ray.scripts.scripts, ray._private.workers.default_worker, ray._private.log_monitor
import ray_bpe, s3fs, pyarrow.parquet, moto.s3.responses, moto.moto_server.werkzeug_app
for module in pkgutil.walk_packages(ray_bpe.__path__, "ray_bpe."):
    if not module.name.endswith("__main__"):
        __import__(module.name)
"""


@contextlib.contextmanager
def private_network(shared=None):
    """`shared` is a folder that all hosts may write to, for what needs such a disk."""
    with contextlib.ExitStack() as stack:
        yield Network(stack, [shared.resolve()] if shared else [])


class Network:
    def __init__(self, stack, writable):
        self._stack, self._writable = stack, writable
        self._addresses, self._hosts, self._ray_nodes = itertools.cycle(_NAMES), {}, {}
        self.head = None
        self._s3_address = next(self._addresses)
        self._environment, self._folders = _image(self._s3_address)
        self._router = Host("router", _ROUTER, self._environment)
        stack.callback(self._router.switch_off)
        self._router.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        self._router.run("ip", "route", "add", "blackhole", _SUBNET)
        chain = "add chain ip faults drops { type filter hook forward priority 0; }"
        self._router.run("nft", f"add table ip faults; {chain}")
        self.s3_host = self._boot(self._s3_address)
        self._s3_server = self.s3_host.start(sys.executable, _HERE / "s3_server.py")

    @functools.cached_property
    def s3(self):
        """The `s3_server.Store`."""
        self._s3_server.await_output()
        return s3_server.store_at(self.s3_host.path(s3_server.SOCKET))

    @property
    def nodes(self):
        """The worker hosts that are plugged in."""
        return [host for host in self._ray_nodes if host.is_up and host is not self.head]

    def add_host(self):
        """A host on which nothing runs yet."""
        taken = {address for address, host in self._hosts.items() if host.is_up}
        return self._boot(next(address for address in self._addresses if address not in taken))

    def start_cluster(self, nodes, cpus=1):
        """End the last cluster and its faults, and start one whose head has no CPU.

        That is quicker than waiting for Ray to notice what the last one lost.
        """
        for host in self._ray_nodes:
            self._remove(host)
        self.heal()
        self.s3.reset()
        self._ray_nodes, self.head = {}, self.add_host()
        self._start_ray(self.head, cpus=0).await_output()
        for node in [self.add_node(cpus) for _ in range(nodes)]:
            self._ray_nodes[node].await_output()

    def add_node(self, cpus=1):
        """It joins the cluster a moment later."""
        self._start_ray(host := self.add_host(), cpus)
        return host

    def ray_bpe(self, *arguments):
        """Start a job on the head."""
        return Run(self, self.head.start(*CLI, *arguments, "--address", f"{self.head}:6379"))

    def unplug(self, host):
        _tell(f"{host} is unplugged")
        self._remove(host)

    def cut(self, one, other):
        _tell(f"{one} is cut from {other}")
        self._drop(f"ip saddr {{ {one}, {other} }} ip daddr {{ {one}, {other} }}")

    def bar_workers(self, one, other):
        """As a firewall would that lets only the raylets through."""
        _tell(f"the workers of {one} are cut from those of {other}")
        both = f"{{ {one}, {other} }}"
        self._drop(f"ip saddr {both} ip daddr {both} tcp dport 10002-19999")

    def lose_packets(self, percent):
        _tell(f"{percent}% of all packets are lost")
        self._drop(f"numgen random mod 100 <= {percent - 1}")

    def heal(self):
        """End all cuts and losses, and make S3 prompt again."""
        self.s3.heal()
        self._router.run("nft", "flush chain ip faults drops")

    def drain(self, node, seconds=120):
        """Give notice, as for a spot machine. Ray does nothing when the time is up."""
        _tell(f"{node} is drained")
        self.head.run(
            *(sys.executable, "-m", "ray.scripts.scripts", "drain-node"),
            f"--address={self.head}:6379",
            f"--node-id={self._ray_nodes[node].await_output()}",
            *("--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=a test"),
            f"--deadline-remaining-seconds={seconds}",
        )

    def sender_of(self, request):
        return self._hosts[request.split()[0]]

    def _boot(self, address):
        name = _NAMES[address]
        host = Host(name, address, self._environment, self._folders, self._writable)
        self._stack.callback(host.switch_off)
        self._hosts[address] = host
        names = {"127.0.0.1": "localhost"} | _NAMES
        host.path("/run/hosts").write_text("".join(f"{a} {n}\n" for a, n in names.items()))
        host.path("/tmp/home").mkdir()
        # Without this, a starting head asks the clouds' metadata addresses where it runs.
        host.path("/tmp/home/ray_bootstrap_config.yaml").write_text("{}")
        link = ["type", "veth", "peer", "eth0", "netns", str(host.pid)]
        subprocess.run(
            ["ip", "link", "add", name, "netns", str(self._router.pid), *link], check=True
        )
        steps = f"addr add {_ROUTER} peer {address} dev {name}\nlink set {name} up\n"
        self._router.run("ip", "-batch", "-", input=steps)
        steps = f"addr add {address} peer {_ROUTER} dev eth0\nlink set eth0 up\n"
        host.run("ip", "-batch", "-", input=f"{steps}route add {_SUBNET} via {_ROUTER}\n")
        return host

    def _start_ray(self, host, cpus):
        node = host.start(sys.executable, _HERE / "ray_node.py", host, self.head, cpus)
        self._ray_nodes[host] = node
        return node

    def _remove(self, host):
        """The link goes first, or the kernel would close the host's connections politely."""
        if host.is_up:
            self._router.run("ip", "link", "delete", host.name)
            host.switch_off()

    def _drop(self, packets):
        self._router.run("nft", f"add rule ip faults drops {packets} drop")


class Run:
    """A job, which a test leads from one S3 request to another, so faults need no timing."""

    def __init__(self, network, program):
        self._network, self.program = network, program

    def reach(self, pattern, skip=0, seconds=HANG_SECONDS):
        """Go on to a request, and return its sender, or None if the job ends first.

        S3 answers nobody from then until the next `reach`, `go_on` or `finish`.
        """
        self._network.s3.go_on(pattern, skip)
        deadline = time.monotonic() + seconds
        while self.program.is_running:
            if request := self._network.s3.stopped_at(0.1):
                self.program.note(f"(S3 holds {request[:100]})")
                return self._network.sender_of(request)
            assert time.monotonic() < deadline, f"the job hangs: it is not there after {seconds} s"
        return None

    def reach_each(self, hosts, pattern):
        """Go on until each of these hosts has sent such a request."""
        silent = set(hosts)
        while silent:
            sender = self.reach(sent_by(silent, pattern))
            assert sender, f"the job has ended without {silent}"
            silent.remove(sender)

    def go_on(self):
        self._network.s3.go_on()

    def finish(self):
        """Return the exit code."""
        self.reach(None)
        return self.program.wait(10)


def sent_by(hosts, pattern):
    return f"^({'|'.join(map(str, hosts))}) {pattern}"


def _tell(fault):
    print(f"       ({fault})", flush=True)


def _image(s3_address):
    """Return the variables of a host, and the folders that it must see.

    Hosts run the ray_bpe that we imported. They cannot write bytecode or kernels there, so they
    get what this machine has compiled.
    """
    package = Path(ray_bpe.__file__).parents[1]
    paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), package]
    paths = [Path(path).resolve() for path in paths]
    environment = {
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HOME": "/tmp/home",
        "LANG": "C.UTF-8",
        "RAY_BPE_CACHE": str(cache.writable_folder()),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_niceness": "0",  # or other tests starve the workers of CPU
        "OPENBLAS_NUM_THREADS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_ENDPOINT_URL": f"http://{s3_address}:{s3_server.PORT}",
        "NO_GCE_CHECK": "true",
    }
    subprocess.run([sys.executable, "-c", _IMPORTS], env=environment, cwd="/", check=True)
    folders = {*paths, ROOT, Path(sys.prefix), Path(sys.base_prefix), cache.writable_folder()}
    return environment, [folder for folder in folders if folder.is_dir()]
