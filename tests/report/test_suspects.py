"""The facts `suspects`, `by_layer` and `differences`, in the report's files and on the terminal."""

from pathlib import Path

import pytest

from enginegate.gates.verdict import Finding
from enginegate.report import junit_writer
from enginegate.report.causes import causes_of
from enginegate.report.clean import cleaned
from enginegate.report.files import write_report
from enginegate.report.journal import Journal
from enginegate.report.junit import read_junit
from enginegate.report.redact import MASK
from enginegate.report.results import Result
from enginegate.report.runs import RunRecord
from enginegate.report.terminal import Terminal

BY_LAYER = {"version": 1, "measure": "limit", "blocks": {"attention": [0.1, None], "mlp": [-0.2, -3.5]}}


def suspect(layer, block="mlp", gain=0.93):
    return {"layer": layer, "block": block, "sentence": f"layer {layer}, {block}: {gain} of the reference's"}


def failing(name, gate="fidelity", summary="wrong", case="llama-float32", **facts):
    finding = Finding(gate, "failed", summary)
    facts |= {"case": case, "model": case.split("-")[0], "findings": [finding.as_fact()]}
    return Result(suite="s", name=f"{name}[{case}]", outcome="failed", message=str(finding), facts=facts)


@pytest.fixture
def told(report):
    """What the terminal and summary.md say of some results."""

    def told(*results):
        write_report(results, Path("a"))
        return report("a").stdout, Path("reports/summary.md").read_text()

    return told


def test_the_facts_survive_a_resume_and_two_merges(report):
    facts = {"suspects": [suspect(1), suspect(None)], "by_layer": BY_LAYER, "differences": ["rope_theta is 5000"]}
    results = {"found": failing("found", **facts), "none": failing("none", suspects=[]), "other": failing("other")}
    first = Journal(Path("a"))
    first.begin(RunRecord(id="1"), {}, resume=False)
    first.plan(results)
    for key, result in results.items():
        first.finish(key, [result])
    first.close()
    second = Journal(Path("a"))
    second.begin(RunRecord(id="2"), {}, resume=True)
    second.close()
    write_report(second.state.results(None), Path("a"))
    report("a", out="once")
    found, none, other = report("once").summary["cases"]
    assert found["resumed"] and {name: found[name] for name in facts} == facts
    assert none["suspects"] == [] and "suspects" not in other


@pytest.mark.parametrize(
    "facts",
    [
        {"suspects": None},
        {"suspects": ["layer 1"]},
        {"suspects": [{"layer": 1}]},
        {"suspects": [suspect([1])]},
        {"suspects": [suspect(1, {})]},
        {"differences": "rope_theta"},
    ],
)
def test_a_malformed_fact_is_dropped_and_its_failure_stays(report, facts):
    result = failing("ragged", **facts)
    Path("in.xml").write_text(junit_writer.junit_text([result], [])[0])
    (case,) = report("in.xml").summary["cases"]
    assert case["outcome"] == "failed" and not facts.keys() & case.keys()


def test_a_secret_in_a_fact_reaches_no_file_and_no_terminal(tmp_path, monkeypatch, capsys):
    secret = "made-up-4f9a0c1e7b2d"
    monkeypatch.setenv("HF_TOKEN", secret)
    facts = {"suspects": [suspect(1, secret)], "by_layer": {"blocks": {secret: [1]}}, "differences": [secret]}
    write_report([failing("ragged", **facts)], tmp_path)
    Terminal().summarise([failing("ragged", **facts)], tmp_path)
    files = [(tmp_path / name).read_text() for name in ("junit.xml", "summary.json", "summary.md", "index.html")]
    for text in (*files, capsys.readouterr().out):
        assert secret not in text and f"layer 1, {MASK}" in text


def test_thousands_of_differences_are_shortened_and_not_dropped():
    differences = [f"model.layers.{number}.mlp.down_proj.weight differs" for number in range(3000)]
    (result,) = cleaned([failing("ragged", differences=differences)])
    assert result.facts["differences"] == [*differences[:100], "and 2,900 more, for which the report has no room"]


def test_a_junit_file_that_is_too_large_keeps_suspects_longer_than_plots(tmp_path, monkeypatch):
    monkeypatch.setattr(junit_writer, "MAX_BYTES", 2000)
    write_report([failing("ragged", suspects=[suspect(1)], by_layer={"blocks": {"mlp": [0.5] * 1000}})], tmp_path)
    (result,) = read_junit(tmp_path / "junit.xml")
    assert result.facts["suspects"] == [suspect(1)] and "by_layer" not in result.facts


def test_a_later_checks_suspect_is_told_with_the_cause(told):
    results = [
        failing("ragged", suspects=[]),
        failing("direction", "direction", "a block is too weak", suspects=[suspect(21), suspect(20)]),
        failing("long", suspects=[suspect(21, gain=0.92)]),
    ]
    (cause,) = causes_of(results)
    assert cause.headline == "llama: fidelity: wrong. Suspect: layer 21, mlp: 0.93 of the reference's"
    for text in told(*results):
        assert "Suspect of direction: layer 21, mlp: 0.93 of the reference's\n" in text
        assert text.count("layer 2") == 1
        assert "Next: Start with the first suspect." in text


def test_cases_that_share_a_cause_each_keep_their_suspect(told):
    results = [failing("ragged", case=f"m{layer}-float32", suspects=[suspect(layer)]) for layer in range(7)]
    (cause,) = causes_of(results)
    assert cause.headline.endswith("Suspect: layer 0, mlp: 0.93 of the reference's (other checks name 6 more)")
    for text in told(*results):
        assert "Suspect: layer 0" in text and "Suspect of ragged[m4-float32]: layer 4" in text
        assert "layer 5" not in text and "Other checks name 2 more." in text


@pytest.mark.parametrize("padding", [0, 2000], ids=["whole message", "message that summary.md cuts"])
def test_a_suspect_that_the_message_names_is_told_once(told, padding):
    sentence = suspect(21)["sentence"]
    summary = "\n".join(["wrong", "x " * padding, sentence, "x " * padding])
    for text in told(failing("ragged", summary=summary, suspects=[suspect(21)])):
        assert text.count(sentence) == 1


def test_no_suspect_is_named_where_none_was_confirmed(told):
    for text in told(failing("direction", "direction", suspects=[])):
        assert "Next: Compare the engine's weights" in text and "uspect" not in text
