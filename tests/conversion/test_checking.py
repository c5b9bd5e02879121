"""The conversion check as users meet it: in `enginegate check`, and in suites whose models name a `reference`."""

import json
from pathlib import Path

import pytest

from enginegate.artifacts import fingerprint
from enginegate.artifacts.store import Store
from enginegate.backends.torch.spec import TORCH
from enginegate.harness.checks import run_checks
from enginegate.plan.listing import suite_names
from enginegate.plan.machine import Machine
from enginegate.plan.suite import suites_folder
from enginegate.run.select.selection import plan_for

SHAPE = "{family: llama, layers: 1, heads: 1, kv_heads: 1, hidden: 1, intermediate: 1, vocab: 1}"
SUITE = "smoke: [{model: copy}]"
NOTES_ITS_RUN = """
    def test_it(reference):
        print("ran", file=open("ran", "a"), flush=True)
        reference._context.check.judged.add("reference")
        reference._context.conclude([]).required = True
"""


def update(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def models(**entries):
    return "models:\n" + "".join(f"  {name}: {entry}\n" for name, entry in entries.items())


@pytest.fixture
def pair(llama, edited):
    """A copy and its original, and the entry of models.yaml that ties them."""
    copy, original = edited(llama), edited(llama)
    return copy, original, models(copy=f"{{source: {copy}, reference: {original}}}")


def test_it_comes_first_and_loads_no_engine(open_case, pair):
    copy, original, _ = pair
    update(copy / "generation_config.json", eos_token_id=[2, 5, 300])
    update(copy / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "\u0e33"}, "content": "x"})
    context = open_case(copy, reference=original)
    name, verdict = next(run_checks(context))
    failed = {finding.gate: finding.summary for finding in verdict.findings if finding.outcome == "failed"}
    assert (name, list(failed), context.ranks) == ("conversion", ["tokenizer", "end tokens"], [])
    assert "(U+0E33)" in failed["tokenizer"]


def test_a_prebuilt_checkpoint_is_compared_with_its_model(open_case, pair):
    copy, original, _ = pair
    (copy / "chat_template.jinja").unlink()
    name, verdict = next(run_checks(open_case(original, engine=str(copy))))
    assert (name, verdict.outcome) == ("conversion", "failed")


@pytest.mark.integration
def test_a_gained_end_token_fails_a_suite(command, suites, pair):
    copy, _, catalogue = pair
    update(copy / "generation_config.json", eos_token_id=[2, 5, 300])
    tests = "from enginegate import checks\ntest_conversion = checks.standard('conversion')"
    done = command("run", "--suites", suites(SUITE, tests, catalogue))
    assert done.returncode == 1, done.stdout
    assert "generation_config.json, key eos_token_id: [2, 5] in the reference, [2, 5, 300] in the copy" in done.stdout


def test_a_reference_that_no_test_compares_with_is_an_error(cli, suites, pair):
    done = cli("run", "--suites", suites(SUITE, "def test_it(case): assert case", pair[2]))
    assert (done.returncode, "the case has reference, but no test" in done.stdout) == (3, True)


def test_a_servers_text_that_no_test_compares_is_listed(cli, suites):
    folder = suites("server: {url: 'http://127.0.0.1:1'}\nsmoke: [{model: tiny}]", "def test_it(case): assert case")
    done = cli("run", "--suites", folder, "--backend", "openai")
    assert (done.returncode, "the server's tokenizer and chat template of demo-" in done.stdout) == (0, True)


def test_every_bundled_suite_of_models_has_the_check():
    folder = suites_folder(None)
    for name in set(suite_names(folder)) - {"native"}:
        assert 'checks.standard("conversion",' in (folder / name / f"test_{name}.py").read_text()


def test_a_reference_is_a_listed_model_or_a_source(suites, llama):
    catalogue = models(
        copy="{miniature: phi, reference: Original, reference_dtype: bfloat16}",
        original=f"{{source: org/name, revision: v1, shape: {SHAPE}}}",
        other="{miniature: phi, reference: weights}",
    )
    folder = suites("smoke: [{model: copy}, {model: other}]", models=catalogue)
    (folder / "weights").symlink_to(llama)
    listed, by_source = (case.reference for case in plan_for(folder, (), "smoke", TORCH, Machine.detect()).cases)
    assert (listed.source, listed.revision, listed.reference_dtype) == ("org/name", "v1", "bfloat16")
    assert by_source.source == str(llama.resolve())


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("orignal", "Did you mean 'original'?"),
        ("copy", "this is the model itself"),
        ("./nowhere", "no such folder"),
        ("./demo", "has no config.json"),
        ("original", "the same `trust_remote_code`"),
        ("[a, b]", "expected a valid string"),
    ],
)
def test_a_wrong_reference_is_refused_at_planning_with_its_line(cli, suites, reference, message):
    catalogue = models(
        original="{miniature: phi, trust_remote_code: true}", copy=f"{{miniature: llama, reference: {reference}}}"
    )
    done = cli("plan", "--suites", suites(SUITE, models=catalogue))
    assert done.returncode == 2 and "models.yaml:3" in done.stderr and message in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer files"),
        ("model.safetensors", None, "holds no weights"),
        ("model.safetensors", "cut", "is damaged"),
        ("generation_config.json", "{", "not valid JSON"),
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "FP8"}}', "is quantized"),
    ],
)
def test_a_references_files_are_checked_at_planning(cli, suites, pair, name, content, message):
    _, original, catalogue = pair
    (original / name).write_text(content) if content else (original / name).unlink()
    done = cli("plan", "--suites", suites(SUITE, models=catalogue))
    assert done.returncode == 2 and message in done.stderr, done.stderr


def test_a_references_weights_that_link_to_nothing_are_named(cli, suites, pair):
    _, original, catalogue = pair
    (original / "more.safetensors").symlink_to("gone")
    done = cli("plan", "--suites", suites(SUITE, models=catalogue))
    assert done.returncode == 2 and "more.safetensors is a link to nothing" in done.stderr, done.stderr


def test_reuse_and_resume_follow_the_references_files(cli, suites, pair):
    _, original, catalogue = pair
    folder = suites(SUITE, NOTES_ITS_RUN, catalogue)

    def runs_so_far():
        assert cli("run", "--suites", folder, "--reuse").returncode == 0
        return len(Path("ran").read_text().split())

    assert (runs_so_far(), runs_so_far()) == (1, 1)
    (original / "additional_chat_templates").mkdir()
    (original / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    refused = cli("run", "--suites", folder, "--resume")
    assert refused.returncode == 2 and "the reference of copy" in refused.stderr
    assert runs_so_far() == 2


def test_a_reference_on_the_hub_counts_by_its_commit(suites):
    def fingerprints(commit):
        original = f"{{source: org/name, revision: {commit * 40}, shape: {SHAPE}}}"
        folder = suites(SUITE, models=models(copy="{miniature: llama, reference: original}", original=original))
        (case,) = plan_for(folder, (), "smoke", TORCH, Machine.detect()).cases
        files = fingerprint.CaseFiles(Store())
        return files.digest(case), files.local(case), files.stamps(case)

    assert all(before != after for before, after in zip(fingerprints("a"), fingerprints("b"), strict=True))
