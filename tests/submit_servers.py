"""Real servers on loopback for the submission tests: Ray nodes, S3, and a gate before S3."""

import contextlib
import itertools
import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import psutil


def wait_for(condition, seconds=240):
    """The limit allows for a first compilation of the kernels on a busy machine."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def fetch(url):
    """With Ray's token. Empty while nothing answers."""
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30) as r:
            return r.read().decode()
    except OSError:
        return ""


def kill_trees(*pids):
    """As when a machine is lost: nothing gets to say goodbye."""
    doomed = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class RayCluster:
    """A head with a job server and no CPU, so that every shard is on a worker node."""

    def __init__(self, python, folder, environment):
        self._folder = folder
        self._dashboard_port, self._agent_port, self._metrics_port = free_ports(3)
        self.url = f"http://127.0.0.1:{self._dashboard_port}"
        self._nodes = subprocess.Popen(
            [python, Path(__file__).with_name("submit_nodes.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env={
                **os.environ,
                "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
                "RAY_TMPDIR": str(folder),
                # Notice a dead node, and export gauges, sooner than by default.
                "RAY_health_check_initial_delay_ms": "500",
                "RAY_health_check_period_ms": "500",
                "RAY_metrics_report_interval_ms": "500",
                **environment,
            },
        )

    def start_head(self):
        self._add_node(
            num_cpus=0,
            include_dashboard=True,
            dashboard_port=self._dashboard_port,
            dashboard_agent_listen_port=self._agent_port,
            metrics_export_port=self._metrics_port,
        )
        wait_for(lambda: fetch(f"{self.url}/api/version"))

    def add_worker(self):
        """Returns the ids of its processes."""
        return self._add_node(num_cpus=1)

    def gauges(self):
        text = fetch(f"http://127.0.0.1:{self._metrics_port}/metrics")
        return {name: float(n) for name, n in re.findall(r"(?m)^(ray_bpe_\w+)\{.*\} (\S+)$", text)}

    def drivers(self):
        """The ids of the processes of this cluster's running jobs."""
        found = []
        for process in psutil.Process(self._nodes.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process.pid] * (process.cmdline()[1:3] == ["-m", "ray_bpe"])
        return found

    def files(self):
        """All that Ray keeps: logs, and the uploaded folders."""
        return [path for path in self._folder.rglob("*") if path.is_file()]

    def close(self):
        with self._nodes:
            kill_trees(self._nodes.pid)

    def _add_node(self, **arguments):
        print(json.dumps(arguments), file=self._nodes.stdin, flush=True)
        reply = next((line for line in self._nodes.stdout if line.startswith("started")), None)
        assert reply, "Ray could not start a node"
        return [int(pid) for pid in reply.split()[1:]]


_SNIFFED = 3  # the files that the driver looks into before any worker reads


class Gate(socketserver.ThreadingTCPServer):
    """Relays to an S3 server. While shut it holds the reads of late-*, and so a run, midway."""

    daemon_threads = True

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url, self.target = f"http://127.0.0.1:{self.server_address[1]}", urlsplit(endpoint)
        self.requests, self.held, self.opened = [], set(), threading.Event()
        self._reads = itertools.count()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def admit(self, data):
        if request := re.match(rb"([A-Z]+) (/\S*) HTTP/", data):
            method, path = request[1].decode(), request[2].decode()
            self.requests.append((method, path))
            is_read = method == "GET" and re.search("/(early|late)-", path)
            if is_read and next(self._reads) >= _SNIFFED and "/late-" in path:
                self.held.add(path)
                self.opened.wait()

    def close(self):
        self.opened.set()
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        target = self.server.target
        with socket.create_connection((target.hostname, target.port)) as upstream:
            threading.Thread(target=_copy, args=[upstream, self.request], daemon=True).start()
            _copy(self.request, upstream, self.server.admit)


def _copy(source, sink, admit=lambda data: None):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            admit(data)
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
