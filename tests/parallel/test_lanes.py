"""Real lanes, forked by a real run. Their tests load no model."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

FOUR_CASES = "smoke: [{model: tiny}, {model: tiny, beams: 2}, {model: moe}, {model: moe, beams: 2}]"
HELPERS = """
    import os, pathlib, signal, subprocess, time, pytest

    def meet(name, count):
        pathlib.Path(f"here-{name}").write_text(str(os.getpid()))
        deadline = time.monotonic() + 60
        while len(list(pathlib.Path().glob("here-*"))) < count:
            assert time.monotonic() < deadline, "no other case runs beside this one"
            time.sleep(0.02)
"""
# The lanes' GPUs are described, since nothing here computes on them.
ON_GPUS = """if True:
    import sys
    from enginegate.cli import main
    from enginegate.run.parallel import host
    from enginegate.plan.machine import Gpu, Machine
    Machine.detect = lambda: Machine(tuple(Gpu(f"GPU-{n}", "H100", int(gb), 90) for n, gb in enumerate(sys.argv[1:])))
    host.cores, host.memory_gb = lambda: 16, lambda: 1000
    sys.exit(main(["run", "--suites", "my suites"]))
"""


def outcomes(done):
    return [(case["outcome"], case["message"].split(":")[0]) for case in done.summary["cases"]]


def test_cases_run_at_once_and_a_dead_lane_costs_one_case(suites, command):
    tests = """
    def test_first(case):
        meet(case.id, 2)
        assert case.id != "demo-moe-float32"

    def test_second(case):
        if case.id == "demo-tiny-float32":
            os.kill(os.getpid(), signal.SIGKILL)

    def test_third(case):
        if case.id == "demo-moe-float32-beams2":
            subprocess.Popen(["sleep", "60"], env={})
    """
    done = command("run", "--suites", suites(FOUR_CASES, HELPERS + tests), "--jobs", 2)
    red = {case["name"]: case["message"] for case in done.summary["cases"] if case["outcome"] != "passed"}
    assert (done.returncode, done.summary["counts"]["passed"]) == (1, 9)
    assert "assert" in red.pop("test_first[demo-moe-float32]")
    assert red.pop("test_second[demo-tiny-float32]") == "cut off: the lane that ran this case ended: Killed"
    assert red.pop("test_third[demo-tiny-float32]").startswith("not run: the lane")
    assert red.pop("test_third[demo-moe-float32-beams2] (clean-up)").startswith("it left sleep")
    assert not red


def test_a_suite_that_does_not_opt_in_keeps_its_shared_state(suites, cli, monkeypatch):
    monkeypatch.setattr("enginegate.run.parallel.host.cores", lambda: 64)
    tests = f"import os\ndef test_it(case): assert os.getpid() == {os.getpid()}"
    assert cli("run", "--suites", suites(FOUR_CASES, tests)).returncode == 0


def test_a_timed_case_runs_after_the_lanes_have_ended(suites, command):
    tests = """
    import psutil

    @pytest.mark.cases(where=lambda case: case.model_name == "tiny")
    def test_plain(case):
        meet(case.id, 2)

    @pytest.fixture
    def speed(case):
        return [int(file.read_text()) for file in pathlib.Path().glob("here-*")]

    @pytest.mark.cases(where=lambda case: case.model_name == "moe")
    def test_timed(speed):
        assert len(speed) == 2 and not any(map(psutil.pid_exists, speed))
    """
    done = command("run", "--suites", suites(FOUR_CASES, HELPERS + tests), "--jobs", 4)
    assert outcomes(done) == [("passed", "")] * 4


def run_on_gpus(tmp_path, *sizes):
    variables = os.environ | {"ENGINEGATE_LEASES": str(tmp_path / "leases")}
    command = [sys.executable, "-c", ON_GPUS, *map(str, sizes)]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
    return done, json.loads((tmp_path / "reports/summary.json").read_text())["cases"]


def test_every_gpu_of_the_host_gets_a_case_and_stays_leased(suites, tmp_path):
    tests = """
    from enginegate.launch.leases import Leases

    @pytest.fixture
    def placement(case, request):
        return next(p for p in request.config.pluginmanager.get_plugins() if hasattr(p, "suite_of")).context.placement

    def test_it(placement):
        (another := Leases()).take_free(gpu.uuid for gpu in placement.gpus)
        assert not another.held
        meet("+".join(gpu.uuid for gpu in placement.gpus), 3)
    """
    suites("parallel: true\nsmoke: [{model: tiny}, {model: moe}, {model: tiny, tp: 2}]", HELPERS + tests)
    done, _ = run_on_gpus(tmp_path, 80, 80, 80, 80)
    assert done.returncode == 0, done.stdout
    assert sorted(file.name for file in tmp_path.glob("here-*")) == ["here-GPU-0", "here-GPU-1", "here-GPU-2+GPU-3"]


@pytest.mark.integration
@pytest.mark.parametrize("broken", [False, True])
def test_a_build_overlaps_the_case_that_has_the_gpu(suites, tmp_path, monkeypatch, llama, edited, broken):
    tests = """
    @pytest.mark.cases(where=lambda case: case.settings.dtype == "bfloat16")
    def test_holds_the_gpu(case):
        deadline = time.monotonic() + 200
        while not (logs := list(pathlib.Path("reports/logs").glob("*-build.rank0.log"))):
            assert time.monotonic() < deadline, "nothing is being built"
            time.sleep(0.1)

    @pytest.mark.cases(where=lambda case: case.settings.dtype == "float16")
    def test_finds_its_engine_built(engine):
        if engine.context.broken:
            engine.worker()
        assert engine.folder.is_dir() and not engine.context.session.pool.used
        pytest.skip("found")
    """
    model = edited(llama, hidden_act="no such function") if broken else llama
    monkeypatch.setenv("ENGINEGATE_CACHE", str(tmp_path / "store"))
    cases = "parallel: true\nsmoke: [{model: own, dtype: bf16}, {model: own, dtype: fp16}]"
    suites(cases, HELPERS + tests, f"models: {{own: {{source: '{model}'}}}}")
    _, (first, second) = run_on_gpus(tmp_path, 4)
    assert first["outcome"] == "passed"
    assert ("the build failed" if broken else "found") in second["message"]
    assert len(list((tmp_path / "reports/logs").glob("*-build.rank0.log"))) == 1


@pytest.mark.integration
@pytest.mark.parametrize(("group", "name"), [(True, "SIGINT"), (False, "SIGTERM"), (False, "SIGKILL")])
def test_a_signal_ends_the_lanes_and_their_workers(suites, tmp_path, group, name):
    tests = """
    @pytest.fixture
    def tidy(case):
        yield
        pathlib.Path(f"tidied-{case.id}").touch()

    def test_first(case): assert case

    def test_second(engine, case, tidy):
        worker = engine.context.session.pool.get("engine", 1, {})
        worker.await_start(60)
        meet(case.id, 2)
        worker.call("time:sleep", 60, timeout=60)
    """
    folder = suites(FOUR_CASES, textwrap.dedent(HELPERS + tests))
    run = subprocess.Popen(
        [sys.executable, "-m", "enginegate", "run", "--suites", folder, "--jobs", "2"],
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(list(tmp_path.glob("here-*"))) < 2 and run.poll() is None:
        time.sleep(0.05)
    family = psutil.Process(run.pid).children(recursive=True)
    os.kill(-run.pid if group else run.pid, signal.Signals[name])
    assert run.wait() != 0
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    cases = json.loads(Path(tmp_path, "reports/summary.json").read_text())["cases"]
    states = sorted(case["message"].split(":")[0] for case in cases)
    assert states == [""] * 2 + ["cut off"] * 2 + ["not run"] * 4
    assert len(list(tmp_path.glob("tidied-*"))) == (0 if name == "SIGKILL" else 2)
