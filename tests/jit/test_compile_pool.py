"""Compiling ahead only saves time, so a job goes on where it cannot be done."""

import threading

import psutil

from ray_bpe.jit.compile_pool import CompilePool, Order


def test_a_crew_that_gets_no_thread_leaves_no_process_and_no_wait(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    compile_pool, before = CompilePool(), set(psutil.Process().children())
    order = Order("ray_bpe.kernels.tally.add_up", ("generic",))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        compile_pool.order([order])
    assert set(psutil.Process().children()) <= before
    compile_pool.hurry(order)
    compile_pool.finish()
