"""Keeping Python from exiting while a daemon thread is inside a C++ library.

Python ends such a thread as soon as it asks for the GIL, as pyarrow does in order to read from a
Python stream. Ending it there aborts the process, which then exits with 134 and not its own code.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

# A thread that takes longer waits for a stalled server, and is unlikely to wake during the exit.
_PATIENCE_SECONDS = 3


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.inside, self.is_shut = 0, False

    def shut(self) -> None:
        with self.changed:
            self.is_shut = True
            self.changed.wait_for(lambda: not self.inside, _PATIENCE_SECONDS)


_gate = _Gate()
atexit.register(_gate.shut)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gate.reset)


@contextlib.contextmanager
def delaying_exit() -> Iterator[None]:
    """Let the block end before Python exits. Once the exit has begun, a daemon thread stops here.

    Wrap single calls: a block that yields to its caller would delay the exit for nothing.
    """
    with _gate.changed:
        _gate.changed.wait_for(lambda: not (_gate.is_shut and threading.current_thread().daemon))
        _gate.inside += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.inside -= 1
            _gate.changed.notify_all()
