"""A host made of Linux namespaces, with its own network stack, processes, name and scratch space.

Its first process waits on a pipe from ours. When the pipe closes, even because we were killed, the
kernel ends all on the host and frees its files, which are in memory. It sees the machine's disk
read-only, as if that were its image, and of /tmp only the folders that it is given.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

_SPACES = ["--net", "--mount", "--uts"]
_UNSHARE = ["unshare", *_SPACES, "--pid", "--fork", "--mount-proc"]
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}


@functools.cache
def missing():
    """Why this machine cannot make hosts, or None."""
    if sys.platform != "linux" or os.geteuid():
        return "test hosts need root on Linux"
    if not all(map(shutil.which, ["ip", "nft", "unshare", "nsenter"])):
        return "test hosts need iproute2, nftables and util-linux"
    tried = subprocess.run([*_UNSHARE, "nft", "add table ip t"], capture_output=True, text=True)
    return f"test hosts cannot be made: {tried.stderr}" if tried.returncode else None


def _boot_script(name, folders, writable):
    """The new /tmp is put together elsewhere, since it hides folders that it must show."""
    lines = ["mount -t tmpfs none /dev/shm"]
    for folder in sorted([*folders, *writable]):
        is_hidden = folder.is_relative_to("/tmp")
        place = Path("/dev/shm", folder.relative_to("/tmp")) if is_hidden else folder
        mode = "rw" if folder in writable else "ro"
        paths = shlex.join([str(folder), str(place)])
        lines.append(f"mount -o bind,{mode},X-mount.mkdir {paths}")
    lines += [
        "mount --move /dev/shm /tmp",
        "mount -t tmpfs none /dev/shm",
        "mount -t tmpfs none /run",
        "touch /run/hosts; mount --bind /run/hosts /etc/hosts",
        "mount --bind /dev/null /etc/resolv.conf",
        "mount -o remount,bind,ro /",
        f"hostname {name}",
        "ip link set lo up",
        "echo up",
        "cat; exit",  # the shell stays, to reap orphans
    ]
    return "\n".join(lines)


class Host:
    def __init__(self, name, address, environment, folders=(), writable=()):
        self.name, self.address, self._environment = name, address, environment
        script = _boot_script(name, folders, writable)
        # `unshare` is our child, so its id cannot pass to another process while we use it.
        self._first = subprocess.Popen([*_UNSHARE, "bash", "-ec", script], **_PIPES)
        assert self._first.stdout.readline() == b"up\n", f"{name} did not boot"
        self.pid = self._first.pid

    def __repr__(self):
        return self.address

    @property
    def is_up(self):
        return self._first.returncode is None

    def path(self, path):
        """Where we find a file of the host's."""
        assert self.is_up
        return Path(f"/proc/{self.pid}/root{path}")

    def processes(self):
        """The command lines of all that runs there."""
        found = []
        for folder in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has just ended
                found.append((folder / "cmdline").read_text().replace("\0", " ").strip())
        return found

    def start(self, *command, **variables):
        """Start a program whose log is shown, and kept."""
        return Program(self, self._entering(command), self._environment | variables)

    def run(self, *command, input=None):
        """Return the output of a short command, which must succeed."""
        options = {"env": self._environment, "capture_output": True, "text": True, "timeout": 120}
        result = subprocess.run(self._entering(command), input=input or "", **options)
        assert result.returncode == 0, f"{command} on {self}: {result.stdout}{result.stderr}"
        return result.stdout

    def switch_off(self):
        if self.is_up:
            self._first.communicate()

    def _entering(self, command):
        assert self.is_up
        spaces = [*_SPACES, f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        return ["nsenter", f"--target={self.pid}", *spaces, "env", "-C", "/tmp", *map(str, command)]


class Program:
    """It ends with its host at the latest."""

    def __init__(self, host, command, environment):
        self.output = self.log = ""  # standard output and standard error, so far
        self._host, self._began = host, time.monotonic()
        pipes = _PIPES | {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, errors="replace", **pipes)
        self._readers = [threading.Thread(target=f, daemon=True) for f in (self._keep, self._show)]
        for reader in self._readers:
            reader.start()

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def seconds(self):
        return time.monotonic() - self._began

    def note(self, text):
        print(f"{self.seconds:6.1f} {self._host}: {text}", flush=True)

    def await_output(self):
        """Return the first line, with which a server says that it is ready."""
        while "\n" not in self.output:
            assert self.is_running and self.seconds < 120, f"it did not start: {self.log}"
            time.sleep(0.02)
        return self.output.partition("\n")[0]

    def wait(self, seconds):
        """Return the exit code."""
        code = self._process.wait(seconds)
        for reader in self._readers:
            reader.join()
        return code

    def _keep(self):
        with self._process.stdout as lines:
            for line in lines:
                self.output += line

    def _show(self):
        with self._process.stderr as lines:
            for line in lines:
                self.log += line
                self.note(line.rstrip())
        self._process.wait()
