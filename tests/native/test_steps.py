"""Planning, bad input, and steps that are small Python programs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml


def python(name, code, **fields):
    return {"name": name, "commands": [["{python}", "-I", "-S", "-c", code]], **fields}


def bench(code="print('rate 12.5')", name="bench", **fields):
    return python(name, code, figures={"tokens_per_second": r"rate (\S+)"}, **fields)


@pytest.fixture
def native(tmp_path):
    """Writes a native suite and an empty checkout, and gives the flags that name them."""

    def native(*steps, **fields):
        for folder in ("suites/native", "checkout"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        suite = {"kind": "native", "steps": list(steps), **fields}
        (tmp_path / "suites/native/suite.yaml").write_text(yaml.safe_dump(suite))
        return "--suites", str(tmp_path / "suites"), "--source", str(tmp_path / "checkout")

    return native


def reported(folder=Path("reports")):
    cases = json.loads((folder / "summary.json").read_text())["cases"]
    return {case["name"].removeprefix("native-"): case for case in cases}


def planned(cli, *arguments):
    done = cli("plan", "native", "--json", "--commands", "--machine", "8xH100", *arguments)
    assert done.returncode == 0, done.stderr
    return {row["id"].removeprefix("native-"): row for row in json.loads(done.stdout)}


def test_the_suite_joins_only_with_a_checkout(cli):
    assert "native-" not in (listed := cli("plan").stdout)
    assert "the native suite is not included: it needs --source DIR" in listed
    for arguments, words in [
        (["native"], "Name it with --source DIR"),
        (["native", "--source", "nowhere"], "no such folder"),
        (["native", "--source", "."], "has no scripts/build_wheel.py"),
        (["fp8", "--build-only"], "are for a native suite"),
    ]:
        done = cli("run", *arguments)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert "Did you mean 'build_dir'?" in cli("plan", "native", "--set", "bild_dir=x").stderr


def test_each_line_has_its_own_steps(cli):
    old, new = (planned(cli, "--tier", "nightly", "--line", line) for line in ("1.2", "1.3"))
    assert {"gpt_tests", "llama_multi_gpu_decoder", "gpt_bench_static"} <= old.keys() - new.keys()
    assert "torch_bench_inflight" in new.keys() - old.keys()
    assert not any(row["skip"] for row in old.values())
    (command,) = old["llama_multi_gpu_decoder"]["commands"]
    assert all(part in command for part in ("mpirun ", " -n 4 ", "RealDecoderTest", "--gtest_filter=*TP*:*PP*"))


def test_a_flag_is_passed_only_when_its_variable_is_set(cli):
    assert "--trt_root" not in planned(cli)["wheel"]["commands"][0]
    steps = planned(cli, "--tier", "pr", "--set", "trt-root=/opt/trt", "--set", "model_cache=/my models")
    assert "--trt_root=/opt/trt" in steps["wheel"]["commands"][0]
    assert "'--model_cache=/my models'" in steps["gpt_engines"]["commands"][0]


def test_shards_divide_the_tests_and_repeat_the_builds(cli):
    whole, builds = planned(cli, "--tier", "pr"), planned(cli, "--tier", "pr", "--build-only")
    first, second = (planned(cli, "--tier", "pr", "--shard", f"{n}/2").keys() for n in (1, 2))
    assert first | second == whole.keys()
    assert {"wheel"} <= first & second <= builds.keys()
    assert not any("ctest" in command for row in builds.values() for command in row["commands"])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"name": "a"}, "give one of `commands`, `ctest` and `gtest`"),
        ({"name": "a", "commands": ["make all"]}, "a command is a list of arguments"),
        (python("a", "{sorce}"), "Did you mean 'source'?"),
        (python("a", "0", after="bilt"), "unknown earlier step 'bilt'"),
        (python("built", "0"), "an earlier step is also named 'built'"),
        (python("a", "0", figures={"rate": "rate"}), "one pair of parentheses"),
    ],
)
def test_mistakes_in_the_suite_name_their_line(cli, native, step, words):
    done = cli("plan", *native(python("built", "0"), step))
    assert done.returncode == 2
    assert "suite.yaml:" in done.stderr
    assert words in done.stderr


def test_a_benchmark_reads_what_a_build_made(cli, native):
    build = python("build", "open('rate-1.txt', 'w').write('rate 12.5')", makes={"file": "rate-*.txt"})
    assert cli("run", *native(build, bench("print(open('{file}').read())", after="build"))).returncode == 0
    assert reported()["bench"]["findings"][0]["figures"] == {"tokens_per_second": 12.5}
    # The first run's file is still there, and must not stand in.
    assert cli("run", *native(build | python("build", "0"))).returncode == 3
    assert "it wrote no rate-*.txt" in reported()["build"]["message"]


@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        (bench("'rate 5'"), 3, "printed no tokens_per_second"),
        (bench("print('rate nan')"), 3, "printed no tokens_per_second"),
        (bench("print('rate 5, errors 2')", fails_on="errors [1-9]"), 1, "it printed 'errors 2'"),
        (bench("import os; os.kill(os.getpid(), 9)"), 1, "killed by signal 9"),
        (bench("import time; time.sleep(600)", timeout=0.2), 1, "did not finish in 0.2 s"),
        ({"name": "bench", "commands": [["no-such-program"]]}, 3, "no-such-program is not on PATH"),
        ({"name": "bench", "gtest": {"program": "{python}", "arguments": ["-c", "0"]}}, 1, "status 0 and left no XML"),
    ],
)
def test_a_step_that_shows_nothing_does_not_pass(cli, native, step, code, words):
    assert cli("run", *native(step)).returncode == code
    assert words in reported()["bench"]["message"]


def test_a_failed_build_stops_only_what_comes_after_it(cli, native):
    steps = python("build", "raise SystemExit('no compiler')"), bench(after="build"), bench(name="other")
    assert cli("run", *native(*steps)).returncode == 1
    assert [case["outcome"] for case in reported().values()] == ["failed", "errored", "passed"]
    assert "no compiler" in reported()["build"]["message"]
    assert reported()["bench"]["message"] == "not run, because native-build failed"


def test_nothing_is_built_for_tests_that_cannot_run(cli, native):
    flags = native(python("build", "open('built', 'w')"), bench(after="build", needs={"gpus": 1}))
    assert cli("run", *flags).returncode == 3
    assert "every check was skipped: needs 1 GPU" in reported()["(suite)"]["message"]
    assert not Path("checkout/built").exists()
    assert cli("run", *flags, "--build-only").returncode == 0
    assert Path("checkout/built").exists()


def test_a_missing_gpu_is_an_error_when_one_is_required(cli, native):
    flags = native(bench(needs={"gpus": 1}), bench(name="other"))
    assert cli("run", *flags).returncode == 0
    assert cli("run", *flags, "--require", "gpu").returncode == 3


def test_a_selection_with_no_step_is_an_error(cli, native):
    flags = native(bench(tier="nightly"))
    assert cli("run", *flags).returncode == 3
    assert "no step is planned in this tier" in reported()["(suite)"]["message"]
    assert cli("run", *flags, "--tier", "nightly", "-k", "other").returncode == 3
    assert cli("run", *flags, "--tier", "nightly", "-k", "bench and").returncode == 2


def test_steps_and_cases_share_a_report(cli, native, suites, tmp_path):
    flags = native(bench())
    demo = suites("smoke: [{model: tiny}]", "def test_case(case):\n    assert case.id")
    for name in ("demo", "models.yaml"):
        (demo / name).rename(tmp_path / "suites" / name)
    assert cli("run", *flags).returncode == 0
    assert [case["suite"] for case in reported().values()] == ["demo", "native"]
    done = cli("run", *flags[:2])
    assert (done.returncode, [case["suite"] for case in reported().values()]) == (0, ["demo"])
    assert "the native suite is not included" in done.stdout


def test_a_cancelled_run_ends_its_step_and_reports(native, tmp_path):
    code = "import os, time; open('p', 'w').write(str(os.getpid())); os.rename('p', 'pid'); time.sleep(600)"
    command = [sys.executable, "-m", "enginegate", "run", *native(python("build", code), bench())]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as run:
        while not (tmp_path / "checkout/pid").exists() and run.poll() is None:
            time.sleep(0.05)
        os.kill(run.pid, signal.SIGTERM)
    assert run.returncode == 3
    assert not psutil.pid_exists(int((tmp_path / "checkout/pid").read_text()))
    cases = reported(tmp_path / "reports")
    assert [case["outcome"] for case in cases.values()] == ["errored"] * 3
    assert cases["(run)"]["message"] == "the run was interrupted by SIGTERM"
