"""The shipped suite on a miniature checkout, with real CMake, pip, ctest, GoogleTest and mpirun."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from enginegate.launch.mpirun import find_mpirun

pytestmark = pytest.mark.integration
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def run(tmp_path_factory, program):
    """Runs some steps, with their need for GPUs taken out, and adds the `checks` of the summary by name."""
    program("cmake"), program("ctest")
    header = [program("c++"), "-E", "-x", "c++", "-include", "gtest/gtest_pred_impl.h", os.devnull]
    if subprocess.run(header, capture_output=True).returncode:
        (pytest.fail if os.environ.get("ENGINEGATE_REQUIRE_PROGRAMS") else pytest.skip)("GoogleTest is not installed")
    work = tmp_path_factory.mktemp("native")
    shutil.copytree(HERE / "checkout", work / "my checkout")
    subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
    suite = yaml.safe_load((HERE.parents[1] / "suites/native/suite.yaml").read_text())
    suite["steps"] = [step | {"needs": {}} for step in suite["steps"]]
    (work / "suites/native").mkdir(parents=True)
    (work / "suites/native/suite.yaml").write_text(yaml.safe_dump(suite, sort_keys=False))
    environment = {"MPI_HOME": str(Path(find_mpirun().path).parents[1]), "PIP_NO_INDEX": "1"}
    environment["GTEST_FILTER"] = "Nothing"  # left over in a shell, it must not narrow the run

    def run(*arguments, **faults):
        command = [sys.executable, "-m", "enginegate", "run", "native", "--tier", "pr", "--source", "my checkout"]
        command += [f"--set=python={work}/venv/bin/python", "--set=cuda_architectures=80-real;90-real", *arguments]
        done = subprocess.run(
            command, cwd=work, env=os.environ | environment | faults, capture_output=True, text=True, timeout=600
        )
        assert not done.stderr
        done.reports = work / "reports"
        done.summary = json.loads((done.reports / "summary.json").read_text())
        done.checks = {check["name"].removeprefix("native-"): check for check in done.summary["cases"]}
        return done

    return run


def outcomes(done):
    return {name: check["outcome"] for name, check in done.checks.items()}


def test_every_way_to_end_is_reported_as_itself(run, cli):
    done = run()
    expected = {
        "passed": "wheel install google_tests lora_data unit_common Common.ReadsTheGeneratedData Runtime.Passes "
        "unit_kernels Gemm.Half unit_kernels_fp8 Gemm.Fp8 "
        "multi_gpu_mpi_utils Ranks.AreFourInOneWorld Ranks.AreHealthy",
        "skipped": "Common.Skips Common.WouldFail Ranks.DISABLED_WouldFail",
        "failed": "unit_runtime Runtime.Fails Runtime.Crashes Runtime.Aborts",
        "errored": "unit_batch_manager forgottenTest_NOT_BUILT absentTest unit_executor unit_thop "
        "multi_gpu_user_buffer",
    }
    assert outcomes(done) == {name: key for key, names in expected.items() for name in names.split()}, done.stdout
    assert done.returncode == 1
    said = {
        "Runtime.Fails": "the sum is off",
        "Runtime.Crashes": "SegFault",
        "Runtime.Aborts": "aborted",
        "absentTest": "Unable to find executable",
        "unit_executor": "selected no test",
        "unit_thop": "holds no tests for ctest",
        "multi_gpu_user_buffer": "userBufferTest is missing",
    }
    for name, words in said.items():
        assert words in done.checks[name]["message"]
    assert done.checks["Gemm.Fp8"]["case"] == "native-unit_kernels_fp8"
    assert "-k '[native-unit_runtime]'" in done.checks["Runtime.Fails"]["repeat"]
    assert "left out: this checkout has no TensorRT engine backend" in done.stdout

    assert cli("report", done.reports, "--out", "merged").returncode == 1
    assert json.loads(Path("merged/summary.json").read_text())["counts"] == done.summary["counts"]


def test_healthy_ranks_pass(run):
    done = run("-k", "mpi_utils")
    assert done.returncode == 0, done.stdout
    assert "install" not in done.checks


def test_a_failure_on_one_rank_that_is_not_the_leader(run):
    done = run("-k", "mpi_utils", FAILING_RANK="2")
    assert done.returncode == 1
    assert done.checks["Ranks.AreFourInOneWorld"]["outcome"] == "passed"
    assert done.checks["Ranks.AreHealthy"]["message"].startswith("on rank 2: ")
    assert "a planted failure" in done.checks["Ranks.AreHealthy"]["message"]


def test_a_rank_that_crashes_leaves_no_report_and_fails(run):
    done = run("-k", "mpi_utils", CRASHING_RANK="3")
    step = done.checks["multi_gpu_mpi_utils"]
    assert (done.returncode, step["outcome"]) == (1, "failed")
    assert "left no XML on rank" in step["message"]
    assert "signal 11" in step["message"]
