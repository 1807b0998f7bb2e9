"""Seeded faults for a run: lost and hung workers, lost nodes, bad storage and changing inputs.

As a program, this is a driver on Ray that suffers them:

    python tests/chaos.py SEED ATTEMPT FOLDER ADDRESS
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil

import ray_bpe
from ray_bpe.bpe import supervisor
from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.runtime import pool, tasks
from ray_bpe.runtime.base import Actor, WorkerLostError
from ray_bpe.runtime.host import Call
from ray_bpe.storage import lease, requests

import flaky

VOCAB_SIZE = 420
FAULTS = ["kill", "kill", "hang", "hang", "node", "kill coordinator", "hang coordinator"]


class Interrupted(BaseException):
    """It ends a driver as Ctrl-C would."""


def write_corpus(folder, texts):
    for number, text in enumerate(texts):
        (path := folder / f"in/group{number % 2}/{number}.txt").parent.mkdir(
            exist_ok=True, parents=True
        )
        path.write_text(text, "utf-8")


def rewritten(text):
    """Another text of the same size."""
    return text.replace("e", "z")


class Case:
    """All that a seed decides. After a fault that ends the first attempt, a second is made."""

    def __init__(self, seed, folder):
        rng = random.Random(seed)
        self.seed, self.folder = seed, Path(folder)
        self.ending = rng.choice([None, None, None, "listing", "rewrite", "driver"])
        self.faults = rng.sample(FAULTS, rng.randint(1, 3))
        self.outage = rng.choice([(0, 0), (rng.randint(40, 200), rng.randint(5, 25))])
        self.settings = {
            "inputs": flaky.url(self.folder / "in"),
            "output": flaky.url(self.folder / "out"),
            "vocab_size": VOCAB_SIZE,
            "split_size": "15kB",
            "workers": (workers := rng.randint(1, 4)),
            "merge_workers": workers if seed % 4 else None,
            "hot_pair_window_size": rng.choice([None, 40]),
            "worker_memory": rng.choice([None, None, "200kB"]),  # streams and narrows
            "checkpoint_interval": rng.choice([0, 0.02, 1000]),
            "no_checkpoint": rng.random() < 0.25,
        }

    def run(self, attempt, engine, strike, **more):
        rng = random.Random(f"{self.seed} {attempt}")
        ending = self.ending if attempt == 0 else None
        options = {"odds": 0.01, "seed": self.seed, "outage": (0, 0) if attempt else self.outage}
        options["tally"] = str(self.folder / "requests")
        listing = {"unlistable": "group1"} if ending == "listing" else {}
        storage = {"input_storage_options": options | listing, "output_storage_options": options}
        faults = self.faults + ([ending] if ending in ("rewrite", "driver") else [])
        with (
            mock.patch.object(requests, "BACKOFF_SECONDS", (0,) * 5),
            mock.patch.object(lease, "EXPIRY_SECONDS", 3),
            mock.patch.object(supervisor, "SETTLE_SECONDS", 4),
            mock.patch.object(supervisor, "REPLACEMENT_SECONDS", rng.choice([0, 4])),
            mock.patch.object(pool, "REST_SECONDS", 0.01),
            mock.patch.object(tasks, "PATIENCE_SECONDS", more["stall_timeout"] / 2),
            self._sabotaged(
                engine,
                strike,
                dict(zip(rng.sample(range(24), len(faults)), faults, strict=True)),
                rng,
            ),
        ):
            ray_bpe.train(**self.settings | storage | more)

    def rewrite(self):
        path = self.folder / "in/group1/3.txt"
        with path.open("r+", encoding="utf-8") as file:
            text = rewritten(file.read())
            file.seek(0)
            file.write(text)

    @contextlib.contextmanager
    def _sabotaged(self, engine, strike, schedule, rng):
        """Each fault strikes at one of the driver's first calls to its actors."""
        calls, alive = itertools.count(), {True: [], False: []}  # by whether they coordinate
        name = "_start" if hasattr(engine, "_start") else "start_coordinator"  # it starts them all
        call, start = Actor.call, getattr(engine, name)

        def starting(self, *args):
            alive[args[-1] is CoordinatorServer].append(actor := start(self, *args))
            return actor

        def calling(actor, method, *args):
            fault = schedule.get(next(calls))
            if fault == "rewrite":
                self.rewrite()
            elif fault:
                victims = [a for a in alive["coordinator" in fault] if a.last_heard and not a.loss]
                rng.shuffle(victims)
                strike(fault.split()[0], victims, rng.random() * 0.01)
            return call(actor, method, *args)

        with (
            mock.patch.object(engine, name, starting),
            mock.patch.object(Actor, "call", calling),
        ):
            yield


def strike_threads(fault, victims, delay):
    """A thread cannot be frozen, so it is given a call that waits for it to be given up."""

    def hang(_worker, actor):
        while not actor.loss:
            time.sleep(0.05)

    def kill():
        for actor in victims if fault == "node" else victims[:1]:
            actor.kill(WorkerLostError("it was killed"))

    if fault == "driver":
        raise Interrupted
    if fault != "hang":
        threading.Timer(delay, kill).start()
    elif victims:
        victims[0]._run(float("inf"), Call(hang, victims[:1], {}))


def strike_processes(fault, victims, delay):
    """Only processes of the test's own cluster are signalled, by their ids."""
    import ray

    if fault == "node":
        here = ray.get_runtime_context().get_node_id()
        victims = [actor for actor in victims if actor.place.node != here]
    ids = [int(a.place.description.split()[1]) for a in victims if a.place.node][:1]
    with contextlib.suppress(psutil.NoSuchProcess):
        targets = [psutil.Process(i) for i in ([os.getpid()] if fault == "driver" else ids)]
        if fault == "node" and targets and (raylet := targets[0].parent()).name() == "raylet":
            targets = [raylet, *raylet.children()]
        threading.Timer(delay, _signal, [targets, fault == "hang"]).start()


def _signal(processes, freeze):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)


if __name__ == "__main__":
    from ray_bpe.runtime.actors import RayEngine

    seed, attempt, folder, address = sys.argv[1:]
    try:
        case = Case(int(seed), folder)
        case.run(int(attempt), RayEngine, strike_processes, address=address, stall_timeout=3)
    except ray_bpe.RayBpeError as error:
        sys.exit(f"Error: {error}")
