"""Each job on a small corpus in S3, and the result that a local run on threads gives."""

import functools
import json
import tempfile
from pathlib import Path

from helpers import END, run_cli, stored_counts

FILES = 40
NODES = 3
# Moments of a job, as patterns of its requests.
READING = "GET /test/corpus/"
SAVING = r"(PUT|POST) /test/\S*(part|shard)-"
MERGING = r"PUT /test/\S*/merges/"  # a round has ended
PUBLISHING = r"POST /test/\w+/out/\w+\.json"

_COMMANDS = {
    # A small window makes many rounds.
    "train": "train {root}/corpus --vocab-size 700 --hot-pair-window-size 12 -o {run}/out",
    "count": "count {root}/corpus -o {run}/out",
    "tokenize": "tokenize {root}/tokenizer {root}/corpus --layout megatron --shard-size 40kB "
    "-o {run}/out",
    "eval": "eval {root}/tokenizer --input {root}/corpus --json",
    "prune": "prune {root}/tokenizer --input {root}/corpus --vocab-size 400 -o {run}/out",
}
NAMES = list(_COMMANDS)


class Jobs:
    def __init__(self, network, documents, folder):
        self._network, self._folder, self._runs = network, folder, 0
        text = END.join(documents)
        (folder / "corpus").mkdir()
        for number in range(FILES):  # each is a split
            part = text[number * 15_000 :][:15_000]
            (folder / f"corpus/{number:02}.txt").write_text(part, "utf-8")
        self._run_locally("train")
        (folder / "train/out").rename(folder / "tokenizer")
        for path in [*folder.glob("corpus/*"), *folder.glob("tokenizer/*")]:
            network.s3.put(str(path.relative_to(folder)), path.read_bytes())

    def start(self, name, *flags, cpus=1):
        """Start the job on a new cluster, with a new output."""
        self._expected = self._local_result(name)  # first, since it also compiles the kernels
        self._network.start_cluster(NODES, cpus)
        self._workers = NODES * cpus
        self._runs += 1
        self._name, self._flags = name, flags
        return self.start_again()

    def start_all_reading(self, name, *flags):
        """Reads take a second, so no node is too late for work. Stop at the last node's first."""
        run = self.start(name, *flags)
        self._network.s3.delay(READING, 1)
        run.reach_each(self._network.nodes, READING)
        return run

    def start_again(self):
        command = _command(self._name, "s3://test", self.url)
        flags = ["--merge-workers", self._workers] if self._name == "train" else []
        self._run = self._network.ray_bpe(*command, *flags, *self._flags)
        return self._run

    @property
    def url(self):
        return f"s3://test/run{self._runs}"

    def record(self):
        return json.loads(self._network.s3.get(f"run{self._runs}/out/")["run.json"])

    def check(self):
        """The job must succeed, with the local run's bytes."""
        program = self._run.program
        assert self._run.finish() == 0 and "Traceback" not in program.log, program.log
        files = self._network.s3.get(f"run{self._runs}/out/")
        found, expected = _result(self._name, files, program.output, "s3://test"), self._expected
        differing = [key for key in found | expected if found.get(key) != expected.get(key)]
        assert not differing, f"these differ from a local run's: {differing[:10]}"

    def _run_locally(self, name):
        return run_cli(*_command(name, self._folder, self._folder / name))

    @functools.cache  # noqa: B019 (it lives as long as the tests)
    def _local_result(self, name):
        printed, output = self._run_locally(name).stdout, self._folder / name / "out"
        paths = [path for path in output.rglob("*") if path.is_file()]
        files = {str(path.relative_to(output)): path.read_bytes() for path in paths}
        result = _result(name, files, printed, self._folder)
        assert result
        return result


def _command(name, root, run):
    words = [word.format(root=root, run=run) for word in _COMMANDS[name].split()]
    return words if name == "tokenize" else [*words, "--split-size", "20kB"]


def _result(name, files, printed, root):
    """What must be the same in every run."""
    if name == "eval":
        return {"report": printed.replace(str(root), "")}
    if name == "tokenize":  # the manifest and the receipts also say where the inputs were
        shards = {file: data for file, data in files.items() if not file.startswith("_")}
        return shards | {"manifest.json": json.loads(files["manifest.json"])["shards"]}
    if name != "count":
        return {file: data for file, data in files.items() if file != "run.json"}
    # How counts are divided into parts depends on who counted what.
    with tempfile.TemporaryDirectory() as folder:
        for file, data in files.items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file).write_bytes(data)
        return stored_counts(folder)
