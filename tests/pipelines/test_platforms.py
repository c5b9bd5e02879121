"""Runs generated pipelines in a repository that `init` made."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from enginegate.artifacts.miniatures import miniature_config
from enginegate.tools.ci import github, gitlab
from enginegate.tools.ci.files import write_pipelines

pytestmark = pytest.mark.integration
CHECKOUT = Path(__file__).parents[2]
evaluate = runpy.run_path(str(Path(__file__).with_name("conditions.py")))["evaluate"]
STORING = """\
    import os
    from pathlib import Path


    def test_storing(case):
        Path(os.environ["ENGINEGATE_CACHE"], case.id).mkdir(parents=True)
"""
TWO_SHARDS = {"seconds": {"torch": {"pr": {"demo-tiny-float32": 1000, "demo-moe-float32": 1000}}}}


@pytest.fixture(scope="module")
def wheel(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([program("uv"), "build", "--quiet", "--wheel", "--out-dir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def environment(repository, cli, program, wheel, tmp_path_factory):
    """Adds init's files and the pipelines to the repository. Its jobs take their libraries from this environment."""
    made = tmp_path_factory.mktemp("init")
    (made / "model").mkdir()
    (made / "model/config.json").write_text(json.dumps(miniature_config("llama")))
    done = cli("init", made / "new", "--model", made / "model", "--from", wheel)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(made / "new/suites")
    shutil.copytree(made / "new", repository.root, dirs_exist_ok=True)
    repository.write({"suites/durations.json": json.dumps(TWO_SHARDS), ".git/info/exclude": "/.gitlab-ci-local/"})
    repository.write({"suites/demo/test_demo.py": STORING, "suites/ci.yaml": "gpus: [{machine: 1xL4, backend: torch}]"})
    write_pipelines(repository.root)
    repository.commit({})
    for name in ("make", "nox", "ruff"):
        program(name)
    own = {name: value for name, value in os.environ.items() if not re.match("CI_|GITHUB_|GITLAB_|MAKE|ARGS$", name)}
    return own | {
        "NOX": "nox --no-venv",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{sysconfig.get_path('purelib')}",
        "PIP_NO_DEPS": "1",
        "PIP_IGNORE_INSTALLED": "1",
    }


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, **options)


def test_gitlab_ends_green_with_both_shards_and_red_with_one(repository, environment, program, tmp_path_factory):
    program("rsync")
    # With no `include` and no image to pull, it contacts nothing.
    options = ("--force-shell-executor", "--shell-isolation", "--no-artifacts-to-source", "--no-color")
    local = (program("gitlab-ci-local"), *options, f"--home={tmp_path_factory.mktemp('home')}")
    artifacts = repository.root / ".gitlab-ci-local/artifacts"

    def summary():
        return json.loads((artifacts / "report/reports/summary.json").read_text())

    done = run(*local, env=environment)
    assert done.returncode == 0, done.stdout
    assert ".gitlab-ci.yml is up to date" in done.stdout
    assert (summary()["verdict"], summary()["counts"]["passed"]) == ("passed", 2)
    assert sorted(record["shard"] for record in summary()["runs"]) == [[1, 2], [2, 2]]
    assert (artifacts / "report/reports/junit.xml").read_text().count("<testcase ") == 3
    assert "The GPU jobs were off: ENGINEGATE_GPU is not true" in "".join(summary()["skipped_because"])
    assert len(list(artifacts.parent.glob("cache/*/.nox/cache/store/demo-*"))) == 2

    (second,) = (path for path in artifacts.glob("*/reports/suites/demo/cpu-2") if path.parts[-5] != "report")
    shutil.rmtree(second)
    shutil.rmtree(artifacts / "report")
    done = run(*local, "report", env=environment)
    assert done.returncode == 1, done.stdout
    assert "no report from shard 2/2" in done.stdout
    assert summary()["verdict"] == "inconclusive"


class Actions:
    """As much of GitHub's runner as the workflow uses. Each job gets a fresh clone, and `run` steps run in bash."""

    def __init__(self, repository, environment, folder, context):
        self.repository, self.environment, self.folder, self.context = repository, environment, folder, context
        self.jobs = yaml.safe_load((repository.root / github.PATH).read_text())["jobs"]
        self.artifacts, self.log = {}, ""

    def value(self, expression):
        return evaluate(expression, self.context)

    def text(self, text):
        return re.sub(r"\$\{\{(.*?)}}", lambda found: str(self.value(found[1].strip())), text)

    def job(self, name):
        """Whether each instance passed; none if the job is skipped."""
        job = self.jobs[name]
        rows = job.get("strategy", {}).get("matrix", {}).get("include", [{}])
        return [self.instance(job, row) for row in rows if self.value(job.get("if", "True"))]

    def instance(self, job, row):
        self.context |= {f"matrix.{key}": value for key, value in row.items()}
        work, passed = self.folder / f"job-{len(list(self.folder.iterdir()))}", True
        files = {"GITHUB_WORKSPACE": str(work), "GITHUB_STEP_SUMMARY": str(self.folder / "summary.md")}
        for step in (step for step in job["steps"] if passed or step.get("if") == "always()"):
            action, given = step.get("uses", "").partition("@")[0], step.get("with")
            if "run" in step:
                own = {name: self.text(value) for name, value in (job.get("env", {}) | step.get("env", {})).items()}
                done = run("bash", "-eo", "pipefail", "-c", step["run"], cwd=work, env=self.environment | files | own)
                self.log, passed = self.log + done.stdout, passed and done.returncode == 0
            elif action == "actions/checkout":
                depth = ["--depth=1"] * (given.get("fetch-depth") != 0)
                self.repository.git("clone", "--quiet", *depth, self.repository.root.as_uri(), work)
            elif action == "actions/upload-artifact":
                self.artifacts[self.text(given["name"])] = work / given["path"]
            elif action == "actions/download-artifact":
                wanted = self.text(given.get("pattern") or given["name"])
                for name in (name for name in self.artifacts if Path(name).match(wanted)):
                    shutil.copytree(self.artifacts[name], work / given["path"], dirs_exist_ok=True)
        return passed


def test_the_workflows_commands_test_what_a_forks_pull_request_changed(repository, environment, tmp_path_factory):
    context = {
        "github.event_name": "pull_request",
        "github.repository": "team/checks",
        "github.event.pull_request.head.repo.full_name": "fork/checks",
        "github.event.pull_request.base.sha": repository.git("rev-parse", "HEAD"),
        "vars.ENGINEGATE_GPU": "true",
    }
    repository.commit({"suites/models.yaml": "models: {tiny: {miniature: llama}, moe: {miniature: phimoe}}"})
    actions = Actions(repository, environment, tmp_path_factory.mktemp("actions"), context)
    ran = {name: outcomes for name in actions.jobs if (outcomes := actions.job(name))}
    expected = {"lint": [True], "plan": [True], "test": [True], "pr-cpu": [True, True], "report": [True]}
    assert ran == expected, actions.log
    assert "1 passed, 2 skipped in the pr tier" in (actions.folder / "summary.md").read_text()
    assert "::error" not in actions.log
    assert "::warning title=enginegate::The GPU jobs were off: this change comes from a fork" in actions.log

    del actions.artifacts["shard-cpu-demo-2"]
    assert actions.job("report") == [False]
    assert re.search(r"(?m)^::error title=.*::no report from shard 2/2", actions.log)


@pytest.fixture
def split(repository, environment):
    """The GPU runner only records. No GPU is here, so its jobs are let run on the CPU."""
    runners = "gpu_jobs: true\nonly_changes: false\ngpus: [{machine: 1xL4, backend: torch, judge_on: cpu}]"
    repository.write({"suites/ci.yaml": runners, "suites/demo/test_demo.py": "def test_it(case):\n    assert case\n"})
    for path in write_pipelines(repository.root):
        text = path.read_text().replace(" --require gpu", "")
        path.write_text(text.replace("/var/lib/enginegate", str(repository.root / ".nox/host")))
    repository.commit({})
    return environment


@pytest.mark.slow
def test_gitlab_judges_on_another_runner_and_is_red_without_that(repository, split, program, tmp_path_factory):
    options = ("--force-shell-executor", "--shell-isolation", "--no-artifacts-to-source", "--no-color")
    local = (program("gitlab-ci-local"), *options, f"--home={tmp_path_factory.mktemp('home')}")
    artifacts = repository.root / ".gitlab-ci-local/artifacts"
    done = run(*local, "pr-cpu", "pr-gpu-1xl4", "judge-pr-gpu-1xl4", "report", env=split)
    assert done.returncode == 0, done.stdout
    summary = json.loads((artifacts / "report/reports/summary.json").read_text())
    assert (summary["verdict"], summary["counts"]["passed"]) == ("passed", 4)
    assert sum(bool(record["judged_by"]) for record in summary["runs"]) == 2

    shutil.rmtree(next(artifacts.glob("judge*/reports/suites/demo/gpu-1xl4-2-judged")))
    shutil.rmtree(artifacts / "report")
    done = run(*local, "report", env=split)
    assert (done.returncode, "NOT JUDGED" in done.stdout) == (1, True), done.stdout


@pytest.mark.slow
def test_the_workflow_judges_on_another_runner_and_a_lost_recording_is_red(
    repository, split, program, tmp_path_factory
):
    for linter in (("actionlint",), ("zizmor", "--offline")):
        ignored = ["-ignore", "label .* is unknown"] * (linter[0] == "actionlint")
        done = run(program(linter[0]), *linter[1:], *ignored, github.PATH, cwd=repository.root)
        assert done.returncode == 0, done.stdout
    actions = Actions(repository, split, tmp_path_factory.mktemp("actions"), {"github.event_name": "push"})
    actions.jobs = json.loads(json.dumps(actions.jobs).replace("${{ secrets.HF_TOKEN }}", ""))
    judge = actions.jobs["judge-pr-gpu-1xl4"]
    assert judge.pop("if") == "${{ !cancelled() && needs.pr-gpu-1xl4.result != 'skipped' }}"
    for name in ("pr-cpu", "pr-gpu-1xl4", "judge-pr-gpu-1xl4", "report"):
        assert set(actions.job(name)) == {True}, actions.log
    assert "4 passed" in (actions.folder / "summary.md").read_text()

    del actions.artifacts["recording-gpu-1xl4-demo-2"]
    assert actions.instance(judge, judge["strategy"]["matrix"]["include"][1]) is False
    del actions.artifacts["shard-gpu-1xl4-demo-2-judged"]  # it had nothing to upload
    assert actions.job("report") == [False]
    assert re.search(r"(?m)^::error title=.*::NOT JUDGED", actions.log)


@pytest.mark.parametrize(
    "command",
    [
        ("actionlint", github.PATH),
        ("zizmor", "--offline", github.PATH),
        ("check-jsonschema", "--builtin-schema=vendor.github-workflows", github.PATH),
        ("check-jsonschema", "--builtin-schema=vendor.gitlab-ci", gitlab.PATH),
    ],
    ids=["actionlint", "zizmor", "github-schema", "gitlab-schema"],
)
def test_the_shipped_files_pass_their_linters(program, command):
    done = run(program(command[0]), *command[1:], cwd=CHECKOUT)
    assert done.returncode == 0, done.stdout
