"""What the store survives, with real processes, and the commands that look after it."""

import multiprocessing
import os
import resource
import subprocess
import sys

import pytest

from enginegate.artifacts.digests import REMEMBERED_ABOVE
from enginegate.artifacts.store import Store
from enginegate.errors import SetupError

FORK = multiprocessing.get_context("fork")
PATIENCE = 60


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEGATE_CACHE", str(tmp_path / "my store"))
    return tmp_path / "my store"


@pytest.fixture
def start():
    """Runs a function in another process, and returns that and the end of a pipe to it."""
    processes = []

    def start(function):
        ours, theirs = FORK.Pipe()
        processes.append(FORK.Process(target=function, args=(theirs,)))
        processes[-1].start()
        theirs.close()
        return processes[-1], ours

    yield start
    for process in processes:
        kill(process)


def kill(process):
    process.kill()
    process.join()


def heard(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


def get(name, content=b"whole", store=None):
    return (store or Store()).get("engines", {"name": name}, lambda out: (out / "weights").write_bytes(content), name)


def stalled_build(pipe):
    def build(out):
        (out / "weights").write_text("half")
        pipe.send(out)
        pipe.recv()
        (out / "weights").write_text("first")

    Store().get("engines", {"name": "a"}, build)


def test_a_killed_build_publishes_nothing_and_the_next_build_clears_it_away(root, start):
    builder, pipe = start(stalled_build)
    staging = heard(pipe)
    kill(builder)
    assert Store().entries() == []
    get("b")
    assert not staging.exists()
    assert (get("a").path / "weights").read_text() == "whole"


def test_a_worker_that_outlives_its_run_cannot_touch_the_next_build(root, start, cli):
    builder, pipe = start(stalled_build)
    staging = heard(pipe)
    kill(builder)

    def build(out):
        (out / "weights").write_text("whole")
        late = 'mkdir -p "$0" && echo stale > "$0/weights"'
        subprocess.run(["sh", "-c", late, staging], check=True)

    assert (Store().get("engines", {"name": "a"}, build).path / "weights").read_text() == "whole"
    cli("cache", "prune", "--max-size", "1GB")
    assert len(list(root.rglob("weights"))) == 1


@pytest.mark.parametrize(("first_dies", "expected"), [(False, (False, "first")), (True, (True, "second"))])
def test_a_second_run_waits_for_the_first_and_builds_only_if_that_dies(root, start, first_dies, expected):
    def second(pipe):
        artifact = get("a", b"second", Store(notify=pipe.send))
        pipe.send((artifact.built, (artifact.path / "weights").read_text()))

    builder, to_builder = start(stalled_build)
    heard(to_builder)
    assert get("b").built  # other keys do not wait
    _, to_waiter = start(second)
    assert "waiting for another run" in heard(to_waiter)
    if first_dies:
        kill(builder)
        assert "building" in heard(to_waiter)
    else:
        to_builder.send("go on")
    assert heard(to_waiter) == expected


def overwrite(file):
    stat = file.stat()
    with file.open("r+b") as stream:
        stream.write(b"x")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("size", "harm", "cause"),
    [
        (9, overwrite, "the content of weights has changed"),
        (REMEMBERED_ABOVE + 1, overwrite, "the content of weights has changed"),
        (9, lambda file: os.truncate(file, 2), "weights has 2 bytes, not 9"),
        (9, os.unlink, "weights is missing"),
        (9, lambda file: file.with_name("extra").touch(), "extra was added"),
        (9, lambda file: (file.parents[1] / "manifest.json").write_text("[]"), "manifest is missing or unreadable"),
    ],
    ids=["same-size", "same-size-large", "short", "missing", "added", "manifest"],
)
def test_damage_is_found_and_rebuilt_aloud(root, start, cli, size, harm, cause):
    file = get("a", bytes(size)).path / "weights"
    assert cli("cache", "verify").returncode == 0
    start(lambda _: harm(file))[0].join()
    said = []
    assert get("a", bytes(size), Store(notify=said.append)).built
    assert cause in said[0]
    assert file.read_bytes() == bytes(size)
    harm(file)
    done = cli("cache", "verify")
    assert (done.returncode, cause in done.stdout) == (1, True)


def test_verify_finds_decay_that_no_timestamp_shows(root, cli):
    file = get("a", bytes(REMEMBERED_ABOVE + 1)).path / "weights"
    (memo,) = root.glob("*/digests/*")
    healthy = memo.read_text()
    overwrite(file)
    Store().digest([file])
    for memo in root.glob("*/digests/*"):
        memo.write_text(healthy)
    assert not get("a").built
    assert cli("cache", "verify").returncode == 1
    assert get("a").built


def test_a_file_size_limit_is_no_room(root, start):
    def limited(pipe):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        with pytest.raises(SetupError) as raised:
            get("big", bytes(2**21), Store(notify=len))
        pipe.send(str(raised.value))

    get("a")
    assert "(File too large)" in heard(start(limited)[1])
    assert len(list(root.rglob("weights"))) == 1
    assert not get("a").built


@pytest.fixture
def on_small_disk(root, program):
    """Runs Python with the store on a file system of 1 MB that only it can see."""
    root.mkdir()
    mount = [program("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m small "$0" && exec "$@"', root]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    return lambda *arguments: subprocess.run([*mount, sys.executable, *arguments], capture_output=True, text=True)


def test_a_full_disk_costs_one_build(on_small_disk):
    script = """if True:
        import subprocess
        from enginegate.errors import SetupError
        from enginegate.artifacts.store import Store

        def fill(check):
            return lambda out: subprocess.run(["dd", "if=/dev/zero", f"of={out}/big", "bs=1M", "count=2"], check=check)

        store = Store()
        store.get("engines", {}, lambda out: (out / "small").write_text("whole"))
        for build in (lambda out: (out / "big").write_bytes(bytes(2**21)), fill(True), fill(False)):
            try:
                store.get("engines", {"big": 1}, build)
            except SetupError as error:
                print(error)
        assert not list(store.root.rglob("big"))
        fill(False)(store.root)
        assert (Store().get("engines", {}, None).path / "small").read_text() == "whole"
    """
    done = on_small_disk("-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(No space left on device)") == done.stdout.count("cache prune") == 3


@pytest.mark.integration
def test_a_workers_full_disk_is_no_verdict_and_not_a_failed_engine(on_small_disk, suites, tmp_path):
    folder = suites("smoke: [{model: tiny}]", "def test_it(engine):\n    engine.ranks()")
    done = on_small_disk("-m", "enginegate", "run", "--suites", folder, "--out", tmp_path / "out")
    assert done.returncode == 3, done.stdout
    assert "no room to build miniatures/" in done.stdout


def test_prune_removes_the_least_recently_used_first(root, cli):
    for age, name in enumerate("abc"):
        os.utime(get(name, bytes(10_000)).path.parent / "manifest.json", (age, age))
    get("a")
    assert "removed 1 entry" in cli("cache", "prune", "--max-size", "25 kB").stdout
    assert [entry.manifest().label for entry in Store().entries()] == ["c", "a"]
    assert "2 entries, 20." in cli("cache", "ls").stdout


def test_prune_spares_what_live_runs_use_or_build_until_they_die(root, start, cli):
    def user(pipe):
        store = Store()
        pipe.send(get("used", store=store).path)
        pipe.recv()

    idle = get("idle").path
    (builder, to_builder), (first, to_first), (second, to_second) = map(start, (stalled_build, user, user))
    staging, used, _ = map(heard, (to_builder, to_first, to_second))
    kill(first)
    assert cli("cache", "ls").stdout.count("in use") == 1
    assert "live runs are using it" in cli("cache", "prune", "--max-size", "0").stdout
    assert (idle.exists(), used.exists(), staging.exists()) == (False, True, True)
    kill(builder)
    kill(second)
    cli("cache", "prune", "--max-size", "0")
    assert not list(root.rglob("weights"))


@pytest.mark.parametrize("size", ["50", "1,5GB", "lots"])
def test_an_unclear_size_removes_nothing(root, cli, size):
    kept = get("a").path
    assert cli("cache", "prune", "--max-size", size).returncode == 2
    assert kept.exists()


def test_the_commands_work_before_there_is_a_store(root, cli):
    for action in (["ls"], ["verify"], ["prune", "--max-size", "1GiB"]):
        assert "0 entries" in cli("cache", *action).stdout
