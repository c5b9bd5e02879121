"""Recording a run and judging it gives what a direct run gives."""

import json
import shutil

import pytest

ONE_CASE = "smoke: [{model: tiny}]"
PASSES = "def test_passes(case): assert case\n"
FAILS = "def test_fails(case): assert not case\n"


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def outcomes(summary):
    return {check["name"].partition("[")[0]: check["outcome"] for check in summary["cases"]}


def test_a_recording_is_red_in_a_merge_until_it_is_judged(cli, suites, tmp_path):
    folder = suites(ONE_CASE, PASSES)
    recorded = cli("run", "--suites", folder, "--record", "run.zip", "--out", "all/recorded")
    assert (recorded.returncode, "NOT JUDGED" in recorded.stdout, "PASSED" in recorded.stdout) == (3, True, False)
    assert cli("report", "all", "--expect", 1, "--out", "early").returncode == 1
    assert cli("judge", "run.zip", "--suites", folder, "--out", "all/judged").returncode == 0
    for reports in (["all"], ["early", "all/judged"], ["all/judged", "early"]):
        assert cli("report", *reports, "--expect", 1).returncode == 0
        assert summary_in(tmp_path / "reports")["counts"]["tests"] == 1
    assert cli("report", "all", "--expect", 2).returncode == 1


@pytest.mark.integration
def test_nothing_recorded_or_judged_is_a_stored_pass(cli, suites):
    folder = suites(ONE_CASE, PASSES)
    cli("run", "--suites", folder, "--record", "run.zip")
    assert cli("judge", "run.zip", "--suites", folder).returncode == 0
    assert "reused" not in cli("run", "--suites", folder, "--reuse").stdout.replace(str(folder), "")
    assert "(1 reused)" in cli("run", "--suites", folder, "--reuse").stdout


def test_the_waivers_are_those_at_hand_when_judging(cli, suites):
    folder = suites(ONE_CASE, PASSES + FAILS)
    waiver = "demo/test_demo.py::test_fails XFAIL (a known fault)\n"
    assert cli("run", "--suites", folder, "--record", "unwaived.zip").returncode == 1
    (folder / "waives.txt").write_text(waiver)
    assert cli("judge", "unwaived.zip", "--suites", folder).returncode == 0
    assert cli("run", "--suites", folder, "--record", "waived.zip").returncode == 3
    (folder / "waives.txt").unlink()
    assert cli("judge", "waived.zip", "--suites", folder).returncode == 1


def test_the_bundled_suites_do_not_stand_in_for_the_users(cli, suites, tmp_path, monkeypatch):
    own = suites(ONE_CASE, PASSES + FAILS)
    bundled = shutil.copytree(own, tmp_path / "package/suites")
    monkeypatch.setattr("enginegate.plan.suite.__file__", str(tmp_path / "package/plan/suite.py"))
    (bundled / "waives.txt").write_text("demo/test_demo.py::test_fails XFAIL (a known fault)\n")
    cli("run", "--suites", own, "--record", "own.zip")
    done = cli("judge", "own.zip")
    assert (done.returncode, "suites are not here" in done.stdout) == (1, True), done.stdout
    cli("run", "--record", "bundled.zip")
    assert cli("judge", "bundled.zip").returncode == 0


@pytest.mark.parametrize("last", ["", "def test_later(case): assert case"], ids=["last check", "more to come"])
def test_a_run_that_was_cut_short_is_never_judged_green(cli, suites, tmp_path, last):
    folder = suites(ONE_CASE, f"{PASSES}def test_stops(case): raise KeyboardInterrupt\n{last}")
    assert cli("run", "--suites", folder, "--record", "run.zip").returncode == 3
    done = cli("judge", "run.zip", "--suites", folder)
    assert (done.returncode, "the recording was cut short" in done.stdout) == (3, True), done.stdout
    assert outcomes(summary_in(tmp_path / "reports"))["test_passes"] == "passed"


def test_the_plan_is_held_against_the_judged_results(cli, suites):
    folder = suites(ONE_CASE, PASSES)
    cli("run", "--suites", folder, "--record", "run.zip", "--min-checks", 2)
    assert "--min-checks asks for 2" in cli("judge", "run.zip", "--suites", folder).stdout
    folder = suites(ONE_CASE, "import no_such_module")
    assert cli("run", "--suites", folder, "--record", "run.zip").returncode == 2
    assert cli("judge", "run.zip", "--suites", folder).returncode == 2


@pytest.mark.parametrize("flag", ["--resume", "--reuse", "--slurm"])
def test_flags_that_cannot_be_recorded_are_refused(cli, suites, flag):
    done = cli("run", "--suites", suites(ONE_CASE, PASSES), "--record", "run.zip", flag)
    assert (done.returncode, f"cannot be given with {flag}" in done.stderr) == (2, True)


def judged_parts(summary):
    parts = ("name", "outcome", "message", "findings", "judged", "divergence", "device", "emulated", "generated_tokens")
    return [{part: check.get(part) for part in parts} for check in summary["cases"]], summary["not_tested"]


@pytest.mark.integration
@pytest.mark.slow
def test_every_standard_check_is_judged_as_it_is_directly(command, open_case, llama, edited, tmp_path):
    adapter = shutil.copytree(open_case("llama", lora=1).artifacts.adapters[0].path, tmp_path / "adapter")
    spoiled = edited(llama, lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(1.1))
    original = shutil.copytree(llama, tmp_path / "original")
    (tmp_path / "prompts.txt").write_text("Once upon a time\n")
    flags = ["check", spoiled, "--reference", original, "--tier", "smoke", "--quant", "fp8", "--kv-cache", "fp8"]
    flags += ["--lora", adapter, "--task", "exact_match", "--prompts", "prompts.txt"]
    direct = command(*flags)
    assert outcomes(direct.summary)["test_unquantized_source"] == "failed", direct.stdout

    (original / "model.safetensors").unlink()
    recorded = command(*flags, "--record", "run.zip")
    assert recorded.returncode == 3, recorded.stdout + recorded.stderr
    (tmp_path / "prompts.txt").unlink()
    moved = ["--lora", adapter.rename(tmp_path / "moved"), "--model", spoiled.rename(tmp_path / "model")]
    assert "holds no weights" in command("judge", "run.zip", *moved).stderr
    judged = command("judge", "run.zip", *moved, "--reference", llama)
    assert judged.returncode == direct.returncode == 1, judged.stdout + judged.stderr
    assert judged_parts(judged.summary) == judged_parts(direct.summary)


OWN_TESTS = """
    import os
    from dataclasses import replace

    import pytest

    from enginegate import runtime
    from enginegate.errors import CheckFailed
    from enginegate.gates import probes


    def with_a_wrong_prompt(run):
        sample = run.samples[-1]
        prompt = tuple(reversed(sample.request.prompt))
        completion = replace(sample.completion, prompt_tokens=prompt, prompt_scores=None)
        request = replace(sample.request, prompt=prompt, score_prompt=False)
        run.samples[-1] = replace(sample, request=request, completion=completion)
        return run

    def test_dropped_verdict(engine, reference):
        reference.judge(with_a_wrong_prompt(engine.run(probes.ragged_batch())))

    def test_wrong_warm_up(engine, reference):
        with_a_wrong_prompt(engine.run(probes.ragged_batch()))
        reference.judge(engine.run(probes.rare_tokens())).require()

    def test_skip_after_a_wrong_answer(engine, reference):
        reference.judge(with_a_wrong_prompt(engine.run(probes.ragged_batch())))
        pytest.skip("too late")

    def test_skip_after_a_right_answer(engine, reference):
        reference.judge(engine.run(probes.rare_tokens())).require()
        pytest.skip("in time")

    def test_reads_the_outcome(engine, reference):
        assert reference.judge(engine.run(probes.rare_tokens())).outcome == "passed"

    def test_reads_the_findings(engine, reference):
        assert "fidelity" in [finding.gate for finding in reference.judge(engine.run(probes.rare_tokens())).findings]

    def test_expects_a_failure(engine, reference):
        with pytest.raises(CheckFailed):
            reference.judge(with_a_wrong_prompt(engine.run(probes.ragged_batch()))).require()

    def test_runtime(engine):
        runtime.logits(engine).require()

    @pytest.mark.in_worker
    def test_dies(engine):
        os.abort()

    def test_afterwards(engine, reference):
        reference.judge(engine.run(probes.rare_tokens())).require()
"""


@pytest.mark.integration
@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_suites_own_tests_are_deferred_or_say_that_they_cannot_be(command, suites, jobs):
    folder = suites("smoke: [{model: tiny}, {model: tiny, max_batch_size: 8}]" if jobs > 1 else ONE_CASE, OWN_TESTS)
    recorded = command("run", "--suites", folder, "--record", "run.zip", "--jobs", jobs)
    assert (recorded.returncode, "FAILED, and the rest is NOT JUDGED" in recorded.stdout) == (1, True), recorded.stdout
    shutil.rmtree(folder)
    judged = command("judge", "run.zip")
    assert outcomes(judged.summary) == {
        "test_dropped_verdict": "failed",
        "test_wrong_warm_up": "failed",
        "test_skip_after_a_wrong_answer": "failed",
        "test_skip_after_a_right_answer": "skipped",
        "test_reads_the_outcome": "errored",
        "test_reads_the_findings": "errored",
        "test_expects_a_failure": "errored",
        "test_runtime": "passed",
        "test_dies": "failed",
        "test_afterwards": "errored",
    }, judged.stdout
    messages = [check["message"] for check in judged.summary["cases"]]
    assert sum("this test cannot be recorded" in message for message in messages) == 3 * jobs
