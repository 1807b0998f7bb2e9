import subprocess
import sys

import pytest

from helpers import ROOT

# The first forks come while the thread is still building its encoder and loading kernels.
SCRIPT = """
import os, random, signal, sys, threading, time
import ray_bpe

tokenizer = ray_bpe.load(sys.argv[1])

def encode_for_ever():
    while True:
        tokenizer.encode(" ".join(random.randbytes(8).hex() for _ in range(5000)))

threading.Thread(target=encode_for_ever, daemon=True).start()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(100)
        os._exit(tokenizer.encode("ab ab 0a") != [256, 257, 32, 48, 97])
    assert os.waitpid(child, 0)[1] == 0
    time.sleep(0.003)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_no_child_hangs_when_forked_while_another_thread_encodes():
    model = ROOT / "tests/fixtures/model-v1"
    assert subprocess.run([sys.executable, "-c", SCRIPT, model], timeout=300).returncode == 0


LATE_BATCH = """
import threading
import ray_bpe

tokenizer = ray_bpe.Tokenizer.from_merges({(97, 98): 256})

def encode_late():
    threading.main_thread().join()
    print(tokenizer.encode_batch(["ab" * 50] * 9000, threads=2) == [[256] * 50] * 9000)

threading.Thread(target=encode_late).start()
"""


def test_a_thread_may_encode_a_batch_after_the_main_one_has_ended():
    ran = subprocess.run([sys.executable, "-c", LATE_BATCH], timeout=300, capture_output=True)
    assert ran.stdout.strip() == b"True", ran.stderr
