"""A write that the run can do without keeps nobody waiting."""

import threading

from ray_bpe.errors import PassingStorageError
from ray_bpe.storage.background import BackgroundWriter
from ray_bpe.storage.location import Location


def test_only_the_last_content_waits_behind_a_write_that_hangs_and_fails(
    tmp_path, monkeypatch, caplog
):
    write, tried = Location.write, []
    began, released = threading.Event(), threading.Event()

    def hanging(file, data):
        tried.append(data)
        if data == b"1":
            began.set()
            released.wait()
            raise PassingStorageError("no answer")
        write(file, data)

    monkeypatch.setattr(Location, "write", hanging)
    writer, file = BackgroundWriter(), Location.of(tmp_path / "status")
    for data in (b"1", b"2", b"3"):
        writer.write(file, data, "The status is old")
        assert began.wait(60)
    released.set()
    writer.flush()
    assert tried == [b"1", b"3"] and file.read() == b"3"
    assert caplog.messages == ["The status is old: no answer."]
