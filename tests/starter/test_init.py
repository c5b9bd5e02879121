import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from enginegate.errors import InputError
from enginegate.tools.init.repository import named_origin, recorded_origin

URL = "git+https://git.example/enginegate.git@0123abc"
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "intermediate_size": 1000}


@pytest.fixture
def init(cli):
    return lambda model: cli("init", "new", "--model", model, "--from", URL)


def smoke_cases(cli, backend):
    done = cli("plan", "--suites", "new/suites", "--backend", backend, "--json")
    assert "; 0 left out" in done.stderr
    return {row["suite"]: row["settings"] for row in json.loads(done.stdout)}


def test_the_suites_fit_the_model(cli, init, model, validate):
    assert init(model("phi3", dtype="bfloat16", **NINE_HEADS)).returncode == 0
    assert validate(Path("new/suites")) == 6
    on_torch = smoke_cases(cli, "torch")
    assert (on_torch["multi_gpu"]["tp"], on_torch["quantization"]["quant"]) == (3, "int8_wo")
    assert {settings["dtype"] for settings in smoke_cases(cli, "trtllm").values()} == {"bfloat16"}
    assert yaml.safe_load(Path("new/suites/models.yaml").read_text())["models"]["My-model"]["lora_targets"] == [
        "qkv_proj"
    ]
    assert f"enginegate @ {URL}\n" in Path("new/requirements.txt").read_text()


def test_a_large_model_is_kept_off_the_cpu(cli, init, model):
    assert "needs a GPU" in init(model("llama", num_hidden_layers=4000)).stdout
    rows = json.loads(cli("plan", "--suites", "new/suites", "--backend", "torch", "--tier", "pr", "--json").stdout)
    on_cpu = [row for row in rows if row["device"]]
    assert {row["model"] for row in on_cpu} == {"cpu-miniature"}
    assert {row["suite"] for row in on_cpu} == {row["suite"] for row in rows}


def test_its_pipelines_are_those_that_it_would_generate(cli, init, model, monkeypatch):
    init(model())
    monkeypatch.chdir("new")
    assert [cli("ci", platform, "--check").returncode for platform in ("gitlab", "github")] == [0, 0]


def test_a_suite_that_could_run_nothing_is_left_out_aloud(cli, init, model):
    assert "no multi_gpu suite: transformers cannot split gpt2" in init(model("gpt2")).stdout
    assert set(smoke_cases(cli, "torch")) == {"single_gpu", "fp8", "quantization", "lora"}


@pytest.mark.parametrize("name", ["README.md", "suites", ".gitlab-ci.yml"])
def test_nothing_is_written_when_anything_is_in_the_way(init, model, name):
    (path := Path("new", name)).parent.mkdir(parents=True)
    path.symlink_to("nowhere")
    before = set(Path("new").rglob("*"))
    done = init(model())
    assert (done.returncode, set(Path("new").rglob("*"))) == (2, before)
    assert f"these exist: {path}." in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"quantization_config": {"bits": 4}}, "already quantized"), ({"hidden_size": None}, "causal language model")],
)
def test_a_model_that_cannot_be_checked_writes_nothing(init, model, changes, message):
    done = init(model(**changes))
    assert (done.returncode, Path("new").exists()) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("url", "rest", "pinned"),
    [
        (
            "https://secret@h.example/e.git",
            {"vcs_info": {"vcs": "git", "commit_id": "c"}},
            "git+https://h.example/e.git@c",
        ),
        ("ssh://git:secret@h.example/e", {"vcs_info": {"vcs": "git", "commit_id": "c"}}, "git+ssh://git@h.example/e@c"),
        (
            "https://me:secret@h.example/e.zip?token=secret",
            {"archive_info": {"hashes": {"sha256": "f"}}, "subdirectory": "s"},
            "https://h.example/e.zip#sha256=f&subdirectory=s",
        ),
    ],
)
def test_the_pin_holds_no_credential(url, rest, pinned):
    assert recorded_origin(json.dumps({"url": url, **rest})) == pinned
    assert named_origin(pinned) == pinned
    with pytest.raises(InputError, match="no credentials") as refusal:
        named_origin(url.replace("ssh:", "git+ssh:"))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["enginegate", "enginegate==0.1.0"])
def test_an_index_is_never_the_origin(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--from"):
        named_origin(name)


@pytest.mark.integration
def test_docker_smoke_builds_then_runs_and_fails_with_the_run(init, model, tmp_path):
    """The engine here only takes notes, and ends as a failed check does."""
    init(model())
    Path("new/requirements.txt").unlink()
    (engine := tmp_path / "engine").write_text('#!/bin/sh\necho "$@" >> calls\n[ "$1" = build ]\n')
    engine.chmod(0o755)
    folders = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "ENGINEGATE_LEASES")}
    command = ["make", "docker-smoke", "BASE=python:3.11", "ARGS=fp8", f"NOX={sys.executable} -m nox --no-venv"]
    done = subprocess.run(command, cwd="new", env=os.environ | folders | {"ENGINEGATE_CONTAINER": str(engine)})
    build, run = Path("new/calls").read_text().splitlines()
    assert build.startswith("build --file=Dockerfile --tag=localhost/new-smoke --build-arg=BASE=python:3.11")
    assert run.endswith(" localhost/new-smoke enginegate run fp8")
    assert done.returncode != 0
