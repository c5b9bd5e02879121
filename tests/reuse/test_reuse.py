"""What --reuse replays, and all that makes it run a case again. These tests of a suite load no model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from tests.weights import weights_holding

from enginegate.artifacts import fingerprint
from enginegate.artifacts.store import Store

TESTS = """
    import os, pathlib, pytest

    def test_it(case, prompts):
        with open("ran", "a") as ran:
            print(case.model_name, file=ran)
        assert case.model_name != os.environ.get("WRONG")
        if os.environ.get("EDIT") and case.model.source:
            pathlib.Path(case.model.source).rename("old")
            pathlib.Path("new").rename(case.model.source)
"""
SUITE = "prompts: ../prompts.txt\nsmoke: [{model: tiny}, {model: own}]"
SHAPE = "{family: llama, layers: 1, heads: 1, kv_heads: 1, hidden: 1, intermediate: 1, vocab: 1}"


@pytest.fixture
def folder(suites, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEGATE_CACHE", str(tmp_path / "store"))
    folder = suites(SUITE, TESTS, f"models: {{tiny: {{miniature: llama}}, own: {{source: ./own, shape: {SHAPE}}}}}")
    (folder / "own").mkdir()
    (folder / "loop").symlink_to(".")
    (folder / "another loop").symlink_to(".")
    (folder / "own/config.json").write_text("{}")
    (folder / "own/model.safetensors").write_text(weights_holding("# one"))
    for name in ("prompts.txt", "helpers.py"):
        (folder / name).write_text("# one")
    return folder


@pytest.fixture
def ran(cli, folder):
    """Runs the suite, and returns the models whose test was really run."""

    def ran(*flags, code=0):
        Path("ran").write_text("")
        done = cli("run", "--suites", folder, *flags)
        assert done.returncode == code, done.stdout
        return sorted(Path("ran").read_text().split())

    return ran


def test_a_pass_is_replayed_only_when_asked_and_is_marked(ran, cli):
    assert ran() == ran() == ["own", "tiny"]
    original = json.loads(Path("reports/summary.json").read_text())["runs"][0]["id"]
    assert ran("--reuse") == []
    assert cli("report", "reports", "--out", "merged").returncode == 0
    for case in json.loads(Path("merged/summary.json").read_text())["cases"]:
        assert (case["outcome"], case["reused"], case["seconds"]) == ("passed", original, 0)
        assert "engine_seconds" not in case
    assert "**Reused**" in Path("merged/summary.md").read_text()
    cli("cache", "prune", "--max-size", 0)
    assert ran("--reuse") == ["own", "tiny"]


def test_each_input_runs_the_cases_that_have_it(ran, folder, monkeypatch):
    ran()
    for name, affected in {
        "own/model.safetensors": ["own"],
        "prompts.txt": ["own", "tiny"],
        "helpers.py": ["own", "tiny"],
        "demo/expected.json": ["own", "tiny"],
        "expected.json": ["own", "tiny"],
    }.items():
        (folder / name).write_text(weights_holding("# two") if name.startswith("own") else "# two")
        assert ran("--reuse") == affected, name
    (folder / "demo/suite.yaml").write_text(SUITE.replace("tiny}", "tiny, beams: 2}"))
    assert ran("--reuse") == ["tiny"]
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert ran("--reuse") == ["own", "tiny"]
    monkeypatch.setattr("enginegate.report.runs._cpu", lambda: "another")
    assert ran("--reuse") == ["own", "tiny"]
    assert ran("--reuse", "--tier", "pr") == ["own", "tiny"]


def test_a_failure_is_never_replayed_and_voids_the_pass_before_it(ran, monkeypatch, folder):
    ran()
    monkeypatch.setenv("WRONG", "own")
    ran("-k", "own", code=1)
    assert ran("--reuse", code=1) == ["own"]
    (folder / "waives.txt").write_text("demo/test_demo.py::test_it[demo-own-float32] XFAIL (known)")
    assert ran("--reuse") == ran("--reuse") == ["own"]


def test_weights_swapped_during_the_run_get_no_verdict(ran, monkeypatch, folder):
    (shutil.copytree(folder / "own", Path("new")) / "model.safetensors").write_text(weights_holding("never tested"))
    monkeypatch.setenv("EDIT", "1")
    ran()
    monkeypatch.delenv("EDIT")
    assert ran("--reuse") == ["own"]


def test_a_damaged_record_is_not_replayed(ran, tmp_path):
    ran()
    for record in (tmp_path / "store/v1/verdicts").iterdir():
        record.write_text(record.read_text().replace('"output":""', '"output":"x"'))
    assert ran("--reuse") == ["own", "tiny"]


def test_a_timing_and_a_skip_are_never_replayed(ran, folder, monkeypatch):
    (folder / "demo/test_more.py").write_text(
        "import pytest\n"
        "@pytest.fixture\ndef speed(): return 1\n"
        "@pytest.mark.cases(where=lambda case: case.model_name == 'own')\ndef test_timed(case, speed): assert speed\n"
        "def test_skips(case):\n  print('skipper', file=open('ran', 'a'), flush=True)\n  pytest.skip()\n"
    )
    ran()
    assert ran("--reuse") == ["own", "skipper", "skipper"]
    ran("-k", "test_it")
    monkeypatch.setenv("WRONG", "own")
    ran(code=1)
    assert ran("-k", "test_it", "--reuse", code=1) == ["own"]


def install(site, name, record="", editable=None):
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0")
    (info / "RECORD").write_text(f"{name}/__init__.py,sha256={record},1")
    if editable:
        (info / "direct_url.json").write_text(json.dumps({"url": editable.as_uri(), "dir_info": {"editable": True}}))


def test_an_editable_engine_replays_nothing(ran, cli, folder, tmp_path, monkeypatch):
    install(tmp_path / "site", "tensorrt_llm", editable=tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    ran()
    assert "tensorrt_llm is an editable install" in cli("run", "--suites", folder, "--reuse").stdout
    assert len(Path("ran").read_text().split()) == 4


def test_the_software_digest_sees_rebuilt_wheels_and_edited_sources(tmp_path, monkeypatch):
    site, source, store = tmp_path / "site", tmp_path / "my source", Store(tmp_path / "store")
    source.mkdir()
    install(site, "mine", editable=source)
    install(site, "kernels", "one")
    monkeypatch.syspath_prepend(site)
    digests = [fingerprint.installed("torch", store), fingerprint.installed("torch", store)]
    install(site, "kernels", "two")
    digests.append(fingerprint.installed("torch", store))
    (source / "mine.py").write_text("")
    digests.append(fingerprint.installed("torch", store))
    assert digests[0] == digests[1] and len(set(digests)) == 3

    (source / "torch").mkdir()
    (source / "torch/__init__.py").write_text("")
    monkeypatch.syspath_prepend(source)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(fingerprint.CannotFingerprint, match="torch is imported from"):
        fingerprint.installed("torch", store)
