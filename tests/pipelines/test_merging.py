import json
import shutil
from pathlib import Path

import pytest

from enginegate.report.results import problem
from enginegate.tools.ci.from_reports import annotations


@pytest.fixture
def shards(repository, command):
    def shards(*which, flags=()):
        runs = [command("run", "--shard", one, "--out", f"reports/jobs/{one[0]}", *flags) for one in which]
        assert [done.returncode for done in runs] == [0] * len(runs), [done.stdout + done.stderr for done in runs]
        return runs

    return shards


def merged(cli, *flags):
    done = cli("report", "reports/jobs", *flags)
    done.summary = json.loads(Path("reports/summary.json").read_text())
    return done


@pytest.mark.integration
def test_an_empty_shard_is_harmless_but_must_report(shards, cli):
    *_, empty = shards("1/3", "2/3", "3/3")
    assert "NOT TESTED" in empty.stdout
    done = merged(cli)
    assert (done.returncode, done.summary["counts"]["passed"], done.summary["counts"]["tests"]) == (0, 2, 2)

    assert cli("ci", "durations", "reports").returncode == 0
    durations = json.loads(Path("suites/durations.json").read_text())
    assert durations["seconds"]["torch"]["smoke"].keys() == {"demo-moe-float32", "demo-tiny-float32"}
    assert cli("ci", "durations", "reports/jobs/3").returncode == 2

    shutil.rmtree("reports/jobs/3")
    assert merged(cli).returncode == 1


def test_shards_that_split_different_plans_do_not_merge_to_green(repository, shards, cli):
    shards("1/2")
    repository.write({"suites/durations.json": '{"seconds": {"torch": {"smoke": {"demo-tiny-float32": 900}}}}'})
    shards("2/2")
    done = merged(cli)
    assert {case["case"] for case in done.summary["cases"] if "case" in case} == {"demo-moe-float32"}
    assert (done.returncode, "split different plans" in done.stdout) == (1, True)


@pytest.mark.integration
def test_one_shard_may_skip_everything_but_not_all_of_them(repository, shards, cli):
    repository.write({"suites/waives.txt": "demo-tiny-float32 SKIP (known)"})
    shards("1/2", "2/2")
    assert merged(cli).returncode == 0
    repository.write({"suites/demo/test_demo.py": "import pytest\ndef test_it(case): pytest.skip('no')"})
    shards("1/2")
    done = merged(cli)
    assert (done.returncode, "every check was skipped or waived" in done.stdout) == (1, True)


def test_nothing_changed_blocks_nothing_and_is_not_called_passed(repository, shards, cli):
    repository.write({"README.md": "More."})
    shards("1/1", flags=("--changed-since", "HEAD"))
    done = merged(cli, "--annotate", "github")
    assert (done.returncode, done.summary["verdict"]) == (0, "inconclusive")
    assert done.summary["skipped_because"] == {"not tested: no input changed since HEAD": 2}
    assert "::warning title=enginegate::NOT TESTED" in done.stdout
    assert merged(cli, "--expect", "2").returncode == 1


def test_model_output_stays_text_in_annotations():
    said = "100%0A\r\n::add-mask::x\n##[error]y\u2028" + "z" * 9000
    (line,) = annotations([problem("demo", "a.py::test[x,y]\n::stop", said)])
    head, _, message = line.removeprefix("::").partition("::")
    assert head == "error title=a.py%3A%3Atest[x%2Cy] %3A%3Astop"
    assert message.startswith("100%250A%0A\\::add-mask::x%0A##\\[error]y")
    assert len(message) < 4096 and not {"\n", "\r"} & set(line)


def test_annotations_stay_within_a_steps_limit():
    lines = list(annotations([problem("demo", "test", f"cause {letter}") for letter in "abcdefghijkl"]))
    assert len(lines) == 10
    assert "3 more causes" in lines[-1]
