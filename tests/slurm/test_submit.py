"""`enginegate run --slurm` against the real Slurm."""

import json
import re
import runpy
import signal
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration
LAUNCH = Path(__file__).parents[1] / "launch"
leftovers = runpy.run_path(str(LAUNCH / "behaviours.py"))["leftovers"]
STALLS = """
    import json, pathlib

    def test_first(case):
        assert case

    def test_second(engine, settings):
        session = engine.context.session
        launcher = session.machine.launcher(2, ()) if settings.tp > 1 else None
        worker = session.pool.get("engine", settings.tp, {}, launcher=launcher)
        made = worker.call("behaviours:litter", timeout=120)
        worker.call("time:sleep", 2, timeout=60)
        pathlib.Path("making").write_text(json.dumps(made))
        pathlib.Path("making").rename("made")
        worker.call("time:sleep", 600, timeout=600)
"""


def finish(process, folder):
    output = process.communicate(timeout=900)[0]
    cases = json.loads((folder / "reports/summary.json").read_text())["cases"]
    return output, {case["name"]: case for case in cases}


def test_a_sharded_suite_with_a_tp_2_case_across_both_nodes(submit, suites, tmp_path):
    tests = """
        import os, pytest
        from enginegate.gates import probes

        def test_size(settings):
            assert os.environ["SLURM_JOB_NUM_NODES"] == str(settings.tp)

        @pytest.mark.cases(where=lambda case: case.settings.tp > 1)
        def test_judged(engine, reference):
            engine.evidence().require()
            reference.judge(engine.run(probes.ragged_batch())).require()
            assert engine.worker().call("os:getenv", "SLURMD_NODENAME", timeout=60) == ["n1", "n2"]
            assert engine.call("identity") == [(0, 2, 0), (1, 2, 0)]
    """
    folder = suites("smoke: [{model: moe}, {model: tiny, tp: 2}]", tests)
    process = submit("--suites", folder, "--shards", 2, "--nodes", 2, "--time", "20:00", "--min-checks", 3)
    output, cases = finish(process, tmp_path)
    assert process.returncode == 0, output
    assert [case["outcome"] for case in cases.values()] == ["passed"] * 3
    runs = json.loads((tmp_path / "reports/summary.json").read_text())["runs"]
    assert sorted(run["shard"] for run in runs) == [[1, 2], [2, 2]]
    assert all("--deadline=1080" in run["command"] for run in runs)
    logs = cases["test_judged[demo-tiny-float32-tp2]"]["logs"]
    assert all((tmp_path / "reports" / log).exists() for log in logs)


def test_a_job_cancelled_midway_keeps_its_finished_checks(cluster, submit, suites, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(LAUNCH), prepend=":")
    process = submit("--suites", suites("smoke: [{model: tiny, tp: 2}]", STALLS), "--nodes", 2)
    cluster.until(lambda: (tmp_path / "made").exists() or process.poll() is not None)
    (job,) = cluster.queue()
    cluster.ask("scancel", job)
    output, cases = finish(process, tmp_path)
    assert process.returncode == 3, output
    assert [case["outcome"] for case in cases.values()] == ["errored", "passed", "errored"]
    assert cases["(shard 1/1)"]["message"].startswith(f"Slurm job {job} was cancelled after 1 of 2 checks.")
    assert list(map(leftovers, json.loads((tmp_path / "made").read_text()))) == [[], []]


def test_ctrl_c_cancels_our_jobs_and_no_other(cluster, submit, suites, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(LAUNCH), prepend=":")
    monkeypatch.setenv("SQUEUE_NAMES", "enginegate")
    # Under the same name. It holds one node, so that our second shard has to wait.
    other = ["--parsable", "--job-name=enginegate", "--exclusive", "--output=/dev/null", "--wrap=sleep 600"]
    bystander = cluster.ask("sbatch", *other).strip()
    folder = suites("smoke: [{model: tiny}, {model: moe}]", STALLS)
    process = submit("--suites", folder, "--shards", 2, "--sbatch", "exclusive")
    cluster.until(lambda: (tmp_path / "made").exists() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    output, cases = finish(process, tmp_path)
    assert process.returncode == 3, output
    assert cluster.ask("squeue", "--noheader", "--format=%i %T").split() == [bystander, "RUNNING"]
    assert "cancelled after 1 of 2 checks. enginegate cancelled it" in cases["(shard 1/2)"]["message"]
    assert re.search("never started.*interrupted by SIGINT", cases["(shard 2/2)"]["message"])


def test_shards_ask_for_their_own_gpus_and_a_deadline_ends_the_wait(cluster, submit, suites, tmp_path):
    folder = suites("smoke: [{model: moe}, {model: tiny, tp: 2, pp: 2}]", "def test_it(case): assert case")
    stale = tmp_path / "reports/shards/1/junit.xml"
    stale.parent.mkdir(parents=True)
    stale.write_text('<testsuite name="old" tests="1"><testcase name="old"/></testsuite>')
    flags = ["--shards", 2, "--nodes", 2, "--machine", "2xH100", "--partition", "closed", "--deadline", 3]
    process = submit("--suites", folder, *flags)
    output, cases = finish(process, tmp_path)
    assert (process.returncode, cluster.queue()) == (3, []), output
    jobs = ",".join(re.findall(r"(?m)^job (\d+):", output))
    asked = cluster.ask("squeue", "--noheader", "--states=all", f"--jobs={jobs}", "--format=%D %b").splitlines()
    assert sorted(re.sub("gres.", "", line) for line in asked) == ["1 gpu:1", "2 gpu:2"]
    assert list(cases) in (["(shard 1/2)", "(shard 2/2)"], ["(shard 2/2)", "(shard 1/2)"])
    assert all(re.search("never started.*deadline of 3 s", case["message"]) for case in cases.values())


def test_an_array_that_sbatch_refuses_takes_the_others_with_it(cluster, submit, suites, tmp_path):
    folder = suites("smoke: [{model: tiny}, {model: moe}]", "def test_it(case): assert case")
    # The empty third shard needs no GPU, so it is an array of its own, with an index past MaxArraySize.
    flags = ["--shards", 3, "--machine", "1xH100", "--partition", "closed", "--deadline", 60]
    process = submit("--suites", folder, *flags)
    output, cases = finish(process, tmp_path)
    assert (process.returncode, cluster.queue()) == (2, []), output
    assert "cancelled job" in output
    assert re.search("(?s)sbatch refused.*Invalid job array specification", cases["(run)"]["message"])
