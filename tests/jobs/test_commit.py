"""Every result is whole or visibly unfinished, and no other run or file can spoil it."""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from transformers import AutoTokenizer

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.cli import cli
from ray_bpe.errors import ConfigError
from ray_bpe.storage import lease, requests
from ray_bpe.storage.drivers.base import Driver

import stores
from helpers import CLI, END, run_record, stored_counts, tokenizer_files, wait_until


def run(command, *more):
    cli.main([*command.split(), *map(str, more)], standalone_mode=False)


@pytest.fixture(autouse=True)
def here(real_documents, tmp_path, monkeypatch):
    """A working folder with two texts, and a tokenizer whose EOS is not the usual one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    for name, text in zip("ab", sorted(real_documents, key=len)[-2:], strict=True):
        (tmp_path / f"{name}.txt").write_text(text[:20_000], "utf-8")
    run("train a.txt --vocab-size 400 --eos-token </s> --no-checkpoint -o old")
    return tmp_path


@pytest.fixture(scope="module")
def s3_address():
    with stores.s3_server() as address:
        yield address


@pytest.fixture
def s3(s3_address, monkeypatch):
    """A bucket behind a proxy, which is every client's default endpoint."""
    with stores.S3Proxy(s3_address) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield store
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def contents(url, **options):
    """All but the status, and hidden files, which no reader takes for a part of the result."""
    found = fsspec.get_mapper(str(url), use_listings_cache=False, **options)
    return {name: found[name] for name in found if name[0] != "." and name != "_status.json"}


def test_files_that_would_override_the_result_go(here):
    theirs = AutoTokenizer.from_pretrained("old", chat_template="OLD")
    theirs.add_special_tokens({"eos_token": "<old>"})
    theirs.save_pretrained("out")
    (here / "out/special_tokens_map.json").write_text('{"eos_token": "<old>"}')
    (here / "out/added_tokens.json").write_text('{"<old>": 400}')
    (here / "out/additional_chat_templates").mkdir()
    (here / "out/additional_chat_templates/tools.jinja").write_text("OLD")
    (here / "new.jinja").write_text("NEW")
    run("train b.txt --vocab-size 300 --chat-template new.jinja --overwrite -o out")
    theirs, ours = AutoTokenizer.from_pretrained("out"), ray_bpe.load("out")
    assert (theirs.chat_template, theirs.eos_token, len(theirs)) == ("NEW", END, 300)
    assert (ours.chat_template, ours.roles["eos_token"], ours.vocab_size) == ("NEW", END, 300)
    (here / "out/added_tokens.json").write_text('{"<old>": 300}')
    assert len(AutoTokenizer.from_pretrained("out")) == 300


def test_such_a_file_stops_a_run_unless_it_is_the_runs_own_template(here):
    (here / "out").mkdir()
    (here / "out/chat_template.jinja").write_text("MINE")
    with pytest.raises(ConfigError, match="--overwrite"):
        run("train b.txt --vocab-size 300 -o out")
    for more in "", "", "--overwrite":
        run(f"train b.txt --vocab-size 300 -o out --chat-template out/chat_template.jinja {more}")
    assert AutoTokenizer.from_pretrained("out").chat_template == "MINE"


TRAIN = "train a.txt --no-checkpoint --overwrite --vocab-size"
TOKENIZE = "tokenize old a.txt --layout megatron --overwrite"
LATE_WRITES = [
    (f"{TRAIN} 300", "PUT", "vocab.json", f"{TRAIN} 310"),
    (f"{TRAIN} 300", "POST", "vocab.json?uploadId", f"{TRAIN} 310"),
    (f"{TRAIN} 300", "POST", "vocab.json?uploadId", f"{TRAIN} 310 --normalize nfc"),
    (f"{TRAIN} 300", "POST", "run.json?uploadId", f"{TRAIN} 310"),
    (f"{TRAIN} 300", "DELETE", "model.json", f"{TRAIN} 310"),
    (f"{TOKENIZE} --shard-size 5kB", "POST", "00000.bin?uploadId", f"{TOKENIZE} --no-eos"),
    (f"{TOKENIZE} --shard-size 5kB", "POST", "00001.bin?uploadId", TOKENIZE),
    ("count a.txt", "POST", ".parquet?uploadId", "count b.txt --overwrite"),
]


@pytest.mark.parametrize(("first", "verb", "name", "second"), LATE_WRITES)
def test_a_late_write_leaves_a_finished_result_alone(first, verb, name, second, s3, here):
    if "tokenize" in first:
        (here / "a.txt").write_text((here / "a.txt").read_text("utf-8").replace("\n\n", "</s>"))
    if verb == "DELETE":
        run(f"{TRAIN} 290 -o {s3.root}/out")
    check_late_write(
        s3, first, lambda request: request.startswith(verb) and name in request, second
    )


def test_a_late_write_does_no_harm_where_uploads_cannot_be_listed(s3):
    def refusal(request):
        return 403 if request.command == "GET" and "uploads" in request.path else None

    first, second = f"{TRAIN} 300", f"{TRAIN} 310 --normalize nfc"
    check_late_write(
        s3, first, lambda r: r.startswith("PUT") and "vocab.json" in r, second, refusal
    )


def check_late_write(s3, first, is_held, second, other_fault=lambda request: None):
    """Cut a run off during a request, let another run finish, and then let that request land."""
    held, released, url = [], threading.Event(), f"{s3.root}/out"

    def hold(request):
        if is_held(request.text) and not held:
            request.status = None
            held.append(request)
            released.wait(120)
        return other_fault(request)

    s3.fault = hold
    with subprocess.Popen([*CLI, *first.split(), "-o", url]) as process:
        wait_until(lambda: held or process.poll() is not None)
        process.kill()
    run(second, "-o", url)
    finished = contents(url)
    released.set()
    wait_until(lambda: held[0].status)
    assert held[0].status >= 400
    assert contents(url) == finished
    run(second, "-o", "clean")
    assert len(finished) == len(contents("clean"))


def test_a_frozen_run_that_wakes_up_says_that_it_lost(here, monkeypatch):
    move, frozen, woken = Driver.move, threading.Event(), threading.Event()

    def freeze(driver, fs, source, path):
        if path.endswith("vocab.json") and not frozen.is_set():
            frozen.set()
            woken.wait(120)
        move(driver, fs, source, path)

    monkeypatch.setattr(Driver, "move", freeze)
    monkeypatch.setattr(lease, "_beat", lambda *_: None)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(run, f"{TRAIN} 300 -o out")
        assert frozen.wait(120)
        run(f"{TRAIN} 310 -o out")
        finished = tokenizer_files("out")
        woken.set()
        assert "another run has taken over" in str(first.exception())
    assert tokenizer_files("out") == finished


KILLED = """
import itertools, os, sys
from ray_bpe.cli import main
from ray_bpe.storage.drivers.base import Driver

move, moves = Driver.move, int(sys.argv.pop(1))
def dying(driver, fs, source, path, count=itertools.count()):
    if source.endswith(".partial") and next(count) == moves:
        os._exit(9)
    move(driver, fs, source, path)
Driver.move = dying
main()
"""
WRITERS = [
    "prune old --input b.txt --vocab-size 300 -o",
    "convert --format huggingface old",
    "convert --format gpt2 old",
]


def check_unfinished_and_finish(command):
    with pytest.raises(RayBpeError):
        ray_bpe.load("out")
    with contextlib.suppress(OSError, ValueError):  # it loads rightly, or not at all
        assert AutoTokenizer.from_pretrained("./out").eos_token == "</s>"
    run(command, "out")
    assert tokenizer_files_of("out") == tokenizer_files_of("clean")
    shutil.rmtree("out")


def tokenizer_files_of(folder):
    return {name: data for name, data in fsspec.get_mapper(folder).items() if name != "run.json"}


@pytest.mark.parametrize("command", WRITERS)
def test_a_killed_writer_leaves_nothing_that_loads_and_a_rerun_finishes(command):
    run(command, "clean")
    for moves in (1, 3, 8) if "prune" in command else (0, 1):
        killed = subprocess.run([sys.executable, "-c", KILLED, str(moves), *command.split(), "out"])
        assert killed.returncode == 9
        check_unfinished_and_finish(command)


@pytest.mark.parametrize("command", WRITERS)
def test_so_does_a_full_disk_at_any_file(command, monkeypatch):
    run(command, "clean")
    move = Driver.move
    for room in range(len(contents("clean"))):

        def full(driver, fs, source, path, written=itertools.count(), room=room):  # noqa: B008
            if source.endswith(".partial") and next(written) == room:
                raise OSError(28, "No space left on device")
            move(driver, fs, source, path)

        monkeypatch.setattr(Driver, "move", full)
        with pytest.raises(RayBpeError, match="No space left"):
            run(command, "out")
        check_unfinished_and_finish(command)


def test_of_two_pruning_runs_one_stops():
    with ThreadPoolExecutor(2) as threads:
        command = "prune old --input b.txt -o out --vocab-size"
        runs = {size: threads.submit(run, command, size) for size in (300, 310)}
    (size,) = [size for size in runs if runs[size].exception() is None]
    assert "holds another tokenizer" in str(runs[610 - size].exception())
    assert ray_bpe.load("out").vocab_size == len(AutoTokenizer.from_pretrained("out")) == size


def test_converting_replaces_another_tokenizer_whole_and_only_when_told():
    run("train b.txt --vocab-size 300 -o out")
    with pytest.raises(ConfigError, match="--overwrite"):
        run("convert old out --format gpt2")
    run("convert old out --format huggingface --overwrite")
    run("convert old out --format gpt2")
    assert {*contents("out")} == {
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
    }
    assert ray_bpe.load("out").vocab == ray_bpe.load("old").vocab


def test_converting_in_place_edits_every_format():
    run("convert old old --format huggingface --special <x> --overwrite")
    assert ray_bpe.load("old").special_tokens["<x>"] == 400
    assert AutoTokenizer.from_pretrained("old").encode("<x>") == [400]


@pytest.mark.parametrize("named", [True, False])
def test_count_deletes_the_counts_of_a_checkpoint_only_when_told(named):
    def inputs(names):
        sources = [{"name": name, "paths": f"{name}.txt"} for name in names]
        return {"sources": sources} if named else {"inputs": [s["paths"] for s in sources]}

    ray_bpe.train(vocab_size=300, checkpoint="saved", **inputs("ab"))
    before = stored_counts("saved")
    with pytest.raises(ConfigError, match="--overwrite"):
        ray_bpe.count(output="saved", **inputs("a"))
    assert stored_counts("saved") == before
    ray_bpe.count(output="saved", overwrite=True, **inputs("a"))
    ray_bpe.count(output="clean", **inputs("a"))
    assert stored_counts("saved") == stored_counts("clean") != before


def test_a_sample_does_not_replace_whole_counts():
    ray_bpe.train(vocab_size=300, checkpoint="saved", sources=[{"name": "a", "paths": "a.txt"}])
    with pytest.raises(ConfigError, match="--overwrite"):
        ray_bpe.count(output="saved", sources=[{"name": "a", "paths": "a.txt", "max_bytes": 5000}])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train b.txt --from old --add 9 -o old --overwrite", "to start from"),
        ("train b.txt --like old/tokenizer.json --vocab-size 300 -o old --overwrite", "start from"),
        ("count b.txt -o old --overwrite", "lie apart"),
    ],
)
def test_a_tokenizer_is_neither_risked_nor_given_counts(command, message):
    before = contents("old")
    with pytest.raises(ConfigError, match=message):
        run(command)
    assert contents("old") == before


def test_converting_stops_where_another_file_would_be_loaded(here):
    (here / "new").mkdir()
    shutil.copy("old/tokenizer.tiktoken", "new/other.tiktoken")
    with pytest.raises(ConfigError, match=r"would open other\.tiktoken"):
        run("convert old new --format ffbpe-gpt2 --overwrite")


def test_pruning_is_not_done_when_sources_swap_their_weights(here):
    for names in "ab", "ba":
        sources = [{"name": n, "paths": f"{p}.txt"} for n, p in zip(names, "ab", strict=True)]
        sources[names.index("a")]["weight"] = 50
        (here / f"{names}.yaml").write_text(json.dumps({"sources": sources}))
    run("prune old --vocab-size 300 -o new --config ab.yaml")
    with pytest.raises(ConfigError, match="another tokenizer"):
        run("prune old --vocab-size 300 -o new --config ba.yaml")


def test_shards_that_keep_their_text_are_a_corpus_when_meant(here):
    (here / "a.jsonl").write_text(json.dumps({"text": "some text"}))
    run("tokenize old a.jsonl --layout parquet --keep text -o shards")
    run("train shards/*.parquet --vocab-size 260 -o new")
    assert run_record("new")["bytes"] == len("some text")


def test_a_report_replaces_no_input_and_is_none(here, capsys):
    (here / "in").mkdir()
    shutil.copy("a.txt", "in")
    (here / "link").symlink_to("in")
    for given, page in ("a.txt", "a.txt"), ("in", "link/a.txt"), ("a.txt", "old/merges.txt"):
        before = (here / page).read_bytes()
        with pytest.raises(ConfigError, match="another kind of file"):
            run("eval old --input", given, "--html", page)
        assert (here / page).read_bytes() == before
    for _ in range(2):
        run("eval old --input in --html in/report.html --json")
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


@pytest.mark.parametrize("inputs", ["in", "in/**/*"])
def test_our_own_folders_are_no_input(inputs, here):
    (here / "in/theirs").mkdir(parents=True)
    shutil.copy("a.txt", "in")
    (here / "in/theirs/merges.txt").write_text("text")
    run("train in --vocab-size 300,310 --superwords-after 305 -o in/t1 --checkpoint in/saved")
    run("count in -o in/counts")
    run("tokenize old in --layout parquet -o in/shards")
    run("prune old --input in --vocab-size 300 -o in/pruned")
    run("train", inputs, "--vocab-size", 300, "-o", "in/t2")
    assert run_record("in/t2")["bytes"] == (here / "a.txt").stat().st_size + len("text")


def test_a_repository_gets_one_commit_of_the_tokenizer_alone():
    with stores.Hub() as hub:
        hub.put("README.md", b"mine")
        hub.put("chat_template.jinja", b"old")
        settings = {"output": hub.root, "output_storage_options": hub.options, "overwrite": True}
        ray_bpe.train("a.txt", vocab_size=400, eos_token="</s>", **settings)
        assert hub.commits == 1
        assert {**hub.files, "run.json": 0} == tokenizer_files("old") | {
            "README.md": b"mine",
            "run.json": 0,
        }
        assert b"a.txt" not in hub.files["run.json"]
        ray_bpe.train("a.txt", vocab_size=400, eos_token="</s>", **settings | {"overwrite": False})
        with pytest.raises(ConfigError, match="is a repository"):
            ray_bpe.train(
                "a.txt",
                vocab_size=300,
                **settings,
                checkpoint=f"{hub.root}/x".replace("texts", "texts@main"),
            )
        with pytest.raises(ConfigError, match="is a repository"):
            ray_bpe.count("a.txt", **settings)
        with pytest.raises(ConfigError, match="is a repository"):
            ray_bpe.tokenize("old", "a.txt", layout="megatron", **settings)
        assert hub.commits == 1


def test_a_store_without_conditions_works(s3, monkeypatch):
    def not_implemented(request):
        is_conditional = request.headers["If-None-Match"] or request.headers["If-Match"]
        return 501 if is_conditional and request.command != "GET" else None

    monkeypatch.setattr(requests, "BACKOFF_SECONDS", (0,))
    s3.fault = not_implemented
    for size in (300, 400):
        run(f"train a.txt --eos-token </s> --overwrite -o {s3.root}/out --vocab-size", size)
    assert {**contents(f"{s3.root}/out"), "run.json": 0} == {
        **tokenizer_files("old"),
        "run.json": 0,
    }


def test_sentences_stay_only_in_a_checkpoint_that_the_user_named(here):
    command = "train a.txt --vocab-size 300 --superwords-after 280"
    run(command, "-o", "first")
    run(command, "-o", "second", "--checkpoint", "named")
    assert [
        len(list(here.glob(f"{name}/superwords/**/*.parquet"))) > 0
        for name in ("first.checkpoint", "named")
    ] == [False, True]
    assert any(here.glob("first.checkpoint/counts/**/*.parquet"))


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("train a.txt --vocab-size 300 -o out", "out"),
        ("count a.txt -o out", "out"),
        ("tokenize old a.txt --layout megatron -o out", "out"),
        ("prune old --input a.txt --vocab-size 300 -o out", "out"),
        ("eval old --input a.txt --status watched", "watched"),
    ],
)
def test_every_job_has_a_status_and_a_memory_bound(command, folder, here, capsys):
    def status():
        capsys.readouterr()
        run("status --json", folder)
        return json.loads(capsys.readouterr().out)

    (here / "long.jsonl").write_text(json.dumps({"text": "ab " * 2_000_000}))
    with pytest.raises(RayBpeError, match="raise --worker-memory"):
        run(command.replace("a.txt", "long.jsonl"), "--worker-memory", "10MB")
    assert (status()["phase"], "worker-memory" in status()["message"]) == ("failed", True)
    run(command, *["--overwrite"] * (folder == "out"))
    assert status()["phase"] == "done"
