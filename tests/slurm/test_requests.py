"""What is asked of Slurm, and what is made of its answers. None of this needs a cluster."""

import pickle
import queue
import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path

import pytest

from enginegate.artifacts.sources import shape_of
from enginegate.backends.torch.spec import TORCH
from enginegate.cli.arguments import build_parser
from enginegate.cli.slurm_flags import for_the_shards
from enginegate.errors import SetupError
from enginegate.launch.mpirun import without_outer_job
from enginegate.launch.network import AuthenticatedListener, dial
from enginegate.launch.slurm import allocation
from enginegate.launch.slurm.srun import Allocation, Srun
from enginegate.launch.worker import Worker
from enginegate.plan.case import Case
from enginegate.plan.machine import described_machine
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.report.files import write_report
from enginegate.report.journal import Journal
from enginegate.report.results import problem
from enginegate.report.runs import RunRecord
from enginegate.tools.slurm.arrays import GONE, ArrayTask, log_of
from enginegate.tools.slurm.shards import Shards, Size, size_for
from enginegate.tools.slurm.submit import deadline

GPUS = described_machine("4xH100").gpus
HOMES = dict(zip((gpu.uuid for gpu in GPUS), "aabb", strict=True))
ALLOCATION = Allocation(gpus=GPUS, nodes=("a", "b"), address="127.0.0.1", mpi="pmix", homes=HOMES)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("1", 1), ("90", 90), ("1:30", 2), ("2:00:00", 120), ("1-12", 2160), ("1-0:30", 1470), ("0-1:02:03", 63)],
)
def test_times_are_read_as_slurm_reads_them(text, minutes):
    assert build_parser().parse_args(["run", "--time", text]).time == minutes
    assert minutes * 30 < deadline(minutes) <= minutes * 60 - 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--time", "2h"], "not a time"),
        (["--time", "0"], "not a time"),
        (["--shards", "0"], "not a whole number"),
        (["--sbatch=-A ml"], "long options"),
        (["--sbatch", "arr=1-9"], "use --shards"),
    ],
)
def test_a_bad_flag_is_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["run", "--slurm", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--slurm"], 3, "needs sbatch, squeue, scancel on PATH"),
        (["--nodes", "2"], 2, "Add --slurm"),
        (["--slurm", "--shard", "1/2"], 2, "Give --shards N"),
        (["--slurm", "--require", "gpu"], 2, "--machine 8xH100"),
        (["--slurm", "--machine", "2xH100", "--gpus-per-node", "4"], 2, "more than --machine's 2"),
        (["--slurm", "typo"], 2, "unknown suite"),
    ],
)
def test_nothing_is_submitted_when(cli, suites, monkeypatch, tmp_path, flags, code, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("run", "--suites", suites("smoke: [{model: tiny}]"), *flags)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


def test_shards_get_every_flag_but_those_of_the_whole_run():
    whole = ["--slurm", "--shards=4", "--sbatch", "qos=low", "--out", "there", "--deadline", "9", "--min-checks=2"]
    own = ["fp8", "--tier", "pr", "-k", "a or b", "--mpi=pmi2", "--resume"]
    assert for_the_shards([*own[:3], *whole, *own[3:]]) == own


@pytest.mark.parametrize(
    ("machine", "splits", "size"),
    [
        ("8xH100", [1, 2], Size(1, 2)),
        ("8xH100", [16, 2], Size(2, 8)),
        ("8xH100", [12], Size(2, 6)),
        ("8xH100", [32, 4], Size(1, 4)),
        ("8xH100", [], Size(1, 0)),
        ("cpu", [1], Size(1, 0)),
        ("cpu", [4], Size(2, 0)),
    ],
)
def test_a_shard_asks_for_what_its_largest_case_can_get(machine, splits, size):
    model, node = Model(miniature="llama"), described_machine(machine)
    same = {"id": "case", "suite": "suite", "model_name": "model", "model": model, "shape": shape_of(model)}
    cases = [Case(settings=Settings(tp=tp), **same) for tp in splits]
    assert size_for(cases, node, Size(2, len(node.gpus)), TORCH.place) == size


def test_ranks_go_where_their_gpus_are():
    assert ALLOCATION.launcher(2, GPUS[:2]) is None
    assert ALLOCATION.launcher(1, ()) is None
    assert ALLOCATION.launcher(4, ()).nodes == ("a", "a", "b", "b")
    assert ALLOCATION.launcher(1, GPUS[2:]).visible(0) == ["GPU-2", "GPU-3"]
    launcher = ALLOCATION.launcher(3, GPUS[:3])
    assert [launcher.visible(rank) for rank in range(3)] == [["GPU-0", "GPU-1"], ["GPU-0", "GPU-1"], ["GPU-2"]]
    assert launcher.command(["x"])[:4] == ["srun", "--mpi=pmix", "--ntasks=3", "--nodelist=a,a,b"]
    with pytest.raises(SetupError, match="one process, but its 4 GPUs are on a, b"):
        ALLOCATION.launcher(1, GPUS)


def test_srun_keeps_the_job_and_mpirun_drops_it():
    job = {"SLURM_JOB_ID": "7", "SLURM_CONF": "slurm.conf", "PMI_RANK": "0"}
    assert Srun(("a", "b")).environment(job | {"SLURM_NTASKS_PER_NODE": "1"}) == job
    assert without_outer_job(job) == {}


@pytest.mark.parametrize(
    ("held", "count"),
    [("gpu:h100:8(IDX:0-7)", 8), ("gpu:a100:1(IDX:0),gpu:1g.5gb:2(IDX:1,3),shard:9(0/4)", 3), ("nic:2", 0), ("", 0)],
)
def test_a_jobs_gpus_are_read_from_its_own_record(monkeypatch, held, count):
    record = "JobId={} ArrayJobId=7\n   NumNodes=2\n     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES={}\n\n"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(allocation, "ask", lambda _: record.format(7, held) + record.format(70, "gpu:5(IDX:0-4)"))
    assert allocation.gpus_per_node() == count


def test_a_wrapper_is_refused_without_mpi(tmp_path):
    with pytest.raises(SetupError, match="trtllm-llmapi-launch needs MPI"):
        Worker(2, tmp_path / "log", launcher=Srun(("a", "b"), "127.0.0.1"), wrapper=["trtllm-llmapi-launch"])


def test_only_a_caller_who_knows_the_secret_is_heard():
    heard = queue.SimpleQueue()
    door = AuthenticatedListener("127.0.0.1", lambda link: heard.put(link.recv()))
    with socket.create_connection(door.address), Client(door.address) as stranger:
        stranger.recv_bytes()
        stranger.send_bytes(pickle.dumps("a stranger"))
        assert b"FAILURE" in stranger.recv_bytes()
        with pytest.raises(AuthenticationError):
            dial(*door.address, "another launch's")
        with dial(*door.address, door.secret) as rank:
            rank.send("a rank")
            assert (heard.get(timeout=60), heard.empty()) == ("a rank", True)
    door.close()


@pytest.mark.parametrize("address", ["", "0.0.0.0", "0"])
def test_every_interface_is_refused(address):
    with pytest.raises(SetupError, match="means every interface"):
        AuthenticatedListener(address, print)


def begin(folder: Path, ended: bool):
    journal = Journal(folder / "1")
    journal.begin(RunRecord(id="run"), {}, resume=False)
    journal.plan({"check": problem("suite", "check", "")})
    if ended:
        journal.end()
    journal.close()


@pytest.mark.parametrize(
    ("state", "ended", "log", "message"),
    [
        ("TIMEOUT", False, "", "reached its time limit after 0 of 1 checks. Raise --time"),
        ("PREEMPTED", True, "", "was preempted after 0 of 1 checks"),
        ("FAILED", True, "not run: the run reached its deadline of 40 s", "ran out of time"),
        (GONE, False, "", "left the queue after 0 of 1 checks"),
        ("FAILED", None, "python: not found", "python: not found"),
        ("FAILED", None, None, "wrote no log"),
        ("FAILED", True, "1 failed", None),
        (GONE, True, "1 passed", None),
    ],
)
def test_only_a_job_that_ran_to_its_end_is_no_error(tmp_path, state, ended, log, message):
    shards = Shards(tmp_path, 1, resume=False)
    if ended is not None:
        begin(tmp_path, ended)
        write_report([problem("suite", "check", log)], tmp_path / "1")
    if log is not None:
        log_of(tmp_path, 1).write_text(log)
    told = [result.message for result in shards.endings([ArrayTask(1, "7_1", state)], None)]
    assert [message in text for text in told] == [True] * bool(message), told


def test_an_earlier_journal_does_not_vouch_for_a_resumed_job(tmp_path):
    begin(tmp_path, ended=True)
    shards = Shards(tmp_path, 1, resume=True)
    log_of(tmp_path, 1).write_text("cannot resume")
    (error,) = shards.endings([ArrayTask(1, "7_1", "FAILED")], None)
    assert "failed before its first check" in error.message
