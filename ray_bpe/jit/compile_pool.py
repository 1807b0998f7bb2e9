"""Compiles kernels in other processes, since Numba compiles one at a time in each.

A thread of ours hands tasks to each process, which is `builder.py`, and ends it when none is left.
The results arrive through the cache. All this only saves time: whoever does not find an entry there
afterwards compiles it, and so sees the error if there is one.
"""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from ray_bpe import heartbeat
from ray_bpe.jit import cache
from ray_bpe.limits import usable_cpus

# Each takes most of a second to start and 200 MB, and the largest kernel bounds the gain of more.
_MOST_PROCESSES = 4

Task = tuple[str, ...]  # a kernel's full name, and then levels of CPU


class CompilePool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Task] = deque()
        self._unfinished: set[Task] = set()
        self._processes: set[subprocess.Popen[str]] = set()

    def submit(self, tasks: Iterable[Task]) -> None:
        """Queue these, and return at once."""
        with self._changed:
            new = [task for task in tasks if task not in self._unfinished]
            self._queue += new
            self._unfinished.update(new)
            wanted = min(len(self._unfinished), usable_cpus(), _MOST_PROCESSES)
            with contextlib.suppress(OSError, RuntimeError):  # at a limit on processes or threads
                while self._queue and len(self._processes) < wanted:
                    self._add_process()
            self._drop_unserved_tasks()

    def prioritize(self, task: Task) -> None:
        """If processes are at work, have them take this task next, and wait for it."""
        with self._changed:
            if self._processes and (task in self._queue or task not in self._unfinished):
                self._queue = deque([task, *(other for other in self._queue if other != task)])
                self._unfinished.add(task)
            self._wait_until(lambda: task not in self._unfinished)

    def finish(self) -> None:
        """Wait until all tasks are done and the processes have ended."""
        with self._changed:
            self._wait_until(lambda: not self._processes)

    def terminate(self) -> None:
        """End the processes now."""
        with self._changed:
            for process in self._processes:
                process.kill()
        self.finish()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Give up on processes that do not finish one task within `TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + cache.TIMEOUT_SECONDS
        while not condition():
            heartbeat.beat()
            if self._changed.wait(0.5):
                deadline = time.monotonic() + cache.TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                for process in self._processes:
                    process.kill()

    def _add_process(self) -> None:
        """A process is listed only once it has a thread, since nothing else would unlist it."""
        process = _start_builder()
        try:
            threading.Thread(target=self._serve, args=(process,), daemon=True).start()
        except BaseException:
            _end(process)
            raise
        self._processes.add(process)

    def _serve(self, process: subprocess.Popen[str]) -> None:
        is_alive = True
        while True:
            with self._changed:
                if not (is_alive and self._queue):
                    _end(process)
                    self._processes.discard(process)
                    self._drop_unserved_tasks()
                    self._changed.notify_all()
                    return
                task = self._queue.popleft()
            is_alive = _run(task, process)
            with self._changed:
                self._unfinished.remove(task)
                self._changed.notify_all()

    def _drop_unserved_tasks(self) -> None:
        if not self._processes:
            self._queue.clear()
            self._unfinished.clear()


def _start_builder() -> subprocess.Popen[str]:
    """Start an interpreter that imports this copy of the package, and never the user's script."""
    environment = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        cache.FOLDER_VARIABLE: str(cache.writable_folder()),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "ray_bpe.jit.builder"],
        cwd=os.sep,  # Numba needs one that stays, and Ray may replace a job's
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def _run(task: Task, process: subprocess.Popen[str]) -> bool:
    """Return whether the process is still alive."""
    assert process.stdin and process.stdout
    try:
        print(*task, file=process.stdin, flush=True)
    except OSError:
        return False
    return bool(process.stdout.readline())


def _end(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


COMPILE_POOL = CompilePool()
atexit.register(COMPILE_POOL.terminate)
# The processes and their threads stay with the parent.
os.register_at_fork(after_in_child=lambda: CompilePool.__init__(COMPILE_POOL))
