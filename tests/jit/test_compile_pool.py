"""Compiling ahead only saves time, so a job goes on where it cannot be done."""

import threading

import psutil

from ray_bpe.jit.compile_pool import CompilePool


def test_a_pool_that_gets_no_thread_leaves_no_process_and_no_wait(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    compile_pool, before = CompilePool(), set(psutil.Process().children())
    task = "ray_bpe.kernels.tally.add_up", "generic"
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        compile_pool.submit([task])
    assert set(psutil.Process().children()) <= before
    compile_pool.prioritize(task)
    compile_pool.finish()
