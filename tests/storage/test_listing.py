"""Local folders and other file systems are listed completely, or not at all."""

import glob
import os
import threading
import time
import zipfile

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ray_bpe import heartbeat
from ray_bpe.corpus.listing import list_files
from ray_bpe.errors import ConfigError, InputError, PassingStorageError, StorageError
from ray_bpe.storage import attempts, requests
from ray_bpe.storage.drivers.base import Driver
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import read_whole


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text")


def paths(url):
    return [file.location.path for file in list_files([str(url)], {})]


def test_globs_find_what_pythons_glob_finds(tmp_path, rng):
    for _ in range(60):
        folders = rng.choices(["a", "b", "ab", ".c"], k=rng.randrange(4))
        touch(tmp_path.joinpath(*folders, rng.choice(["a.t", "b.t", "c.u", ".d"])))
    for _ in range(200):
        names = rng.choices(["a", "*", "**", "?b", "[!a]", "*.t", "a.t"], k=rng.randint(1, 4))
        pattern = os.path.join(tmp_path, *names)  # noqa: PTH118
        matches = glob.glob(pattern, recursive=True) + glob.glob(f"{pattern}/**", recursive=True)  # noqa: PTH207
        if expected := sorted(set(filter(os.path.isfile, matches))):
            assert paths(pattern) == expected, pattern


@pytest.mark.parametrize("path", ["", "*/*.txt", "**/*.txt", "**", "b"])
def test_an_unreadable_folder_is_an_error(path, tmp_path, monkeypatch):
    for name in ("a/1.txt", "b/2.txt"):
        touch(tmp_path / name)

    def scandir(folder, scandir=os.scandir):
        """Permissions would not stop root."""
        if folder == str(tmp_path / "b"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        for ask in (lambda: paths(tmp_path / path), Location.of(tmp_path / "b").children):
            with pytest.raises(StorageError, match=r"cannot list .*/b: .*Permission denied"):
                ask()


def test_links(tmp_path):
    touch(tmp_path / "d/v2/a.txt")
    (tmp_path / "d/latest").symlink_to("v2")
    both = [f"{tmp_path}/d/{folder}/a.txt" for folder in ("latest", "v2")]
    assert [paths(tmp_path / path) for path in ("d", "d/*/*.txt", "d/**/*.txt")] == [both] * 3
    (tmp_path / "d/broken.txt").symlink_to("absent")
    with pytest.raises(InputError, match=r"broken\.txt is not a regular file"):
        paths(tmp_path / "d")
    (tmp_path / "d/v2/up").symlink_to("..")
    with pytest.raises(InputError, match="up is a link to a folder that holds it"):
        paths(tmp_path / "d")


def test_a_misplaced_double_star_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"\*\*/\*\.txt"):
        paths(tmp_path / "**.txt")


def test_entries_have_sizes_and_times_and_stamps_are_those_of_the_first_release(tmp_path):
    touch(tmp_path / "a.txt")
    (tmp_path / "b").mkdir()
    os.utime(tmp_path / "a.txt", (5, 1234.5))
    assert [child.name for child in Location.of(tmp_path).children()] == ["a.txt", "b"]
    assert Location.of(tmp_path / "none").children() == []
    assert list_files([str(tmp_path)], {})[0].stamp == "1234.5"


def test_files_in_memory_and_in_archives_are_not_taken_for_changed(tmp_path):
    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/d/a.txt", b"text")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/a.txt", "text")
    zipped = (f"zip://{path}::{tmp_path}/a.zip" for path in ("", "d", "**/*.txt", "*/a.txt"))
    for url in (f"memory://{tmp_path}/d", *zipped):
        (file,) = list_files([url], {})
        assert file.stamp and read_whole(file.location, file.stamp) == b"text"


def test_a_listing_that_hangs_is_given_up(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(attempts, "UNSEEN_SECONDS", 0.05)
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(Driver, "entries", lambda *_, **__: released.wait())
    with pytest.raises(PassingStorageError, match=r"cannot list .*no progress"):
        paths(tmp_path)
    released.set()


def test_a_worker_beats_while_it_waits_to_try_again(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "BACKOFF_SECONDS", (0.01,))
    beats = []

    def request():
        beats.append((heartbeat.CURRENT.get().beats, time.monotonic()))
        raise TimeoutError

    with pytest.raises(PassingStorageError):
        Location.of(tmp_path).retrying("read", request)
    (first, began), (second, ended) = beats
    assert second > first and ended > began


def test_requests_are_sized_to_take_about_a_second():
    driver = Driver(LocalFileSystem)
    for rate in (50e6, 100e3, 5e6):
        for _ in range(6):
            driver.note_request(driver.request_bytes, 0.03 + driver.request_bytes / rate)
        assert 0.5 < driver.request_bytes / rate < 1.1
