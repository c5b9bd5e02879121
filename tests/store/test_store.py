import multiprocessing
import os
import time

import pytest

from enginegate.errors import SetupError
from enginegate.store import Store


def write(text):
    return lambda out: (out / "weights").write_text(text)


def test_an_artifact_is_built_once_for_the_same_inputs(tmp_path):
    first = Store(tmp_path).get("engines", {"a": 1, "b": 2}, write("one"))
    again = Store(tmp_path).get("engines", {"b": 2, "a": 1}, write("two"))
    other = Store(tmp_path).get("engines", {"a": 1, "b": 3}, write("three"))
    assert (first.built, again.built, other.built) == (True, False, True)
    assert (again.path / "weights").read_text() == "one"


def test_a_failed_build_publishes_nothing(tmp_path):
    def fail(out):
        write("half")(out)
        raise RuntimeError("boom")

    with pytest.raises(RuntimeError):
        Store(tmp_path).get("engines", {}, fail)
    assert not list(tmp_path.rglob("weights"))


def test_a_killed_build_is_done_again(tmp_path):
    def die(out):
        write("half")(out)
        os._exit(9)

    process = multiprocessing.get_context("fork").Process(target=Store(tmp_path).get, args=("engines", {}, die))
    process.start()
    process.join()
    assert (Store(tmp_path).get("engines", {}, write("whole")).path / "weights").read_text() == "whole"


def test_processes_that_want_one_key_build_it_once(tmp_path):
    def slow(out):
        (tmp_path / f"builder-{os.getpid()}").touch()
        time.sleep(0.3)
        write("x")(out)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=Store(tmp_path).get, args=("engines", {}, slow)) for _ in range(3)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("builder-*"))) == 1


def test_a_truncated_artifact_is_rebuilt_aloud(tmp_path, caplog):
    (Store(tmp_path).get("engines", {}, write("whole")).path / "weights").write_text("wh")
    assert Store(tmp_path).get("engines", {}, write("whole")).built
    assert "damaged" in caplog.text


def test_the_digest_follows_content_and_not_place_or_time(tmp_path):
    store, files = Store(tmp_path / "store"), [tmp_path / name / "model.safetensors" for name in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_bytes(bytes(2**24 + 1))
    before, stat = store.digest(files[:1]), files[0].stat()
    assert before == store.digest(files[1:])
    with files[0].open("r+b") as stream:
        stream.write(b"x")
    os.utime(files[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.digest(files[:1]) != before


def test_an_unusable_store_names_the_fix(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="ENGINEGATE_CACHE"):
        Store(tmp_path / "file").get("engines", {}, write("x"))
