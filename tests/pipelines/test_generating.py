import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from enginegate.tools.ci.files import write_pipelines

CHECKOUT = Path(__file__).parents[2]
SUITE = """
    matrices:
      - {models: [tiny, moe], axes: {dtype: float16, tp: [1, 2]}}
      - {models: tiny, axes: {dtype: bfloat16}, needs: {gpus: 16}}
"""
RUNNERS = """
    shard_minutes: 1
    gpus: [{machine: 1xL4, backend: torch}, {machine: 2xH100, backend: torch, name: big}]
"""


@pytest.fixture
def generated(repository):
    repository.write({"suites/demo/suite.yaml": SUITE, "suites/ci.yaml": RUNNERS})
    return lambda: [yaml.safe_load(path.read_text()) for path in write_pipelines(repository.root)]


@pytest.mark.parametrize("platform", ["gitlab", "github"])
def test_this_repositorys_files_are_fresh(cli, monkeypatch, platform):
    monkeypatch.chdir(CHECKOUT)
    done = cli("ci", platform, "--check")
    assert done.returncode == 0, done.stdout


def test_each_case_goes_to_one_shard_of_the_smallest_runner_that_fits(generated, cli):
    gitlab, _ = generated()
    found, said = {}, ""
    for name in ("pr-gpu-1xl4", "pr-big"):
        flags = re.search(r"--tier.* --backend \w+", gitlab[name]["script"][-1])[0]
        (row,) = gitlab[name]["parallel"]["matrix"]
        for index in row["SHARD"]:
            done = cli("plan", row["SUITE"], *shlex.split(flags), "--shard", f"{index}/{row['SHARDS']}", "--json")
            found.setdefault(name, []).extend(case["id"] for case in json.loads(done.stdout))
            said += done.stderr
    assert {name: sorted(ids) for name, ids in found.items()} == {
        "pr-gpu-1xl4": ["demo-moe-float16", "demo-tiny-float16"],
        "pr-big": ["demo-moe-float16-tp2", "demo-tiny-float16-tp2"],
    }
    assert said.count("set aside: demo-tiny-bfloat16: no GPU runner fits: it needs 16 GPUs") == 1


def test_a_runner_may_leave_its_judging_to_another(generated, repository, cli):
    before = generated()[0]["report"]["rules"]
    repository.write({"suites/ci.yaml": RUNNERS.replace("name: big", "name: big, judge_on: gpu-1xl4")})
    gitlab, github = generated()
    recording, judging = gitlab["pr-big"], gitlab["judge-pr-big"]
    assert "--record recordings/$SUITE-big-$SHARD.zip" in recording["script"][-1]
    assert "--judge recordings/$SUITE-big-$SHARD.zip --require gpu" in judging["script"][-1]
    assert (judging["tags"], judging["parallel"]) == (["gpu-1xl4"], recording["parallel"])
    assert judging["rules"] == [recording["rules"][0] | {"when": "always"}]
    assert gitlab["report"]["rules"] == before
    assert "--record" not in gitlab["pr-gpu-1xl4"]["script"][-1]
    assert "judge-nightly-big" in github["jobs"]["report"]["needs"]
    for name, message in (("big", "is that runner itself"), ("gpu-1xl40", "Did you mean 'gpu-1xl4'?")):
        repository.write({"suites/ci.yaml": RUNNERS.replace("name: big", f"name: big, judge_on: {name}")})
        assert message in cli("ci", "gitlab").stderr


def test_gpu_jobs_need_their_gpus_and_refuse_forks(generated):
    gitlab, github = generated()
    for name in ("pr-big", "nightly-gpu-1xl4"):
        job, step = github["jobs"][name], github["jobs"][name]["steps"][1]
        assert "head.repo.full_name == github.repository" in job["if"] and "ENGINEGATE_GPU" in job["if"]
        assert "SOURCE_PROJECT_ID ==" in gitlab[name]["rules"][0]["if"]
        assert step["run"] == gitlab[name]["script"][-1]
        assert "--backend torch --require gpu" in step["run"]
        assert int(re.search(r"--deadline (\d+)", step["run"])[1]) < 60 * job["timeout-minutes"]
        assert step["env"]["ENGINEGATE_LEASES"] == gitlab[name]["variables"]["ENGINEGATE_LEASES"]


def test_a_self_hosted_cpu_runner_refuses_forks_too(repository, generated):
    repository.write({"suites/ci.yaml": "cpu: {labels: ours}"})
    gitlab, github = generated()
    report = github["jobs"].pop("report")
    assert all("head.repo.full_name == github.repository" in job["if"] for job in github["jobs"].values())
    assert report["if"] == "always()"
    assert report["runs-on"].endswith("""repository) && fromJSON('["self-hosted", "ours"]') || 'ubuntu-latest' }}""")
    assert "SOURCE_PROJECT_ID ==" in gitlab["workflow"]["rules"][0]["if"]


def test_a_misspelt_runners_file_is_not_ignored(repository, cli):
    Path("suites/ci.yaml").unlink(missing_ok=True)
    repository.write({"suites/ci.yml": "gpus: []"})
    assert "Rename it to ci.yaml" in cli("ci", "gitlab").stderr


def test_a_stale_file_is_noticed_and_a_persons_file_is_kept(repository, cli):
    assert cli("ci", "gitlab", "--check").returncode == 1
    assert cli("ci", "gitlab").returncode == cli("ci", "gitlab", "--check").returncode == 0
    repository.write({"suites/new/suite.yaml": "smoke: [{model: tiny}]"})
    done = cli("ci", "gitlab", "--check")
    assert (done.returncode, "+      - {SUITE: new" in done.stdout) == (1, True)
    repository.write({".gitlab-ci.yml": "include: ours.yml"})
    assert cli("ci", "gitlab").returncode == 2
    assert Path(".gitlab-ci.yml").read_text() == "include: ours.yml"
    assert cli("ci", "gitlab", "--file", "ours.yml").returncode == 0
    assert "ci gitlab --file ours.yml --check" in Path("ours.yml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus: [{machine: 2xH10}]", "ci.yaml:1: gpus[0].machine: unknown GPU 'h10'"),
        ("gpus: [{machine: 1xL4}, {machine: 1xl4}]", "two runners are called 'gpu-1xl4'"),
        ("cpu: {backend: tourch}", "Did you mean 'torch'"),
        ("cpu: {host_folder: cache}", "expected an absolute path"),
        ("{cpu: {backend: trtllm}, gpus: []}", "no runner can run any case"),
    ],
)
def test_a_bad_list_of_runners_is_explained(repository, cli, text, message):
    repository.write({"suites/ci.yaml": text})
    done = cli("ci", "github")
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("flags", [("absent",), ("cpu", "--backend", "trtllm"), ("cpu", "--machine", "1xL4")])
def test_a_runner_that_is_unknown_or_contradicted_is_refused(repository, cli, flags):
    assert cli("plan", "--runner", *flags).returncode == 2


def test_githubs_containers_run_as_root_and_those_with_gpus_can_lock_memory(repository, generated):
    repository.write({"suites/ci.yaml": "{cpu: {image: ours}, gpus: [{machine: 2xH100, backend: torch, image: ours}]}"})
    jobs = generated()[1]["jobs"]
    assert all("--user root" in job["container"]["options"] for job in jobs.values())
    unlimited = {name for name, job in jobs.items() if "--ulimit=memlock=-1" in job["container"]["options"]}
    assert unlimited == {"pr-gpu-2xh100", "nightly-gpu-2xh100"}


def test_each_file_names_its_platforms_limit(repository):
    gitlab, github = (path.read_text().partition("\n\n")[0] for path in write_pipelines(repository.root))
    assert ("HF_TOKEN" in gitlab, "Enterprise Server" in github) == (True, True)
