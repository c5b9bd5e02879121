"""The command after `Repeat with:` runs the same check in the same way."""

import argparse
import dataclasses
import json
import shlex
from pathlib import Path

import pytest

from enginegate.cli.arguments import build_parser, options_from
from enginegate.run.options import CheckOptions, RunOptions
from enginegate.tools.repro.options import ReproOptions
from enginegate.tools.slurm.submit import SlurmOptions

ONE_CASE = "smoke: [{model: tiny}]"
CASE = "demo-tiny-float32"


def checks(out="reports"):
    return json.loads(Path(out, "summary.json").read_text())["cases"]


def again(cli, check, out="again"):
    """Runs a check's command, and gives the checks of the new report."""
    cli(*shlex.split(check["repeat"])[1:], "--out", out)
    return checks(out)


def test_each_check_is_repeated_alone_whatever_its_name(cli, suites):
    tests = """
        import pytest
        def test_it(case): assert not case
        def test_item(case): assert not case
        def test_demo(case): assert not case
        @pytest.mark.parametrize("text", ["a", "a b", "it's (so)", "-1", "1", "é::x"])
        def test_text(case, text): assert not case
        class TestMore:
            def test_it(self, case): assert not case
    """
    folder = suites("smoke: [{model: tiny}, {model: tiny, beams: 2}]", tests)
    (folder / "demo/test_other.py").write_text("def test_it(case): assert not case")
    cli("run", "--suites", folder, "-k", "not beams2 and not other")
    first = checks()
    assert len(first) == 10
    for check in first:
        (repeated,) = again(cli, check)
        assert (repeated["name"], repeated["message"]) == (check["name"].removesuffix(" (2)"), check["message"])


@pytest.mark.parametrize("flags", [["--machine", "2xsm90:16GB"], ["--runner", "small"]])
def test_a_case_that_only_a_described_machine_has_is_repeated_and_reproduced(cli, suites, flags):
    shape = "{family: llama, layers: 32, heads: 32, kv_heads: 32, hidden: 4096, intermediate: 11008, vocab: 32000}"
    tests = "def test_it(case): assert case.settings.tp == 1"
    models = f"models: {{tiny: {{miniature: llama, shape: {shape}}}}}"
    folder = suites("smoke: [{model: tiny, dtype: float16, tp: auto}]", tests, models)
    (folder / "ci.yaml").write_text("gpus: [{name: small, machine: '2xsm90:16GB', backend: torch}]")
    assert cli("run", "--suites", folder, *flags).returncode == 1
    (check,) = checks()
    assert [one["outcome"] for one in again(cli, check)] == ["failed"]
    assert cli("repro", "reports", check["name"]).returncode == 1


def test_what_decides_a_verdict_is_kept_and_what_concerns_the_whole_run_is_not(cli, suites):
    folder = suites(ONE_CASE, "def test_it(case): assert not case")
    kept = "--any-sm --require gpu --share-gpu --reference-memory 0.00001 --silence 5 --retries 0 --mpi pmi2"
    dropped = "--shard 1/1 --reuse --jobs 1 --min-checks 1 --deadline 99"
    cli("run", "--suites", folder, *kept.split(), *dropped.split())
    words = ["run", "demo", "--tier", "smoke", "--suites", str(folder), "--backend", "torch", *kept.split()]
    assert shlex.split(checks()[0]["repeat"])[1:] == [*words, "-k", f"[{CASE}] and [test_it]"]


def test_check_repeats_one_check_with_its_flags(cli, llama):
    flags = "--quant fp8 --quality-budget 0.00001 --tier smoke --require gpu --silence 5"
    cli("check", llama, *flags.split(), "-k", "stopping or long_")
    first = checks()
    assert len(first) == 3
    (repeated,) = again(cli, first[1])
    assert (repeated["name"], repeated["message"]) == (first[1]["name"], first[1]["message"])
    assert "--quality-budget 0.00001" in repeated["repeat"] and "--silence 5" in repeated["repeat"]


def test_a_check_that_lost_its_engine_is_repeated_after_those_before_it(cli, suites):
    tests = """
        from enginegate.errors import CheckFailed
        def test_first(engine):
            engine.context.broken = CheckFailed("gone")
            engine.context.lost_engine = True
            engine.profile()
        def test_second(engine): engine.profile()
        def test_unwanted(case): assert case
    """
    cli("run", "--suites", suites(ONE_CASE, tests), "-k", "first or second")
    first, second = checks()
    assert [one["name"] for one in again(cli, first)] == [first["name"]]
    assert [one["message"] for one in again(cli, second)] == ["gone", "not run: in an earlier check, gone"]


def flags_of_command(name):
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return [action for action in commands.choices[name]._actions if action.option_strings and action.dest != "help"]


@pytest.mark.parametrize(
    ("name", "records"),
    [("run", (RunOptions, SlurmOptions)), ("check", (RunOptions, CheckOptions)), ("repro", (ReproOptions,))],
)
def test_every_flag_is_a_field_of_the_options_from_which_commands_are_made(name, records):
    fields = {field.name for record in records for field in dataclasses.fields(record)}
    assert {action.dest for action in flags_of_command(name)} - fields <= {"slurm"}


@pytest.mark.parametrize(
    ("start", "record"), [("run", RunOptions), ("check m", CheckOptions), ("repro r c", ReproOptions)]
)
def test_every_option_is_spelled_as_the_parser_reads_it(start, record):
    from enginegate.run.repeating import flags_of

    def read(words):
        arguments = build_parser().parse_args([*start.split(), *words])
        arguments.argv = ()
        return options_from(record, arguments)

    samples = {"variables": "a=b c", "changes": "tp=2", "requests": "2,5", "keyword": "-x y"}
    not_flags = ("command", "argv", "names", "model", "report", "case", "shard")
    for action in flags_of_command(start.split()[0]):
        if action.dest in {field.name for field in dataclasses.fields(record)} - set(not_flags):
            value = action.choices[-1] if action.choices else samples.get(action.dest, "7")
            options = read([action.option_strings[0] + ("" if action.nargs == 0 else f"={value}")])
            assert options != read([])
            assert read(flags_of(options, not_flags)) == options
