"""Which folder under LLM_MODELS_ROOT is taken for a hub name, and what the report says of it."""

import json
from pathlib import Path

import pytest
from tests.weights import weights_holding

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import local_folder, locate
from enginegate.errors import SetupError
from enginegate.plan.schema import Model

PINNED, OTHER = "a1" * 20, "b2" * 20
RECORD = ".cache/huggingface/download/config.json.metadata"
RESOLVES = "def test_it(engine): assert engine.context.artifacts.source"


@pytest.fixture
def put(tmp_path, monkeypatch):
    """Makes a model's folder under the root, with further files."""
    monkeypatch.setenv("LLM_MODELS_ROOT", str(tmp_path / "root"))

    def put(relative, files=None, **config):
        folder = tmp_path / "root" / relative
        own = {"config.json": json.dumps(miniature_config("llama") | config), "model.safetensors": weights_holding("a")}
        for name, text in (own | (files or {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return folder

    return put


@pytest.mark.parametrize("sign", ["config", "https", "ssh", "link", "cache"])
def test_a_folder_that_says_whose_it_is_stands_for_no_other(put, tmp_path, sign):
    flat = tmp_path / "root/name"
    if sign == "config":
        put("name", _name_or_path="theirs/name")
    elif sign in ("https", "ssh"):
        url = "https://huggingface.co/theirs/name" if sign == "https" else "git@hf.co:theirs/name.git"
        put("name", {".git/config": f'[remote "origin"]\n\turl = {url}\n'}, _name_or_path="ours/name")
    else:
        flat.symlink_to(put("theirs/name" if sign == "link" else f"models--theirs--name/snapshots/{PINNED}"))
    assert local_folder(Model(source="ours/name")) is None
    assert local_folder(Model(source="Theirs/name")) == flat
    assert local_folder(Model(source="ours/name", root_path="name")) == flat


@pytest.mark.parametrize("kept", ["base-org/base", "/training/run/name", "./name", None])
def test_tensorrt_llms_flat_layout_is_still_found(put, kept):
    assert put("name", _name_or_path=kept) == locate(Model(source="ours/name", revision=PINNED))


@pytest.mark.parametrize(
    "files",
    [
        {RECORD: f"{OTHER}\netag\n1.0\n"},
        {".git/HEAD": OTHER},
        {".git/HEAD": "ref: refs/heads/main\n", ".git/refs/heads/main": f"{OTHER}\n"},
        {".git/HEAD": "ref: refs/heads/main\n", ".git/packed-refs": f"{OTHER} refs/heads/main\n"},
    ],
)
def test_a_folder_at_another_commit_is_passed_over_and_the_hubs_error_says_so(put, monkeypatch, files):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    folder = put("ours/name", files)
    assert locate(Model(source="ours/name", revision=OTHER[:8])) == folder
    with pytest.raises(SetupError, match="ours/name was passed over, because it holds commit b2b2"):
        locate(Model(source="ours/name", revision=PINNED))


def test_the_report_says_what_was_taken_and_claims_no_unverified_revision(put, suites, command, tmp_path):
    lora = {"adapter_config.json": '{"peft_type": "LORA", "r": 1}', "adapter_model.bin": ""}
    flat, adapter = put("flat"), put("lora", lora)
    (tmp_path / "root/cached").symlink_to(put(f"models--ours--cached/snapshots/{PINNED}"))
    models = {
        "flat": {"source": "ours/flat", "revision": PINNED, "adapters": [{"source": "ours/x", "root_path": "lora"}]},
        "cached": {"source": "ours/cached", "revision": PINNED},
        "own": {"source": str(put("snapshots/step100")), "revision": "v2"},
    }
    folder = suites(
        json.dumps({"smoke": [{"model": name} for name in models]}), RESOLVES, json.dumps({"models": models})
    )
    done = command("run", "--suites", folder)
    facts = {case.get("model"): case for case in done.summary["cases"]}
    assert [facts[name]["revision"] for name in models] == [None, PINNED, None]
    assert facts["flat"]["source"] == (
        f"{flat} stands for ours/flat. Only the last part of the name matches, so it may be another organisation's "
        f"model. Nothing shows that it holds revision a1a1a1a1a1a1. {adapter} stands for ours/x."
    )
    assert facts["cached"]["source"] == f"{tmp_path}/root/cached stands for ours/cached."
    assert facts["own"]["source"].endswith("Nothing shows that it holds revision v2.")
    assert "stands for ours/flat" in " ".join(done.stdout.split())


@pytest.mark.parametrize("model", ["theirs/name", "root/name"])
def test_one_folder_is_not_both_a_model_and_its_reference(put, cli, model):
    put("name")
    done = cli("check", model, "--reference", "ours/name")
    assert (done.returncode, "would stand for both" in done.stderr) == (2, True), done.stderr
    assert json.loads(Path("reports/summary.json").read_text())["verdict"] != "passed"


def test_one_folder_is_not_two_revisions(put, cli, suites):
    put("ours/name")
    models = "models: {a: {source: ours/name, revision: step1}, b: {source: ours/name, revision: step2}}"
    done = cli("run", "--suites", suites("smoke: [{model: a}, {model: b}]", RESOLVES, models))
    assert (done.returncode, "both revision step1 and step2" in done.stderr) == (2, True), done.stderr
