import itertools
import json

import pytest

from enginegate.errors import CheckFailed, Inconclusive
from enginegate.gates.verdict import Verdict
from enginegate.harness.speed.baselines import Baselines, in_force
from enginegate.harness.speed.measuring import MeasurementLoop, findings
from enginegate.harness.speed.records import Key
from enginegate.report.files import write_report
from enginegate.report.results import Result
from enginegate.speed import Workload

KEY = Key(case="perf-a", backend="torch", gpu="H100", gpus=1, cpu="x", cores=2, workload=Workload())
DAYS = itertools.count(1000)


@pytest.fixture
def measure(tmp_path):
    def measure(ms=10, gb=5, key=KEY, **fields):
        history = Baselines.read(tmp_path).history(key)
        rounds = [{side: {"batch time to first token": ms} for side in ("engine", "baseline")}] * 8
        found = MeasurementLoop(key=key, tolerance=0.05, history=history, rounds=rounds, **fields).measurement(gb)
        return found.model_copy(update={"run": found.run.model_copy(update={"measured": f"{next(DAYS)}-01-01"})})

    return measure


@pytest.fixture
def accept(cli, tmp_path):
    def accept(*measurements, flags=()):
        facts = {"speed": [one.model_dump(mode="json") for one in measurements]}
        write_report([Result(suite="perf", name="a", outcome="errored", facts=facts)], tmp_path / "reports", [])
        return cli("baseline", "accept", "reports", "--suites", tmp_path, *flags)

    return accept


def require(measurement):
    Verdict(findings(measurement)).require()


def test_nothing_passes_until_runs_are_accepted_for_this_hardware(measure, accept, cli, tmp_path):
    with pytest.raises(Inconclusive, match=r"nothing was compared.*1 x H100.*enginegate baseline accept"):
        require(measure())
    assert accept(measure()).returncode == 0
    with pytest.raises(Inconclusive, match="Accept more runs"):
        require(measure())
    accept(measure(), measure())
    require(measure())
    for other in ({"gpu": "H200"}, {"gpus": 2}, {"cpu": "y"}, {"backend": "b"}, {"workload": Workload(batch=1)}):
        with pytest.raises(Inconclusive, match="nothing was compared"):
            require(measure(key=KEY.model_copy(update=other)))
    assert "3 of 3 runs in force" in cli("baseline", "ls", "--suites", tmp_path).stdout


def test_time_and_memory_each_fail_and_a_lost_metric_is_no_pass(measure, accept):
    accept(*(measure() for _ in range(5)))
    with pytest.raises(CheckFailed, match=r"first token: 11 ms, slower: worse by \+10.0% \(\+"):
        require(measure(ms=11))
    with pytest.raises(CheckFailed, match="peak GPU memory: 6 GB"):
        require(measure(gb=6))
    with pytest.raises(Inconclusive, match="peak GPU memory, which this run lacks"):
        require(measure(gb=0))
    with pytest.raises(Inconclusive, match="cannot tell, because others hold it"):
        require(measure(ms=20, disturbed="others hold it"))


@pytest.mark.parametrize("accepted", [(9.4, 10.6) * 5, (9.7, 9.8, 10, 10.2, 10.3), (10,)])
def test_a_baseline_too_wide_to_pass_its_equal_passes_nothing(measure, accept, accepted):
    """A shared host can be a quarter faster for a while, which hides a loss."""
    accept(*(measure(ms=ms) for ms in accepted))
    with pytest.raises(Inconclusive, match="nothing can pass"):
        require(measure(ms=10 * 0.75 * 1.05))
    with pytest.raises(CheckFailed):
        require(measure(ms=15))
    assert "starts a new baseline" in accept(measure(ms=5)).stdout


def test_accepting_a_change_starts_a_new_baseline_and_keeps_the_history(measure, accept, tmp_path):
    accept(*(measure() for _ in range(5)))
    slower = [measure(ms=20) for _ in range(3)]
    assert "starts a new baseline; runs in force: 3" in accept(*slower).stdout
    assert "already accepted" in accept(*slower).stdout
    assert measure(ms=20).verdict == "same"
    assert measure(ms=10).verdict == "faster"
    accept(measure(ms=20), flags=["--fresh"])
    history = Baselines.read(tmp_path).history(KEY)
    assert (len(history), len(in_force(history))) == (9, 1)


def test_only_undisturbed_lone_runs_are_accepted(measure, accept, tmp_path):
    for done in (accept(measure(disturbed="busy"), measure(against="b")), accept(measure(), flags=["-k", "other"])):
        assert done.returncode == 2
        assert "no timing here can become a baseline" in done.stderr
    assert not (tmp_path / "baselines.json").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<<<<<<< HEAD", "cannot be read"),
        ('{"version": 2}', "upgrade enginegate"),
        (json.dumps({"baselines": [{"key": KEY.model_dump(), "runs": []}]}), "baselines[0].runs"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(cli, tmp_path, text, said):
    (tmp_path / "baselines.json").write_text(text)
    done = cli("baseline", "accept", "reports", "--suites", tmp_path)
    assert done.returncode == 2
    assert said in done.stderr
    assert (tmp_path / "baselines.json").read_text() == text


def test_a_suite_can_wait_to_be_named(cli, suites):
    folder = suites("only_when_named: true\nsmoke: [{model: tiny}]")
    assert "the demo suite is not included" in cli("plan", "--suites", folder).stdout
    assert "demo-tiny" not in cli("plan", "--suites", folder).stdout
    assert "demo-tiny" in cli("plan", "demo", "--suites", folder).stdout
